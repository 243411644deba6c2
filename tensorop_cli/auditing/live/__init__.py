"""An audit against a live PyTorch model, whose own code is replayed on the port's tensors."""
