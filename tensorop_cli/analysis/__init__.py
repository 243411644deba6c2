"""What can be said of tensors beyond running an op on them."""
