"""Each command's flags, and the job that they make."""
