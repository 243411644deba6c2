"""Plans tiles and runs work over them. It names no op."""
