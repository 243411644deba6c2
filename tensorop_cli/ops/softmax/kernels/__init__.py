"""The arithmetic of softmax on one tile."""
