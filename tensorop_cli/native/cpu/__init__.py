"""The compiled CPU kernels and their loader."""
