"""What rounding does to a sum. docs/diagnosing.md derives the bounds."""

import math

import numpy as np

from tensorop_cli.analysis.precision import HALVES, PRECISIONS, rounded
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.store.tensor import HostArray

LONGEST_RUN = 1 << 16
"""A sound kernel adds at most this many terms into one accumulator."""

# A half-precision sum has long stalled by then, so later terms would change nothing.
_LONGEST_HALF_RUN = 1 << 14


class Arithmetic:
    """That of a sound kernel whose output has this dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.accumulator = FLOAT64 if dtype == FLOAT64 else FLOAT32
        # The reference is float64 too, so there the bound must hold both sides' errors.
        self.u = 2.0**-52 if dtype == FLOAT64 else PRECISIONS[FLOAT32].roundoff
        self.v = max(self.u, PRECISIONS[dtype].roundoff)
        self.half = self.v if dtype in HALVES else 0.0
        precision = PRECISIONS[dtype]
        self.tiny = precision.smallest if dtype == FLOAT16 else 2.0**precision.min_exponent
        """Devices flush subnormals to zero, though not those of float16."""

    def sum_error(self, terms: int) -> float:
        """Of independent roundings, relative to the sum of the terms' magnitudes."""
        return self.u * (4 + 2 * math.sqrt(terms))


class RowSum:
    """Each row's sum, and how far adding from left to right in an accumulator strays from it."""

    def __init__(self, accumulator: DType) -> None:
        self._carrier = accumulator.carrier
        self._terms = 0
        self._serial: HostArray = np.zeros((1, 1), self._carrier)
        self.total: HostArray = np.zeros((1, 1))

    def add(self, terms: HostArray) -> None:
        self._terms += terms.shape[1]
        self.total = self.total + row_sum(terms)
        narrow = terms.astype(self._carrier)
        narrow[:, :1] += self._serial
        self._serial = np.cumsum(narrow, axis=1, out=narrow)[:, -1:]

    @property
    def drift(self) -> HostArray:
        drift: HostArray = np.abs(self._serial - self.total) * min(1, LONGEST_RUN / self._terms)
        return drift


def row_sum(terms: HostArray) -> HostArray:
    # NumPy adds pairwise only along a contiguous axis.
    total: HostArray = np.ascontiguousarray(terms).sum(axis=1, keepdims=True)
    return total


def half_sum(terms: HostArray, dtype: DType, lanes: int) -> HostArray:
    """Each row's sum in interleaved accumulators, with the dtype's digits but never overflowing."""
    rows, width = terms.shape
    steps = min(-(-width // lanes), _LONGEST_HALF_RUN)
    taken = terms[:, : steps * lanes]
    split = 2.0 ** (53 - PRECISIONS[dtype].bits) + 1

    def shortened(values: HostArray) -> HostArray:
        # Veltkamp's splitting rounds to nearest, ties to even.
        raised = values * split
        return raised - (raised - values)

    padded = np.zeros((rows, steps * lanes))
    padded[:, : taken.shape[1]] = np.where(abs(taken) < 1, rounded(taken, dtype), shortened(taken))
    sums = np.zeros(rows * lanes)
    for step in padded.reshape(rows, steps, lanes).transpose(1, 0, 2).reshape(steps, -1):
        sums = shortened(sums + step)
    return shortened(row_sum(sums.reshape(rows, lanes)))
