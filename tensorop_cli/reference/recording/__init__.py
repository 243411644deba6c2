"""Running a reference once, to get its steps as a program."""
