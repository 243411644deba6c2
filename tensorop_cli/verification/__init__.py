"""Hunting for the faults of a kernel that can be called."""
