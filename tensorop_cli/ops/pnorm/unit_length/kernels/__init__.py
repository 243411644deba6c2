"""The arithmetic of normalize on one tile."""
