"""Storage that is reached through N-dimensional slices, as chunked HDF5 and Zarr are.

Layouts count elements as if the array were held in C order. One can be addressed when each of its
axes moves along a single axis of the array, which slicing, permuting, broadcasting and splitting
an axis all preserve. Merging axes does not, and nor does a split that cuts across many chunks.
"""

from abc import abstractmethod
from collections.abc import Iterator
from math import gcd, isqrt, prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.layout import Layout, Shape, dense_strides
from tensorop_cli.tensors.memory import copy_array
from tensorop_cli.tensors.tensor import HostArray, Storage

Selection = tuple[slice, ...]

_CHUNK_BYTES = 1 << 20
_MAX_GRAIN_CHUNKS = 4


class _Move(NamedTuple):
    """One step along a layout's `axis` is `step` along the array's axis `along`."""

    along: int
    step: int
    axis: int


class ChunkedStorage(Storage):
    def __init__(self, shape: Shape, chunks: Shape) -> None:
        self.shape = shape
        self.chunks = chunks

    @abstractmethod
    def read_selection(self, selection: Selection, out: HostArray) -> None:
        """Fill the C-contiguous `out`. Each slice has a start, a stop and a positive step."""

    @abstractmethod
    def write_selection(self, selection: Selection, values: HostArray) -> None:
        """Store the C-contiguous `values`. The engine writes whole chunks, each once."""

    def can_address(self, layout: Layout) -> bool:
        if (located := self._locate(layout)) is None:
            return layout.size == 0
        # A split that is out of step with the chunks can make the least tile any size at all.
        grain, taken = self._grain(layout), [1] * len(self.shape)
        for along, _, axis in located[1]:
            taken[along] *= grain[axis]
        return all(n <= _MAX_GRAIN_CHUNKS * c for n, c in zip(taken, self.chunks, strict=True))

    def grain(self, layout: Layout) -> Shape | None:
        return self._grain(layout)

    def _grain(self, layout: Layout) -> Shape:
        grain = [1] * len(layout.shape)
        _, moves = self._locate(layout) or ((), [])
        for along, step, axis in moves:
            chunk, size = self.chunks[along], layout.shape[axis]
            # A stride past the chunk's end meets a new chunk at each step, so needs no grouping.
            split = any(other.along == along and other.axis != axis for other in moves)
            exact = chunk // gcd(chunk, step)
            grain[axis] = min(size, exact if split else -(-chunk // abs(step)))
            # The inner part of a split axis starts anew inside a chunk, unless chunks divide it.
            inner = any(other.along == along and abs(other.step) > abs(step) for other in moves)
            if inner and step * size % chunk:
                grain[axis] = size
        return tuple(grain)

    def read(self, layout: Layout, out: HostArray) -> None:
        if out.size == 0:
            return
        distinct = _cut(out, [slice(None) if stride else slice(1) for stride in layout.strides])
        for selection, shape, part in self._pieces(layout, distinct):
            if part.flags.c_contiguous:
                self.read_selection(selection, part.reshape(shape))
            else:
                values = np.empty(shape, out.dtype)
                self.read_selection(selection, values)
                copy_array(values.reshape(part.shape), part)
        if distinct.shape != out.shape:
            out[...] = distinct.copy()

    def write(self, layout: Layout, values: HostArray) -> None:
        if values.size == 0:
            return
        for selection, shape, part in self._pieces(layout, values):
            self.write_selection(selection, np.ascontiguousarray(part).reshape(shape))

    def _locate(self, layout: Layout) -> tuple[list[int], list[_Move]] | None:
        """The array index of the layout's first element, and where each of its axes leads."""
        if layout.size == 0:
            return None
        units = dense_strides(self.shape)
        first = [layout.offset // unit % n for unit, n in zip(units, self.shape, strict=True)]
        low, high = list(first), list(first)
        moves = []
        for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            if size == 1 or stride == 0:
                continue
            along = next(index for index, unit in enumerate(units) if stride % unit == 0)
            step = stride // units[along]
            (high if step > 0 else low)[along] += step * (size - 1)
            if low[along] < 0 or high[along] >= self.shape[along]:
                return None
            moves.append(_Move(along, step, axis))
        return first, moves

    def _pieces(
        self, layout: Layout, array: HostArray
    ) -> Iterator[tuple[Selection, Shape, HostArray]]:
        """Selections that cover the layout, each with its shape and its part of `array`."""
        located = self._locate(layout)
        assert located is not None, "the caller checks can_address"
        first, moves = located
        starts, steps, counts = list(first), [1] * len(first), [1] * len(first)
        turn = [slice(None)] * array.ndim
        moves.sort(key=lambda move: (move.along, -abs(move.step)))
        for along, step, axis in reversed(moves):
            size = layout.shape[axis]
            if counts[along] == 1:
                steps[along] = abs(step)
            elif abs(step) != steps[along] * counts[along]:
                # Part of a split axis is no single slice: take its outer indices one by one.
                for index in range(size):
                    box = [(0, extent) for extent in layout.shape]
                    box[axis] = (index, 1)
                    part = array[(slice(None),) * axis + (slice(index, index + 1),)]
                    yield from self._pieces(layout.tile(tuple(box)), part)
                return
            counts[along] *= size
            if step < 0:
                starts[along] += step * (size - 1)
                turn[axis] = slice(None, None, -1)
        order = [move.axis for move in moves]
        order += [axis for axis in range(array.ndim) if axis not in order]
        selection = tuple(
            slice(start, start + (count - 1) * step + 1, step)
            for start, step, count in zip(starts, steps, counts, strict=True)
        )
        yield selection, tuple(counts), _cut(array, turn).transpose(order)


def _cut(array: HostArray, slices: list[slice]) -> HostArray:
    """A view, also of a 0-d array, which an empty index would turn into a scalar."""
    return array[tuple(slices)] if slices else array


def choose_chunks(layout: Layout, tile: Shape | None) -> Shape:
    """Chunks of about a mebibyte, such that tiles of this shape hold whole ones."""
    whole = [max(size, 1) for size in layout.shape]
    chunks = [max(1, min(pair)) for pair in zip(tile or whole, whole, strict=True)]
    for axis, size in enumerate(chunks):
        inner = prod(chunks[axis + 1 :]) * layout.dtype.itemsize
        wanted = max(1, _CHUNK_BYTES // inner)
        if wanted >= size:
            continue
        if size == whole[axis]:
            chunks[axis] = -(-size // -(-size // wanted))
        else:
            small = [part for part in range(1, isqrt(size) + 1) if size % part == 0]
            divisors = small + [size // part for part in small]
            chunks[axis] = min(divisors, key=lambda part: max(part / wanted, wanted / part))
    return tuple(chunks)
