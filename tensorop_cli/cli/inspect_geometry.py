"""How a layout lies in its storage, as fields of the record of `inspect`."""

from itertools import product
from math import prod

from tensorop_cli.core.explain import (
    broadcast_axes,
    describe_origin,
    overlapping_axes,
    reversed_axes,
)
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.notation import format_layout
from tensorop_cli.engine.record import Record

_MAX_PICTURED = 256
_MAX_PICTURED_ROWS = 24

_UNKNOWN = dict.fromkeys(
    (
        "fortran_contiguous",
        "collapsed",
        "bounds",
        "span_bytes",
        "broadcast_axes",
        "reversed_axes",
        "overlapping_axes",
        "origin",
        "storage_indices",
    )
)


def geometry_record(layout: AnyLayout) -> Record:
    """A field is None where it depends on something unknown."""
    record = {"layout": format_layout(layout), **_UNKNOWN}
    if not isinstance(layout, Layout):
        if layout.shape is not None and layout.strides is not None:
            # The sign of a stride says the same of every size above 1.
            sizes = tuple(2 if size is None else size for size in layout.shape)
            record |= _directions(Layout(layout.dtype, sizes, layout.strides))
        if layout.contiguous:
            record |= {"broadcast_axes": [], "reversed_axes": [], "overlapping_axes": []}
        return record
    collapsed, (low, high) = layout.collapsed(), layout.bounds
    return record | {
        "fortran_contiguous": layout.fortran_contiguous,
        "collapsed": {"shape": collapsed.shape, "strides": collapsed.strides},
        "bounds": (low, high),
        "span_bytes": (high - low) * layout.dtype.itemsize,
        **_directions(layout),
        "overlapping_axes": overlapping_axes(layout),
        "origin": describe_origin(layout),
        "storage_indices": _storage_indices(layout),
    }


def _directions(layout: Layout) -> Record:
    return {"broadcast_axes": broadcast_axes(layout), "reversed_axes": reversed_axes(layout)}


def _storage_indices(layout: Layout) -> list[int] | None:
    """The storage element that each index reads, in C order, if there are few enough to draw."""
    if not 0 < layout.size <= _MAX_PICTURED or prod(layout.shape[:-1]) > _MAX_PICTURED_ROWS:
        return None
    axes = zip(layout.shape, layout.strides, strict=True)
    reaches = ([index * stride for index in range(size)] for size, stride in axes)
    return [layout.offset + sum(parts) for parts in product(*reaches)]
