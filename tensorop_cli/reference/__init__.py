"""Judging a kernel against any reference function. README.md walks through it."""
