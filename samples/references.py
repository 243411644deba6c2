"""A reference for `tensorop check`. Any function of NumPy arrays or PyTorch tensors will do."""

import numpy as np


def layernorm(x, weight, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / np.sqrt(variance + eps) * weight + bias
