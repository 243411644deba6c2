"""Arrays of NumPy or CuPy, without importing either."""

import sys
from typing import Any

Array = Any
"""A NumPy or CuPy array."""


def namespace(array: Array) -> Any:
    """`numpy` or `cupy`, whichever made the array."""
    return sys.modules[type(array).__module__.partition(".")[0]]
