"""Rmsnorm kernels for the recorded cases of `verify`."""

import numpy as np


def sound(x, weight, eps):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def one_plus(x, weight, eps):
    return sound(x, 1 + weight, eps)


def overwrites(x, weight, eps):
    x[...] = sound(x, weight, eps)
    return x


def picky(x, weight, eps):
    if not x.flags.c_contiguous:
        raise NotImplementedError("x is not contiguous")
    return sound(x, weight, eps)
