"""Host arrays that start on a cache line, so that no vector load or store straddles two."""

from ctypes import addressof, c_char
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorop_cli.core.layout import Shape

CACHE_LINE = 64
_BYTE = np.dtype(np.uint8)


def start_of(array: Any) -> int:
    """The address of a NumPy array's first element."""
    try:
        return addressof(c_char.from_buffer(array))  # Several times quicker than `ctypes.data`.
    except (TypeError, ValueError):  # It is read-only, strided or empty.
        return int(array.ctypes.data)


def aligned_empty(shape: Shape, carrier: str) -> NDArray[Any]:
    dtype = np.dtype(carrier)
    return allocated(shape, dtype, prod(shape) * dtype.itemsize)[0]


def allocated(shape: Shape, dtype: np.dtype[Any], nbytes: int) -> tuple[NDArray[Any], int]:
    """With its address."""
    raw: Any = np.empty(nbytes + CACHE_LINE, _BYTE)
    start = addressof(c_char.from_buffer(raw))
    gap = -start % CACHE_LINE
    return np.ndarray(shape, dtype, raw, gap), start + gap
