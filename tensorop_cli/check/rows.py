"""Tiles laid out as rows.

A row is a set of elements that an op reduces together: a line, a group or a column.
"""

from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box, Layout, Shape, dense_strides, operand_box
from tensorop_cli.tensors.tensor import HostArray, Tensor

Arrays = dict[str, HostArray]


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

    @property
    def runs(self) -> list[int]:
        """The lengths of a row's last axis, of its last two together, and so on."""
        return list(accumulate((self.domain[axis] for axis in reversed(self.reduced)), mul))

    def block_of(self, box: Box) -> Box:
        """The whole rows that a box lies in."""
        return tuple((0, self.domain[a]) if a in self.reduced else s for a, s in enumerate(box))

    def numbers_in(self, box: Box) -> HostArray:
        """The number of each row that a box meets."""
        return positions(operand_box(self.one_a_row, box), self.one_a_row).ravel()

    def starts_in(self, box: Box) -> bool:
        return all(box[axis][0] == 0 for axis in self.reduced)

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


def numbers(tensor: Tensor) -> HostArray:
    """Floats come as float64, and integers as they are stored."""
    values, kind = tensor.load(), tensor.layout.dtype.kind
    if kind == "complex":
        return values.astype(np.complex128)
    return tensor.layout.dtype.widened(values) if kind == "float" else values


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


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
