"""Traces of a model's run: their file, and how one is recorded or pieced together."""
