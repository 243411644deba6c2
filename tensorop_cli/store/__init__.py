"""Opening references, and writing outputs safely, in any format of the registry."""
