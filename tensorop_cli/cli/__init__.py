"""The commands and their reports: the only code that prints."""
