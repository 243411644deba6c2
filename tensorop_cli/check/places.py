"""Where in a tensor the mismatches sit."""

from ctypes import c_int64, c_void_p
from math import prod

import numpy as np

from tensorop_cli.check.results import AxisHits, ErrorMap, Tail, Where
from tensorop_cli.check.rows import positions
from tensorop_cli.core.layout import Box, Shape
from tensorop_cli.core.text import format_list
from tensorop_cli.native.cpu.library import function
from tensorop_cli.tensors.tensor import HostArray

_MAP_CELLS = (8, 64)
_LONGEST_COUNTED_AXIS = 1 << 16
_MOST_LISTED = 6


class Cells:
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
        self._grid = Cells(shape, _MAP_CELLS)
        self._cells = np.zeros(prod(self._grid.shape), np.int64)
        self._axes = [axis for axis, size in enumerate(shape) if size > 1]
        self._first = list(shape)
        self._last = [-1] * len(shape)
        self._hit = {
            a: np.zeros(n, bool) for a, n in enumerate(shape) if n <= _LONGEST_COUNTED_AXIS
        }
        # The earliest mismatch within the axes from each one on, taken together.
        self._earliest = [prod(shape[axis:]) for axis in range(len(shape))]

    def add_marked(self, marks: HostArray, box: Box, placed: Shape, build: str) -> None:
        """As `add`, compiled, for the elements marked in a box of this tensor in another shape."""
        # From this axis on, the box's elements lie together.
        axis = max((a for a, size in enumerate(placed) if box[a][1] < size), default=0)
        starts = positions((*box[:axis], *((start, 1) for start, _ in box[axis:])), placed)
        marks, shape = np.ascontiguousarray(marks), np.array(self.shape, np.int64)
        ends = np.array([self._first, self._last, self._earliest], np.int64)
        hit = [self._hit[a].ctypes.data if a in self._hit else 0 for a in range(len(shape))]
        arrays = (shape, self._cells, *ends, np.array(hit, np.uint64))
        sizes = (len(shape), *self._grid.cell, self._grid.shape[1])
        own = np.array([*sizes, *(each.ctypes.data for each in arrays)], np.uint64)
        function(build, "locate", None, c_void_p, c_void_p, c_void_p, c_int64, c_int64)(
            *(each.ctypes.data for each in (own, marks, starts)),
            starts.size,
            marks.size // starts.size,
        )
        self.count, (self._first, self._last, self._earliest) = (
            int(self._cells.sum()),
            ends.tolist(),
        )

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

    def merge(self, other: "Places") -> None:
        self.count += other.count
        self._cells += other._cells
        self._first = list(map(min, self._first, other._first))
        self._last = list(map(max, self._last, other._last))
        self._earliest = list(map(min, self._earliest, other._earliest))
        for axis, hit in other._hit.items():
            self._hit[axis] |= hit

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

    def where(self) -> Where:
        grid, tail = self._grid, self.tail()
        counts = {axis: int(hit.sum()) for axis, hit in self._hit.items()}
        return Where(
            self.describe(),
            [AxisHits(a, self._first[a], self._last[a], counts.get(a)) for a in self._axes],
            tail if tail and tail.length <= tail.size / 2 else None,
            ErrorMap(grid.rows, grid.columns, grid.cell, self._cells.reshape(grid.shape).tolist()),
        )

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
