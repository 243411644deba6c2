"""How a layout lies in its storage, as `inspect` explains it."""

from itertools import product
from math import prod
from typing import NamedTuple

from tensorop_cli.core.explain import (
    broadcast_axes,
    describe_origin,
    overlapping_axes,
    reversed_axes,
)
from tensorop_cli.core.layout import AnyLayout, Layout, Shape
from tensorop_cli.core.notation import format_layout

_MAX_PICTURED = 256
_MAX_PICTURED_ROWS = 24


class StorageGeometry(NamedTuple):
    """A field is None where it depends on something unknown."""

    layout: str
    fortran_contiguous: bool | None = None
    collapsed: dict[str, Shape] | None = None
    bounds: tuple[int, int] | None = None
    span_bytes: int | None = None
    broadcast_axes: list[int] | None = None
    reversed_axes: list[int] | None = None
    overlapping_axes: list[int] | None = None
    origin: str | None = None
    storage_indices: list[int] | None = None


def geometry_of(layout: AnyLayout) -> StorageGeometry:
    text = format_layout(layout)
    if not isinstance(layout, Layout):
        if layout.contiguous:
            return StorageGeometry(text, broadcast_axes=[], reversed_axes=[], overlapping_axes=[])
        if layout.shape is None or layout.strides is None:
            return StorageGeometry(text)
        # The sign of a stride says the same of every size above 1.
        sizes = tuple(2 if size is None else size for size in layout.shape)
        like = Layout(layout.dtype, sizes, layout.strides)
        return StorageGeometry(
            text, broadcast_axes=broadcast_axes(like), reversed_axes=reversed_axes(like)
        )
    collapsed, (low, high) = layout.collapsed(), layout.bounds
    return StorageGeometry(
        text,
        layout.fortran_contiguous,
        {"shape": collapsed.shape, "strides": collapsed.strides},
        (low, high),
        (high - low) * layout.dtype.itemsize,
        broadcast_axes(layout),
        reversed_axes(layout),
        overlapping_axes(layout),
        describe_origin(layout),
        _storage_indices(layout),
    )


def _storage_indices(layout: Layout) -> list[int] | None:
    """The storage element that each index reads, in C order, if there are few enough to draw."""
    if not 0 < layout.size <= _MAX_PICTURED or prod(layout.shape[:-1]) > _MAX_PICTURED_ROWS:
        return None
    axes = zip(layout.shape, layout.strides, strict=True)
    reaches = ([index * stride for index in range(size)] for size, stride in axes)
    return [layout.offset + sum(parts) for parts in product(*reaches)]
