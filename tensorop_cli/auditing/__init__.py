"""Finding the bad layers in a trace."""
