"""What `--check` and `probe` know of the normalisations."""
