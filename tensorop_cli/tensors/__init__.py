"""A tensor as a layout over a storage, and the kinds of storage."""
