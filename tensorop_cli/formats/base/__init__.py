"""What all formats are built from."""
