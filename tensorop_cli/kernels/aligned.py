"""Host arrays that start on a cache line, so that no vector load or store straddles two."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorop_cli.core.layout import Shape

_CACHE_LINE = 64


def aligned_empty(shape: Shape, carrier: str) -> NDArray[Any]:
    raw = np.empty(prod(shape) * np.dtype(carrier).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, carrier, raw, -raw.ctypes.data % _CACHE_LINE)
