"""The same values in memory that is not dense, as slicing, transposing and expanding leave it."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.layout import Layout, Shape, dense_strides
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import Tensor


class View(NamedTuple):
    name: str
    base: Callable[[Shape], Shape]
    """The shape of the dense tensor that it is taken from."""
    layout: Callable[[Layout], Layout]
    """From the base's strides with the view's shape."""
    slice: str | None = None
    """That takes it from the base, if one does."""
    least_rank: int = 2

    def of(self, dense: Layout) -> Layout:
        return self.layout(dense._replace(strides=dense_strides(self.base(dense.shape)), offset=0))


def _stepped(layout: Layout) -> Layout:
    return layout._replace(strides=(*layout.strides[:-1], 2))


def _last_two_swapped(layout: Layout) -> Layout:
    *outer, rows, _ = layout.shape
    return layout._replace(strides=(*layout.strides[: len(outer)], 1, rows))


def _second_axis_last(layout: Layout) -> Layout:
    first, second, *others = layout.shape
    outer, *middle, inner = dense_strides((first, *others, second))
    return layout._replace(strides=(outer, inner, *middle))


# Every base has as many elements as its view, so a kernel that takes it for dense stays inside.
VIEWS = (
    View("sliced", lambda s: (*s[:-1], s[-1] + 8), lambda layout: layout, "[...,:-8]"),
    View(
        "unaligned", lambda s: (*s[:-1], s[-1] + 1), lambda v: v._replace(offset=1), "[...,1:]", 1
    ),
    View("stepped", lambda s: (*s[:-1], 2 * s[-1]), _stepped, "[...,::2]", 1),
    View("transposed", tuple, _last_two_swapped),
    View("channels-last", tuple, _second_axis_last, least_rank=4),
    View("expanded", tuple, lambda v: v._replace(strides=(0, *v.strides[1:])), least_rank=1),
)


def views_of(
    name: str, dense: Layout, is_written: bool, not_tried: dict[str, None]
) -> Iterator[View]:
    for view in VIEWS:
        # An expanded input cannot be written to.
        if len(dense.shape) >= view.least_rank and not (is_written and view.name == "expanded"):
            if (taken := view.of(dense)).contiguous and not taken.offset:
                not_tried[f"{view.name} {name}, which in this shape is dense"] = None
            else:
                yield view


def as_view(tensor: Tensor, view: View) -> Tensor:
    """The gaps hold values like the tensor's own. An expanded view keeps the first slice alone."""
    values, base, layout = tensor.load(), view.base(tensor.layout.shape), view.of(tensor.layout)
    gaps = np.random.default_rng(0).choice(values.ravel(), prod(base))
    storage = MemoryStorage(gaps)
    storage.resident(layout)[...] = values if layout.strides[0] else values[:1]
    return Tensor(storage, layout)
