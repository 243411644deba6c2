"""An 8-bit float output: wider arithmetic, and then one rounding to the nearest."""

from typing import TypeGuard

import numpy as np

from tensorop_cli.core.dtypes import FLOAT32, DType, coarser
from tensorop_cli.tensors.tensor import HostArray


def is_float8(dtype: DType | None) -> TypeGuard[DType]:
    return dtype is not None and dtype.is_float and dtype.itemsize == 1


def computed_in(output: DType, *inputs: DType) -> DType:
    """The dtype that a kernel's steps may round to."""
    if not is_float8(output):
        return output
    return coarser(FLOAT32, *(each for each in inputs if not is_float8(each))) or FLOAT32


def last_rounding(sizes: HostArray, dtype: DType | None) -> HostArray | float:
    """Half a step at these magnitudes. A wider dtype's is part of the model's bound."""
    if not is_float8(dtype):
        return 0.0
    bits = dtype.bits
    exponent = np.frexp(np.clip(sizes, 2.0**bits.min_exponent, bits.largest))[1]
    half_step: HostArray = np.ldexp(bits.roundoff, exponent - 1)
    return half_step


def lost_by_rounding(values: HostArray, dtype: DType | None) -> HostArray:
    """How far from these results a kernel's own may have been. The largest may stand for any."""
    if not is_float8(dtype):
        return np.zeros((1, 1))
    sizes = np.abs(values)
    return np.where(sizes < dtype.bits.largest, last_rounding(sizes, dtype), np.inf)


def nearest(values: HostArray, dtype: DType) -> HostArray:
    """Values past the dtype's range become its largest, as a GPU's conversion makes them."""
    rounded: HostArray = dtype.rounded(np.clip(values, -dtype.bits.largest, dtype.bits.largest))
    return rounded
