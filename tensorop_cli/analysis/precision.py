"""What each float dtype can hold, and distances measured in its steps."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.kernels.rounding import round_into, widened
from tensorop_cli.store.tensor import HostArray

HALVES = (FLOAT16, BFLOAT16)


class Precision(NamedTuple):
    bits: int
    """Of the significand, the hidden one included."""
    min_exponent: int
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.bits

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.min_exponent - self.bits + 1)


PRECISIONS = {
    FLOAT16: Precision(11, -14, 65504.0),
    BFLOAT16: Precision(8, -126, (2 - 2.0**-7) * 2.0**127),
    FLOAT32: Precision(24, -126, float(np.finfo(np.float32).max)),
    FLOAT64: Precision(53, -1022, float(np.finfo(np.float64).max)),
}


def coarser(*dtypes: DType) -> DType | None:
    """The float dtype with the fewest digits among these, or their parts. None for integers."""
    parts = {"complex64": FLOAT32, "complex128": FLOAT64}
    floats = [parts.get(each.name, each) for each in dtypes if each.kind in ("float", "complex")]
    return min(floats, key=lambda dtype: PRECISIONS[dtype].bits, default=None)


def rounded(values: HostArray, dtype: DType) -> HostArray:
    """Float64 values, each moved to the nearest of the dtype."""
    narrow = np.empty(values.shape, dtype.carrier)
    round_into(narrow, values)
    wide: HostArray = widened(narrow)
    return wide


def ulps_apart(a: HostArray, b: HostArray, dtype: DType) -> HostArray:
    """How many of the dtype's steps lie between finite float64 values; a fraction off its grid."""
    if a.dtype.kind == "c" or b.dtype.kind == "c":
        return np.maximum(ulps_apart(a.real, b.real, dtype), ulps_apart(a.imag, b.imag, dtype))
    precision = PRECISIONS[dtype]
    # Scaled so that the dtype's subnormals are float64's, the bits count steps from zero.
    scale = 2.0 ** (-1022 - precision.min_exponent)
    from_a, from_b = ((np.abs(each) * scale).view(np.int64) for each in (a, b))
    steps: HostArray = np.abs(from_a - from_b).astype(np.float64)
    across = np.signbit(a) != np.signbit(b)
    steps[across] = from_a[across].astype(np.float64) + from_b[across]
    steps *= 2.0 ** (precision.bits - 53)
    return steps
