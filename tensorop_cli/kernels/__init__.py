"""The arithmetic on one tile, in array code and compiled for each device."""
