"""The causes of a mismatch: guesses that are tested against the data, and their ranking."""
