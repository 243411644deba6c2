"""What runs the tiles of a pass: threads, or a Dask cluster."""
