"""What `--check` and `probe` know of softmax."""
