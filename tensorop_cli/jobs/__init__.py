"""A typed job gives a typed result. Only a job that has values to read imports NumPy."""
