"""The arithmetic of the p-norms on one tile."""
