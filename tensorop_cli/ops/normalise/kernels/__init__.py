"""The arithmetic of the normalisations on one tile."""
