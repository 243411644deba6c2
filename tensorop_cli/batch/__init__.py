"""Running many commands, side by side, with the results of running them in order."""
