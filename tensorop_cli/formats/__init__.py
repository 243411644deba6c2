"""How each format is read and written. A module is imported only when its format is met."""
