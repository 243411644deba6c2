"""Arrays of NumPy or CuPy, without importing either."""

import sys
from typing import Any

Array = Any
"""A NumPy or CuPy array."""


def namespace(array: Array) -> Any:
    """`numpy` or `cupy`, whichever made the array. This package's own stand for NumPy's."""
    module = type(array).__module__.partition(".")[0]
    return sys.modules["numpy" if module == "tensorop_cli" else module]


def dense(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy()
