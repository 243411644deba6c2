"""The layout algebra: new layouts over the same storage. Callers have checked the arguments."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from math import inf, prod
from types import EllipsisType
from typing import NamedTuple

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import (
    Layout,
    PartialLayout,
    PartialShape,
    Shape,
    check_limits,
    dense_strides,
)
from tensorop_cli.core.text import format_shape, plural

Index = tuple[int | slice | EllipsisType | None, ...]
"""A NumPy basic index."""


class Seam(NamedTuple):
    """Two axes, neighbours but for axes of size 1, that a reshape must merge and cannot."""

    outer: int
    inner: int


def permuted(layout: Layout, dims: Sequence[int]) -> Layout:
    shape = tuple(layout.shape[dim] for dim in dims)
    return layout._replace(shape=shape, strides=tuple(layout.strides[dim] for dim in dims))


def broadcast_to(layout: Layout, shape: Shape) -> Layout:
    added = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[added:], strict=True)
    strides = (0,) * added + tuple(stride if size == to else 0 for size, stride, to in kept)
    return layout._replace(shape=shape, strides=strides)


def blocking_seams(layout: Layout, shape: Shape) -> list[Seam]:
    """What stops `layout` from being viewed in `shape`; nothing if it can be."""
    if layout.size == 0:
        return []
    # A seam is harmless only where the new shape has an axis boundary too.
    boundaries = set(dense_strides(shape))
    elements_inside = dense_strides(layout.shape)
    axes = [axis for axis, size in enumerate(layout.shape) if size != 1]
    return [
        Seam(outer, inner)
        for outer, inner in pairwise(axes)
        if layout.strides[outer] != layout.strides[inner] * layout.shape[inner]
        and elements_inside[outer] not in boundaries
    ]


def certain_seams(layout: PartialLayout, shape: PartialShape) -> list[Seam]:
    """The seams among the last axes that block a view whatever the unknown sizes are, 0 aside."""
    if layout.shape is None or layout.strides is None:
        return []
    own, wanted = _known_tail(layout.shape), _known_tail(shape)
    first = len(layout.shape) - len(own)
    tail = Layout(layout.dtype, own, layout.strides[first:])
    # An unknown size of the target may put a boundary at any seam outside it, unless it is first.
    reach = prod(wanted) if len(wanted) < len(shape) - 1 else inf
    return [
        Seam(first + outer, first + inner)
        for outer, inner in blocking_seams(tail, (1, *wanted))
        if prod(own[outer + 1 :]) < reach
    ]


def _known_tail(shape: PartialShape) -> Shape:
    known = takewhile(lambda size: size is not None, reversed(shape))
    return tuple(size for size in known if size is not None)[::-1]


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The view in a shape of as many elements, or None where only a copy has that shape."""
    if shape == layout.shape:
        return layout
    if layout.contiguous:
        return Layout(layout.dtype, shape, dense_strides(shape), layout.offset)
    if blocking_seams(layout, shape):
        return None
    collapsed = layout.collapsed()
    runs = list(zip(collapsed.shape, collapsed.strides, strict=True))
    left, stride = runs.pop()
    strides = []
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        strides.append(stride)
        left //= size
        stride *= size
    return layout._replace(shape=shape, strides=tuple(reversed(strides)))


def indexed(layout: Layout, index: Index) -> Layout:
    """`tensor[index]`, as NumPy lays it out."""
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = layout.offset, 0
    for item in _spelled_out(index, layout.shape):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(item, slice):
            taken = range(size)[item]
            shape.append(len(taken))
            strides.append(stride * taken.step if len(taken) > 1 else stride)
            offset += stride * taken.start if taken else 0
        elif -size <= item < size:
            offset += stride * (item % size)
        else:
            raise InputError(
                f"index {item} is out of range for axis {axis} of shape "
                f"{format_shape(layout.shape)}",
                f"Give an index from {-size} to {size - 1}." if size else None,
            )
        axis += 1
    check_limits(layout.dtype, tuple(shape))
    return Layout(layout.dtype, tuple(shape), tuple(strides), offset)


def _spelled_out(index: Index, shape: Shape) -> list[int | slice | None]:
    """The index with a full slice for each axis that it leaves out."""
    if index.count(...) > 1:
        raise InputError("a slice can hold only one '...'")
    named = sum(item is not None and item is not ... for item in index)
    if named > len(shape):
        raise InputError(
            f"the slice has {plural(named, 'position')}, but the shape {format_shape(shape)} "
            f"has only {len(shape)}"
        )
    items: list[int | slice | None] = []
    for item in index if ... in index else (*index, ...):
        items += [slice(None)] * (len(shape) - named) if item is ... else [item]
    return items
