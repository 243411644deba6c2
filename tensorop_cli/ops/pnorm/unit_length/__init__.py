"""`x / max(norm(x, p), eps)`."""
