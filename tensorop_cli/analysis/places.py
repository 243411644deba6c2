"""Where in a tensor the mismatches sit."""

from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.record import Record
from tensorop_cli.store.tensor import HostArray

_MAP_CELLS = (8, 64)
_LONGEST_COUNTED_AXIS = 1 << 16
_MOST_LISTED = 6


class Tail(NamedTuple):
    """The last `length` of the `size` positions along these axes, taken together."""

    axes: Shape
    length: int
    size: int


class Grid:
    """A tensor as a picture: its lines from top to bottom, its last axis from left to right."""

    def __init__(self, shape: Shape, cells: tuple[int, int]) -> None:
        self.rows, self.columns = prod(shape[:-1]), prod(shape[-1:])
        self.cell = (-(-self.rows // cells[0]) or 1, -(-self.columns // cells[1]) or 1)
        self.shape = (-(-self.rows // self.cell[0]), -(-self.columns // self.cell[1]))

    def cells_of(self, positions: HostArray) -> HostArray:
        row = positions // self.columns
        column = positions - row * self.columns
        cells: HostArray = row // self.cell[0] * self.shape[1] + column // self.cell[1]
        return cells


class Places:
    def __init__(self, shape: Shape, channel_axis: int | None = None) -> None:
        self.shape = shape
        self.channel_axis = 1 if channel_axis is None and len(shape) > 3 else channel_axis
        self.count = 0
        self._grid = Grid(shape, _MAP_CELLS)
        self._cells = np.zeros(prod(self._grid.shape), np.int64)
        self._axes = [axis for axis, size in enumerate(shape) if size > 1]
        self._first = list(shape)
        self._last = [-1] * len(shape)
        self._hit = {
            a: np.zeros(n, bool) for a, n in enumerate(shape) if n <= _LONGEST_COUNTED_AXIS
        }
        # The earliest mismatch within the axes from each one on, taken together.
        self._earliest = [prod(shape[axis:]) for axis in range(len(shape))]

    def add(self, positions: HostArray) -> None:
        """The mismatches' places in C order."""
        self.count += positions.size
        self._cells += np.bincount(self._grid.cells_of(positions), minlength=self._cells.size)
        for axis in self._axes:
            self._earliest[axis] = min(self._earliest[axis], int(positions.min()))
            inner = prod(self.shape[axis + 1 :])
            index = positions // inner
            positions = positions - index * inner
            self._first[axis] = min(self._first[axis], int(index.min()))
            self._last[axis] = max(self._last[axis], int(index.max()))
            if axis in self._hit:
                self._hit[axis][index] = True

    def tail(self) -> Tail | None:
        """The smallest tail that holds every mismatch, if mismatches nearly fill it."""
        tails = [Tail((a,), self.shape[a] - self._first[a], self.shape[a]) for a in self._axes]
        for number, axis in enumerate(self._axes[:-1]):
            size, axes = prod(self.shape[axis:]), tuple(self._axes[number:])
            tails.append(Tail(axes, size - self._earliest[axis], size))
        tail = min(tails, key=lambda tail: tail.length / tail.size, default=Tail((), 1, 1))
        reaches_the_end = all(self._last[axis] == self.shape[axis] - 1 for axis in tail.axes)
        filled = self.count * tail.size >= 0.8 * tail.length * prod(self.shape)
        return tail if reaches_the_end and filled else None

    def name_tail(self, tail: Tail) -> str:
        """As in `the last 8 of 768 columns`."""
        if len(tail.axes) == 1:
            return f"the last {tail.length:,} of {tail.size:,} {self._noun(tail.axes[0], True)}"
        columns = self.shape[-1]
        if len(tail.axes) < len(self._axes):
            return f"the last {tail.length:,} of each {tail.size:,} elements"
        if tail.length % columns == 0 and columns > 1:
            return f"the last {tail.length // columns:,} of {tail.size // columns:,} rows"
        return f"the last {tail.length:,} of {tail.size:,} elements"

    def describe(self) -> str:
        if self.count == prod(self.shape):
            return "in every element"
        tail = self.tail()
        if tail and tail.length <= tail.size / 2:
            return f"only in the tail: {self.name_tail(tail)}"
        confined = [phrase for axis in self._axes if (phrase := self._confined(axis))]
        if confined:
            return f"only in {'; '.join(confined)}"
        return "throughout" if self.count > prod(self.shape) / 10 else "scattered"

    def record(self) -> Record:
        grid, tail = self._grid, self.tail()
        return {
            "summary": self.describe(),
            "axes": [
                {
                    "axis": axis,
                    "first": self._first[axis],
                    "last": self._last[axis],
                    "indices": int(self._hit[axis].sum()) if axis in self._hit else None,
                }
                for axis in self._axes
            ],
            "tail": tail._asdict() if tail and tail.length <= tail.size / 2 else None,
            "map": {
                "rows": grid.rows,
                "columns": grid.columns,
                "cell": grid.cell,
                "counts": self._cells.reshape(grid.shape).tolist(),
            },
        }

    def _confined(self, axis: int) -> str | None:
        first, last, size = self._first[axis], self._last[axis], self.shape[axis]
        if first == last:
            return self._named(axis, str(first), False)
        hit = np.flatnonzero(self._hit[axis]) if axis in self._hit else None
        # A few mismatches miss most indices by chance.
        if hit is None or hit.size > self.count / 2 or hit.size == size:
            narrow = last - first < size / 2 and self.count > _MOST_LISTED
            return self._named(axis, f"{first} to {last}", True) if narrow else None
        steps = np.unique(np.diff(hit))
        if hit.size > 2 and steps.size == 1:
            stride = "" if steps[0] == 1 else f" in steps of {steps[0]}"
            return self._named(axis, f"{first} to {last}{stride}", True)
        if hit.size <= _MOST_LISTED:
            return self._named(axis, format_list(hit), True)
        if hit.size > 0.9 * size:
            return None
        return f"{hit.size:,} of {size:,} {self._noun(axis, True)}"

    def _named(self, axis: int, which: str, many: bool) -> str:
        noun, _, of_axis = self._noun(axis, many).partition(" ")
        return f"{noun} {which} {of_axis}".rstrip()

    def _noun(self, axis: int, many: bool) -> str:
        rank, ending = len(self.shape), "s" * many
        if axis == self.channel_axis:
            return f"channel{ending}"
        if axis == rank - 1:
            return f"element{ending}" if self._axes == [axis] else f"column{ending}"
        if axis == rank - 2 and self._axes[0] == axis:
            return f"row{ending}"
        return f"{'indices' if many else 'index'} of axis {axis}"
