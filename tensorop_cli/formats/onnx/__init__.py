"""ONNX models and tensors."""
