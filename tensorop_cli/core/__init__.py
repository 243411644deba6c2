"""Dtypes, layouts and errors. Standard library only."""
