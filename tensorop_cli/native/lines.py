"""Tiles as (before, length, after), for compiled kernels that work along the middle axis."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tensorop_cli.core.arrays import Array, dense, namespace
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.views import reshaped


class Lines(NamedTuple):
    """Arrays that all have these sizes and strides. The last axis of size above 1 is dense."""

    sizes: Shape
    block_stride: int
    row_stride: int
    inputs: Sequence[Array]
    out: Array | None

    @classmethod
    def of(cls, inputs: Sequence[Array], out: Array | None, axes: Shape) -> "Lines":
        """`axes` are neighbours. Arrays whose strides do not suit are replaced by dense ones."""
        sizes = in_three_axes(inputs[0].shape, axes)
        strides, *others = {_strides(each, sizes) for each in (*inputs, out) if each is not None}
        if strides is not None and not others:
            return cls(sizes, *strides, inputs, out)
        if out is not None and not out.flags.c_contiguous:
            out = namespace(out).empty(out.shape, out.dtype)
        return cls(sizes, sizes[1] * sizes[2], sizes[2], list(map(dense, inputs)), out)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.sizes[0] * self.sizes[2]


def in_three_axes(shape: Shape, axes: Shape) -> Shape:
    first, end = axes[0], axes[-1] + 1
    return prod(shape[:first]), prod(shape[first:end]), prod(shape[end:])


def _strides(array: Array, sizes: Shape) -> tuple[int, int] | None:
    before, length, after = sizes
    if array.flags.c_contiguous:
        return length * after, after
    steps = tuple(step // array.itemsize for step in array.strides)
    view = reshaped(Layout(FLOAT64, array.shape, steps), sizes)
    if view is None or min(steps) < 0 or view.strides[1 if after == 1 else 2] != 1:
        return None
    return view.strides[0] if before > 1 else length * after, view.strides[1]
