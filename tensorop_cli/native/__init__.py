"""Compiled code for the CPU and for CUDA, and what loads it."""
