"""Inputs on which the faults of a kernel show, each in its own way."""

import math
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.precision import HALVES, PRECISIONS
from tensorop_cli.analysis.rows import Rows, addresses
from tensorop_cli.core.dtypes import FLOAT16, FLOAT64, DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.kernels.rounding import round_into
from tensorop_cli.store.tensor import HostArray, Storage, Tensor

_HALF_LARGEST = PRECISIONS[FLOAT16].largest
# Its square still fits float16, and each half dtype has a fine grid around it.
_LARGE_MEAN = 200.0


class Setting(NamedTuple):
    rows: Rows
    dtype: DType
    eps: float
    p: float


class Place(NamedTuple):
    """Some elements of a tensor: each one's row and column, and its own random number."""

    row: HostArray
    column: HostArray
    noise: HostArray
    pattern: HostArray
    """A random number for each index along each axis, summed, so that no two slices are alike."""

    def by_row(self, *values: float) -> HostArray:
        return np.take(values, self.row, mode="wrap")


Values = Callable[[Place, Setting], HostArray]


def plain(at: Place, setting: Setting) -> HostArray:
    # Small enough that even a row's sum of squares fits float16.
    scale = min(1.0, math.sqrt(_HALF_LARGEST / 32 / setting.rows.width))
    means = at.by_row(-1.5, 1.0, -0.75, 2.0, 1.25)
    return scale * at.by_row(1.0, 0.25, 0.5) * (means + at.noise + at.pattern)  # type: ignore[no-any-return]


def tiny(at: Place, setting: Setting) -> HostArray:
    return math.sqrt(max(setting.eps, 1e-6)) * at.by_row(1.0, 0.25, 4.0, 0.5, 2.0) * at.noise


def offset(at: Place, setting: Setting) -> HostArray:
    """Some rows have a wide spread, and by surviving show that nothing overflowed."""
    if setting.dtype not in HALVES:
        spread = at.by_row(0.15, 0.4, 0.07, 5.0, 0.1)
        mean = _LARGE_MEAN * (3e4 if setting.dtype == FLOAT64 else 1)
        return mean * at.by_row(1.0, -0.9, 0.8, -1.1) + spread * at.noise  # type: ignore[no-any-return]
    # The least spread that the dtype can hold: a few elements are one step from the rest.
    step = 256 * PRECISIONS[setting.dtype].roundoff
    stepped = (at.noise > at.by_row(1.72, 1.6, 1.0, 2.0, 0.0)) | (at.column == 1)
    stepped = stepped + at.by_row(0, 0, 0, 5 / step) * at.noise
    return (_LARGE_MEAN + at.by_row(3, -11, 17, 37, -29, 7, 43) + step * stepped) * at.by_row(1, -1)  # type: ignore[no-any-return]


def large(at: Place, setting: Setting) -> HostArray:
    largest = min(PRECISIONS[setting.dtype].largest / 2, 1e30)
    peak = np.clip(np.power(16 * _HALF_LARGEST, 1 / setting.p), 1 / largest, largest)
    struck = (at.row % 2 == 0) & (
        at.column == (at.row + setting.rows.width // 3) % setting.rows.width
    )
    return np.where(struck, peak, plain(at, setting))


def stall(at: Place, setting: Setting) -> HostArray:
    """The first terms of a row's sum are 1, and each of the rest is too small to move that."""
    roundoff = PRECISIONS[setting.dtype if setting.dtype in HALVES else FLOAT16].roundoff
    first = at.column < min(32, 1 + setting.rows.width // 8)
    terms = np.where(first, 1.1, at.by_row(0.8, 0.5, 0.65) * roundoff) * (1 + at.noise / 20)
    return terms ** (1 / setting.p) * np.where(at.column % 2, -1, 1)


def probe_tensor(values: Values, setting: Setting, shape: Shape) -> Tensor:
    rows = setting.rows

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
        return values(Place(row, column, _noise(position, 0), np.asarray(pattern)), setting)

    return Tensor(_Formula(formula), Layout.dense(setting.dtype, shape))


def side_tensor(name: str, dtype: DType, shape: Shape) -> Tensor:
    """A weight that is nowhere near 0 or 1, a bias that is nowhere near 0, or any dy."""

    def formula(position: HostArray) -> HostArray:
        noise = _noise(position, 1 + len(name))
        if name == "dy":
            return noise + 0.25
        if name == "weight":
            return np.where(position % 2, 1.6, 0.55) + noise / 10
        return np.where(position % 3, 0.3, -0.4) + noise / 20

    return Tensor(_Formula(formula), Layout.dense(dtype, shape))


class _Formula(Storage):
    """Values that are computed from their positions, so take no memory at any size."""

    def __init__(self, formula: Callable[[HostArray], HostArray]) -> None:
        self.formula = formula

    def read(self, layout: Layout, out: HostArray) -> None:
        round_into(out.reshape(-1), self.formula(addresses(layout).reshape(prod(layout.shape))))

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("a probe is only read")


def _noise(keys: HostArray, stream: int) -> HostArray:
    """Uniform with variance 1, and the same for a key in any tile. The mixer is SplitMix64's."""
    bits = (keys.astype(np.uint64) + np.uint64(1 + (stream << 48))) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits / 2.0**63 - 1) * math.sqrt(3)
