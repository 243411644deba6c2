"""Judging a piece, and finding its figures, in one compiled pass."""

import math
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.judging import Rule, allowance, ulp_factors
from tensorop_cli.check.lazy import BinCounts, Lazy, Step
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece
from tensorop_cli.core.layout import box_shape, dense_strides
from tensorop_cli.tensors.tensor import HostArray

LEAST_DECADE, DECADES = -324, 635
KINDS_OF_ERROR = ("absolute", "relative", "ulps", "worst")


@cache
def _decade_edges() -> HostArray:
    """From zero to infinity."""
    return np.array([float(f"1e{power}") for power in range(LEAST_DECADE, LEAST_DECADE + DECADES)])


class Scan(NamedTuple):
    largest: dict[str, tuple[float, int, float, float]]
    """By kind: the error, its place in the output, the value and the right value."""
    decades: HostArray
    squares: float
    """The sum of those of the excess."""
    row_excess: HostArray
    bad: HostArray
    """Both are laid out as the piece is."""


class _Largest(Structure):
    _fields_ = (("error", c_double), ("position", c_int64), ("got", c_double), ("want", c_double))


class _Tally(Structure):
    """Mirrors `Tally` in src/tally.h."""

    _fields_ = (
        *((name, c_double) for name in ("scale", "step", "ulps")),
        ("rank", c_int64),
        *((name, c_void_p) for name in ("sizes", "strides", "decades", "row_excess", "bad")),
        ("squares", c_double),
        ("largest", _Largest * len(KINDS_OF_ERROR)),
    )


def scan(piece: Piece, subject: Subject, rule: Rule) -> Scan | None:
    """None for a piece that is left to NumPy: a small one, or one with a NaN or an infinity."""
    (got, want, bound), rows, dtype = piece.as_rows, subject.rows, subject.dtype
    if not isinstance(got, Lazy) or dtype is None:
        return None
    sizes, strides = box_shape(piece.box), dense_strides(subject.placed)
    axes = np.array([sizes, strides], np.int64).take(rows.order, axis=1)
    decades, ulps = BinCounts(_decade_edges()), rule.tolerance and rule.tolerance.ulps
    row_excess, bad = np.zeros(got.shape[0]), np.zeros(got.shape, bool)
    found = _Tally(
        *ulp_factors(dtype),
        math.nan if ulps is None else ulps,
        len(sizes),
        *(each.ctypes.data for each in axes),
        addressof(decades),
        row_excess.ctypes.data,
        bad.ctypes.data,
    )
    got.then(Step.tally, want, allowance(want, bound, dtype, rule), into=found).result()
    if math.isnan(found.squares):
        return None
    corner = sum(start * stride for (start, _), stride in zip(piece.box, strides, strict=True))
    largest = {
        kind: (each.error, corner + each.position, each.got, each.want)
        for kind, each in zip(KINDS_OF_ERROR, found.largest, strict=True)
        if each.error > 0
    }
    one_a_row = tuple(1 if axis in rows.reduced else size for axis, size in enumerate(sizes))
    laid_out = rows.unflatten(row_excess, one_a_row), rows.unflatten(bad, sizes)
    return Scan(largest, decades.counts, found.squares, *laid_out)
