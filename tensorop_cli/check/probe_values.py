"""Inputs on which the faults of a kernel show, each in its own way."""

import math
from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.rows import Rows, addresses
from tensorop_cli.core.dtypes import FLOAT16, HALVES, DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

_HALF_LARGEST = FLOAT16.bits.largest


class Elements(NamedTuple):
    """Some elements of a probe: each one's row and column, and its own random number."""

    row: HostArray
    column: HostArray
    noise: HostArray
    pattern: HostArray
    """A random number for each index along each axis, summed, so that no two slices are alike."""
    width: int
    dtype: DType

    def by_row(self, *values: float) -> HostArray:
        return np.take(values, self.row % len(values))


Values = Callable[[Elements], HostArray]
SideValues = Callable[[HostArray, HostArray], HostArray]
"""From the positions of a side input's elements, and a random number for each."""


class Aim(NamedTuple):
    """A probe. One with its own `width` is written only if its fault is hidden without it."""

    name: str
    purpose: str
    values: Values
    width: int | None = None


def plain(at: Elements) -> HostArray:
    # Small enough that even a row's sum of squares fits float16.
    scale = min(1.0, math.sqrt(_HALF_LARGEST / 32 / at.width))
    means = at.by_row(-1.5, 1.0, -0.75, 2.0, 1.25)
    return scale * at.by_row(1.0, 0.25, 0.5) * (means + at.noise + at.pattern)  # type: ignore[no-any-return]


def _large(power: float, at: Elements) -> HostArray:
    largest = min(at.dtype.bits.largest / 2, 1e30)
    peak = np.clip(np.power(16 * _HALF_LARGEST, 1 / power), 1 / largest, largest)
    struck = (at.row % 2 == 0) & (at.column == (at.row + at.width // 3) % at.width)
    return np.where(struck, peak, plain(at))


def _stall(power: float, at: Elements) -> HostArray:
    """The first terms of a row's sum are 1, and each of the rest is too small to move that."""
    roundoff = (at.dtype if at.dtype in HALVES else FLOAT16).bits.roundoff
    first = at.column < min(32, 1 + at.width // 8)
    terms = np.where(first, 1.1, at.by_row(0.8, 0.5, 0.65) * roundoff) * (1 + at.noise / 20)
    return terms ** (1 / power) * np.where(at.column % 2, -1, 1)


def probe_tensor(values: Values, rows: Rows, dtype: DType, shape: Shape) -> Tensor:
    def formula(position: HostArray) -> HostArray:
        index = np.unravel_index(position, rows.domain)
        row = column = np.zeros_like(position)
        for axis, (at, size) in enumerate(zip(index, rows.domain, strict=True)):
            row, column = (
                (row, column * size + at) if axis in rows.reduced else (row * size + at, column)
            )
        pattern = sum(_noise(at, 9 + axis) for axis, at in enumerate(index)) / (
            2 * len(index) ** 0.5
        )
        return values(
            Elements(row, column, _noise(position, 0), np.asarray(pattern), rows.width, dtype)
        )

    return Tensor(_Formula(formula), Layout.dense(dtype, shape))


def side_tensor(name: str, values: SideValues, dtype: DType, shape: Shape) -> Tensor:
    storage = _Formula(lambda position: values(position, _noise(position, 1 + len(name))))
    return Tensor(storage, Layout.dense(dtype, shape))


PLAIN = Aim("plain", "the formula, the axes and the dump", plain)
# Odd, so that any block leaves a tail, and short enough that n - 1 shows even in bfloat16.
NARROW = Aim("narrow", "counts, padding and tails: the rows are short and odd", plain, 11)
LONG_ROW = 4099


def overflow_aims(power: float) -> tuple[Aim, ...]:
    """For an op that sums this power of its values."""
    return (Aim("large", "overflow in float16", partial(_large, power)),)


def stall_aims(power: float) -> tuple[Aim, ...]:
    aim = Aim("stall", "sums that stall in half precision", partial(_stall, power))
    return aim, Aim("long", f"{aim.purpose}, on long rows", aim.values, LONG_ROW)


class _Formula(Storage):
    """Values that are computed from their positions, so take no memory at any size."""

    def __init__(self, formula: Callable[[HostArray], HostArray]) -> None:
        self.formula = formula

    def read(self, layout: Layout, out: HostArray) -> None:
        layout.dtype.round_into(
            out.reshape(-1), self.formula(addresses(layout).reshape(prod(layout.shape)))
        )

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("a probe is only read")


def _noise(keys: HostArray, stream: int) -> HostArray:
    """Uniform with variance 1, and the same for a key in any tile. The mixer is SplitMix64's."""
    bits = (keys.astype(np.uint64) + np.uint64(1 + (stream << 48))) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits / 2.0**63 - 1) * math.sqrt(3)
