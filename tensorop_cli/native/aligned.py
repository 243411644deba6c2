"""Host arrays that start on a cache line, so that no vector load or store straddles two."""

from ctypes import addressof, c_char
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorop_cli.core.layout import Shape

_CACHE_LINE = 64


def start_of(array: Any) -> int:
    """The address of a NumPy array's first element."""
    try:
        return addressof(c_char.from_buffer(array))  # Several times quicker than `ctypes.data`.
    except (TypeError, ValueError):  # It is read-only, strided or empty.
        return int(array.ctypes.data)


def aligned_empty(shape: Shape, carrier: str) -> NDArray[Any]:
    raw = np.empty(prod(shape) * np.dtype(carrier).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, carrier, raw, -start_of(raw) % _CACHE_LINE)
