"""Choosing the tile. The choice never depends on the thread count, so neither does any bit."""

from collections.abc import Iterator, Mapping, Sequence
from math import lcm, prod
from typing import NamedTuple

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Box, Layout, Shape
from tensorop_cli.reductions.work import Pass, Work
from tensorop_cli.store.tensor import Tensor

# A tile takes at most this share of the budget, and so does scratch memory.
BUDGET_SHARES = 4
# The length at which a run of bytes no longer costs much more than its bytes.
_FILE_RUN_BYTES = 32 << 10
_MEMORY_RUN_BYTES = 4 << 10
# Array code holds up to ten float64 values for each element of a tile.
_ARRAY_CODE_BYTES = 80
# Statistics and weights have partial results, and sums waiting their turn, beside them.
_SMALL_OPERAND_COPIES = 4


class Limits(NamedTuple):
    memory: int
    threads: int
    tile_elements: int
    in_memory: bool
    array_code: bool


class Plan(NamedTuple):
    domain: Shape
    tile: Shape
    passes: tuple[Pass, ...]
    workers: int
    memory: int
    """An upper bound on the buffers of all workers together."""

    @property
    def tiles(self) -> int:
        return tile_count(self.domain, self.tile)


def make_plan(
    work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, DType], limits: Limits
) -> Plan | None:
    """None if the inputs' chunks, taken whole, do not fit the budget.

    A plain copy is planned all the same, since reading any of a chunk decodes all of it.
    """
    tiler = _Tiler(work, inputs, outputs, limits)
    tile = tiler.choose()
    if tile is None:
        return None
    fused = all(tile[axis] == work.domain[axis] for axis in work.reduced)
    each = tiler.footprint(tile)
    affordable = (limits.memory - limits.memory // BUDGET_SHARES) // each
    workers = max(1, min(limits.threads, affordable, tile_count(work.domain, tile)))
    return Plan(work.domain, tile, (work.fused,) if fused else work.split, workers, workers * each)


def reads_like_dense(tensor: Tensor) -> bool:
    """Whether the tensor gets the plan that its values would get from a plain file."""
    unchunked = tensor.storage.grain(tensor.layout) is None
    return unchunked and _axis_order(tensor.layout) == _c_order(tensor.layout.shape)


def tile_count(shape: Shape, tile: Shape) -> int:
    return prod(-(-size // extent) for size, extent in zip(shape, tile, strict=True))


def boxes(within: Box, tile: Shape) -> Iterator[Box]:
    """The box cut into tiles, in C order."""
    if not within:
        yield ()
        return
    (start, size), extent = within[-1], tile[-1]
    for outer in boxes(within[:-1], tile[:-1]):
        for first in range(start, start + size, extent):
            yield (*outer, (first, min(extent, start + size - first)))


class _Tiler:
    def __init__(
        self, work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, DType], limits: Limits
    ) -> None:
        self.work, self.inputs, self.limits = work, inputs, limits
        self.domain = work.domain
        self.costs: list[tuple[Shape, int]] = []
        for name, operand in {**work.inputs, **work.outputs}.items():
            stored = inputs[name].layout.dtype if name in inputs else outputs[name]
            # A strided read gathers in storage order first; a change of dtype has its own buffer.
            copies = (name in inputs) + (stored != operand.dtype)
            cost = operand.dtype.itemsize + copies * stored.itemsize
            small = operand.shape != work.domain
            self.costs.append((operand.shape, cost * _SMALL_OPERAND_COPIES if small else cost))
        # Float64 values may be extreme, which only array code takes.
        if limits.array_code or (work.reduced and work.inputs["x"].dtype == FLOAT64):
            self.costs.append((work.domain, _ARRAY_CODE_BYTES))

    def footprint(self, tile: Sequence[int]) -> int:
        return sum(cost * prod(map(min, shape, tile)) for shape, cost in self.costs)

    def choose(self) -> Shape | None:
        domain, work, limits = self.domain, self.work, self.limits
        if prod(domain) <= limits.tile_elements and self._fits(domain):
            return domain
        self._learn_storage()
        if not self._fits(self.grain) and work.reduced and prod(self.grain) > 1:
            return None
        split = self._grown(self.grain)
        whole = [size if a in work.reduced else self.grain[a] for a, size in enumerate(domain)]
        if not work.reduced or not self._fits(whole):
            return split
        fused = self._grown(whole)
        efficient = 4 * self._shortest_run(fused) >= min(self._shortest_run(split), self.wanted_run)
        # Splitting a file's units means reading it again. Otherwise it is free, and shares out.
        reads_again = len(work.split) > 1 and not limits.in_memory
        modest = prod(fused) <= 2 * max(limits.tile_elements, prod(split))
        return fused if efficient and (reads_again or modest) else split

    def _learn_storage(self) -> None:
        self.grain = [1] * len(self.domain)
        self.orders = {_c_order(self.domain)}
        itemsize = self.inputs["x"].layout.dtype.itemsize
        self.wanted_run = (
            _MEMORY_RUN_BYTES if self.limits.in_memory else _FILE_RUN_BYTES
        ) // itemsize
        for storage, layout in self.inputs.values():
            if layout.shape != self.domain:
                continue
            if grain := storage.grain(layout):
                self.grain = list(map(min, self.domain, map(lcm, self.grain, grain)))
            else:
                self.orders.add(_axis_order(layout))

    def _fits(self, tile: Sequence[int]) -> bool:
        return self.footprint(tile) <= self.limits.memory // BUDGET_SHARES

    def _grown(self, start: Sequence[int]) -> Shape:
        """Lengthens the shortest run until all are long enough, then grows to the best size."""
        tile = list(start)
        while True:
            order = min(sorted(self.orders), key=lambda order: self._run(tile, order))
            if self._run(tile, order) >= self.wanted_run or not self._widen(tile, order, 2):
                break
        while (room := self.limits.tile_elements / prod(tile)) > 1:
            if not self._widen(tile, _c_order(self.domain), min(room, 2)):
                break
        # Equal tiles share the work out better than full ones and a remainder.
        for axis, (size, grain) in enumerate(zip(self.domain, self.grain, strict=True)):
            pieces = -(-size // tile[axis])
            tile[axis] = min(size, grain * -(-size // (pieces * grain)))
        return tuple(tile)

    def _widen(self, tile: list[int], order: Shape, factor: float) -> bool:
        """Widens the first axis in `order` that the tile does not span, if the budget allows."""
        axis = next((axis for axis in order if tile[axis] < self.domain[axis]), None)
        if axis is None:
            return False
        before, grain = tile[axis], self.grain[axis]
        tile[axis] = min(self.domain[axis], grain * -(-int(before * factor + 0.5) // grain))
        if not self._fits(tile):
            tile[axis] = before
        return tile[axis] > before

    def _run(self, tile: Sequence[int], order: Shape) -> float:
        """How many of the tile's elements lie together in a storage with this order of axes."""
        run = 1
        for axis in order:
            run *= tile[axis]
            if tile[axis] < self.domain[axis]:
                return run
        return float("inf")

    def _shortest_run(self, tile: Sequence[int]) -> float:
        return min(self._run(tile, order) for order in self.orders)


def _c_order(shape: Shape) -> Shape:
    return tuple(axis for axis in reversed(range(len(shape))) if shape[axis] > 1)


def _axis_order(layout: Layout) -> Shape:
    """The axes from fastest to slowest. A broadcast axis has no place, so keeps that of C order."""
    c_order = _c_order(layout.shape)
    moving = [axis for axis in c_order if layout.strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: abs(layout.strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in c_order)
