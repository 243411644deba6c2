"""What rounding does to a sum. check/README.md derives the bounds."""

import math
from ctypes import c_int64, c_void_p

import numpy as np

from tensorop_cli.check.lazy import Lazy, Step
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.native.cpu.library import function
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.tensors.tensor import HostArray

LONGEST_RUN = 1 << 16
"""A sound kernel adds at most this many terms into one accumulator."""


class Arithmetic:
    """That of a sound kernel whose output has this dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.accumulator = FLOAT64 if dtype == FLOAT64 else FLOAT32
        # The reference is float64 too, so there the bound must hold both sides' errors.
        self.u = 2.0**-52 if dtype == FLOAT64 else FLOAT32.bits.roundoff
        self.v = max(self.u, dtype.bits.roundoff)
        self.half = self.v if dtype.itemsize < 4 else 0.0
        precision = dtype.bits
        self.tiny = precision.smallest if dtype == FLOAT16 else 2.0**precision.min_exponent
        """Devices flush subnormals to zero, though not those of float16."""

    def sum_error(self, terms: int) -> float:
        """Of independent roundings, relative to the sum of the terms' magnitudes."""
        return self.u * (4 + 2 * math.sqrt(terms))


class RowSum:
    """Each row's sum, and how far adding from left to right in an accumulator strays from it."""

    def __init__(self, terms: HostArray, accumulator: DType) -> None:
        self.total = row_sum(terms)
        self._count = terms.shape[1]
        self._build, self._accumulator = None, accumulator
        self._last_terms = np.empty(terms.shape, accumulator.carrier)
        if isinstance(terms, Lazy):
            self._build = terms.recorder.build
            terms.then(Step.copy, into=self._last_terms).result()
        else:
            self._last_terms[...] = terms
        self._drift: HostArray | None = None

    def __add__(self, right: "RowSum") -> "RowSum":
        """Uses `right` up."""
        right.total = np.asarray(self.total + right.total)
        right._count += self._count
        right._last_terms[:, :1] += self._serial
        return right

    @property
    def drift(self) -> HostArray:
        if self._drift is None:
            self._drift = np.abs(self._serial - self.total) * min(1, LONGEST_RUN / self._count)
        return self._drift

    @property
    def _serial(self) -> HostArray:
        terms = self._last_terms
        if self._build is None:
            return np.cumsum(terms, axis=1)[:, -1:]
        sums = np.empty((len(terms), 1))
        function(self._build, "serial_sums", None, c_int64, c_void_p, c_int64, c_int64, c_void_p)(
            TYPE_CODES[self._accumulator], terms.ctypes.data, *terms.shape, sums.ctypes.data
        )
        return sums


def row_sum(terms: HostArray) -> HostArray:
    # NumPy adds pairwise only along a contiguous axis.
    dense = terms if isinstance(terms, Lazy) else np.ascontiguousarray(terms)
    total: HostArray = dense.sum(axis=1, keepdims=True)
    return total
