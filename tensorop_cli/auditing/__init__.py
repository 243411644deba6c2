"""BadResult the first bad layer in a trace."""
