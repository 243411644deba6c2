"""Dtypes, layouts, parameters and errors. Nothing here imports NumPy."""
