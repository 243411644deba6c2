"""Judging a kernel against any reference function. docs/architecture.md walks through it."""
