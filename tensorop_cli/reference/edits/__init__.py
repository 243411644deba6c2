"""The ways in which a kernel may depart from a program, each a change to a few steps."""
