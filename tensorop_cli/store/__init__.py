"""Tensors in files and in memory: references, formats and safe output."""
