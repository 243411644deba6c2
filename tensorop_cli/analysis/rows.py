"""Tensors read in step, a tile at a time, with each tile laid out as rows.

A row is a set of elements that an op reduces together: a line, a group or a column.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box, Layout, Shape, dense_strides
from tensorop_cli.core.views import reshaped
from tensorop_cli.engine.plan import Limits, boxes, make_plan
from tensorop_cli.engine.run import densified, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.kernels.rounding import widened
from tensorop_cli.reductions.copy import copy_work
from tensorop_cli.reductions.work import Operand
from tensorop_cli.store.tensor import HostArray, Tensor

Arrays = dict[str, HostArray]

# Small enough that a tile's many float64 copies stay in cache.
_TILE_ELEMENTS = 1 << 15


class Rows(NamedTuple):
    """A shape, and the axes that each row runs along. An operand may have size 1 on any axis."""

    domain: Shape
    reduced: Shape

    @classmethod
    def lines(cls, shape: Shape) -> "Rows":
        """Along the last axis."""
        return cls(shape or (1,), (max(len(shape) - 1, 0),))

    @property
    def width(self) -> int:
        return prod(self.domain[axis] for axis in self.reduced)

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.one_a_row)

    @property
    def one_a_row(self) -> Shape:
        return tuple(1 if axis in self.reduced else n for axis, n in enumerate(self.domain))

    @property
    def order(self) -> Shape:
        kept = (axis for axis in range(len(self.domain)) if axis not in self.reduced)
        return (*kept, *self.reduced)

    def blocks(self, tile: Shape) -> Iterator[Box]:
        """Boxes of whole rows, as many in each as a tile reaches."""
        extents = (self.domain[a] if a in self.reduced else n for a, n in enumerate(tile))
        return boxes(whole(self.domain), tuple(extents))

    def box_of(self, row: int) -> Box:
        index = np.unravel_index(row, self.one_a_row)
        sizes = enumerate(self.domain)
        return tuple((0, n) if a in self.reduced else (int(index[a]), 1) for a, n in sizes)

    def flatten(self, tile: HostArray, sizes: Shape) -> HostArray:
        """A tile as (rows, width). Either size is 1 if the operand does not vary along it."""
        kept = self.order[: len(sizes) - len(self.reduced)]
        shape = list(tile.shape)
        for axes in (kept, self.reduced):
            if any(tile.shape[axis] > 1 for axis in axes):
                for axis in axes:
                    shape[axis] = sizes[axis]
        spread = tile if tile.shape == tuple(shape) else np.broadcast_to(tile, shape)
        return spread.transpose(self.order).reshape(prod(shape[axis] for axis in kept), -1)

    def unflatten(self, rows: HostArray, sizes: Shape) -> HostArray:
        order = self.order
        back = sorted(range(len(order)), key=order.__getitem__)
        return rows.reshape([sizes[axis] for axis in order]).transpose(back)

    def load(self, tensors: Mapping[str, Tensor], box: Box) -> Arrays:
        """Floats come as float64, and integers as they are stored."""
        return {
            name: self.flatten(
                numbers(tensor.tile(within(box, tensor.layout.shape))), sizes_of(box)
            )
            for name, tensor in tensors.items()
        }


def host_runtime(memory: int) -> Runtime:
    """Analysis runs on the CPU, whatever the job runs on."""
    return Runtime(Settings.read({"memory": memory}))


def plan_tile(rows: Rows, tensors: dict[str, Tensor], runtime: Runtime) -> Shape:
    """Replaces chunked tensors by dense copies if no tile of whole chunks fits the budget."""
    memory = runtime.settings.memory
    named = dict(zip(("x", *map(str, range(len(tensors)))), tensors.values(), strict=False))
    work = copy_work(rows.domain, FLOAT64)._replace(
        reduced=rows.reduced,
        inputs={name: Operand(tensor.layout.shape, FLOAT64) for name, tensor in named.items()},
        outputs={},
    )
    plan = make_plan(work, named, {}, Limits(memory, 1, _TILE_ELEMENTS, False, True))
    chunked = [name for name, (storage, layout) in tensors.items() if storage.grain(layout)]
    if plan is not None and (plan.memory <= memory or not chunked):
        return plan.tile
    tensors.update({name: densified(tensors[name], runtime) for name in chunked})
    return plan_tile(rows, tensors, runtime)


def in_shape(tensor: Tensor, shape: Shape, runtime: Runtime) -> Tensor:
    """The tensor's first values, in C order, in this shape. A view where there is one."""
    view = tensor.layout.size == prod(shape) and viewed(tensor, lambda old: reshaped(old, shape))
    return view or densified(tensor, runtime).view(Layout.dense(tensor.layout.dtype, shape))


def numbers(tensor: Tensor) -> HostArray:
    values, kind = tensor.load(), tensor.layout.dtype.kind
    if kind == "complex":
        return values.astype(np.complex128)
    return widened(values) if kind == "float" else values


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def sizes_of(box: Box) -> Shape:
    return tuple(size for _, size in box)


def within(box: Box, shape: Shape) -> Box:
    """The part of an operand that a box of the domain uses."""
    return tuple((0, 1) if size == 1 else span for span, size in zip(box, shape, strict=True))


def positions(box: Box, shape: Shape) -> HostArray:
    """The place in C order of each of the box's elements."""
    return addresses(Layout(FLOAT64, shape, dense_strides(shape)).tile(box))


def addresses(layout: Layout) -> HostArray:
    found = np.array(layout.offset)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        found = found[..., None] + np.arange(size) * stride
    return found


def index_of(position: int, shape: Shape) -> list[int]:
    return [int(each) for each in np.unravel_index(position, shape)] if shape else []
