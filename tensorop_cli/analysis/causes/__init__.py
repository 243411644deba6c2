"""The causes of a mismatch, each a guess that is tested against the data."""
