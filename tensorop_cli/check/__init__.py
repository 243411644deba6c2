"""Judging values, comparing them and explaining a mismatch. It names no op."""
