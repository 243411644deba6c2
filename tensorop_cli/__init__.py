"""Exact normalisations, p-norms and layout ops."""
