"""Choosing the tile. The choice never depends on the thread count, so neither does any bit."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from tensorop_cli.core.layout import Shape

_READS_A_WRITE = 8


class Cost(NamedTuple):
    """The buffers that an operand needs for each of its elements in a tile."""

    shape: Shape
    bytes: int
    unless_contiguous: bool = False
    """It lies in memory, where a contiguous tile is used without a buffer."""


class Problem(NamedTuple):
    """All that the choice depends on, so that it can be remembered."""

    domain: Shape
    reduced: tuple[int, ...]
    costs: tuple[Cost, ...]
    budget: int
    best_elements: int
    grain: Shape
    """A tile is a multiple of this, so that it takes whole chunks."""
    orders: tuple[Shape, ...]
    """The axes of each storage, from fastest to slowest."""
    wanted_run: int
    split_reads_again: bool
    spares_copies: bool
    """A contiguous tile is computed where it lies, and any other is copied in and out."""

    def is_contiguous(self, tile: Sequence[int]) -> bool:
        return run_length(tile, self.domain, c_order(self.domain)) >= prod(tile)

    def footprint(self, tile: Sequence[int]) -> int:
        contiguous = self.is_contiguous(tile)
        return sum(
            cost.bytes * prod(map(min, cost.shape, tile))
            for cost in self.costs
            if not (contiguous and cost.unless_contiguous)
        )

    def fits(self, tile: Sequence[int]) -> bool:
        return self.footprint(tile) <= self.budget

    def shortest_run(self, tile: Sequence[int]) -> float:
        return min(self.run(tile, order) for order in self.orders)

    def run(self, tile: Sequence[int], order: Shape) -> float:
        """Outputs are in C order. Any other is only read, which costs less than a write."""
        discount = 1 if order == c_order(self.domain) else _READS_A_WRITE
        return discount * run_length(tile, self.domain, order)


@lru_cache(maxsize=256)
def choose_tile(problem: Problem) -> Shape | None:
    """None if a reduction's chunks, taken whole, do not fit the budget."""
    domain, reduced, grain = problem.domain, problem.reduced, problem.grain
    if prod(domain) <= problem.best_elements and problem.fits(domain):
        return domain
    if not problem.fits(grain) and reduced and prod(grain) > 1:
        return None
    split = _grown(problem, grain)
    whole = [size if axis in reduced else grain[axis] for axis, size in enumerate(domain)]
    if not reduced or not problem.fits(whole):
        return split
    fused = _grown(problem, whole)
    if problem.spares_copies and problem.is_contiguous(split) and not problem.is_contiguous(fused):
        return split
    enough = min(problem.shortest_run(split), problem.wanted_run)
    efficient = 4 * problem.shortest_run(fused) >= enough
    # Splitting a file's units means reading it again. Otherwise it is free, and shares out.
    modest = prod(fused) < 2 * max(problem.best_elements, prod(split))
    return fused if efficient and (problem.split_reads_again or modest) else split


def c_order(shape: Shape) -> Shape:
    return tuple(axis for axis in reversed(range(len(shape))) if shape[axis] > 1)


def run_length(tile: Sequence[int], domain: Shape, order: Shape) -> float:
    """How many of the tile's elements lie together in a storage with this order of axes."""
    run = 1
    for axis in order:
        run *= tile[axis]
        if tile[axis] < domain[axis]:
            return run
    return inf


def _grown(problem: Problem, start: Sequence[int]) -> Shape:
    """Lengthens the shortest run until all are long enough, then grows to the best size."""
    tile, domain = list(start), problem.domain
    while problem.shortest_run(tile) < problem.wanted_run:
        order = min(problem.orders, key=lambda order: problem.run(tile, order))
        if not _widen(problem, tile, order, 2):
            break
    while (room := problem.best_elements / prod(tile)) > 1:
        if not _widen(problem, tile, c_order(domain), min(room, 2)):
            break
    # Equal tiles share the work out better than full ones and a remainder.
    for axis, (size, grain) in enumerate(zip(domain, problem.grain, strict=True)):
        pieces = -(-size // tile[axis])
        tile[axis] = min(size, grain * -(-size // (pieces * grain)))
    return tuple(tile)


def _widen(problem: Problem, tile: list[int], order: Shape, factor: float) -> bool:
    """Widens the first axis in `order` that the tile does not span, if the budget allows."""
    axis = next((axis for axis in order if tile[axis] < problem.domain[axis]), None)
    if axis is None:
        return False
    before, grain = tile[axis], problem.grain[axis]
    tile[axis] = min(problem.domain[axis], grain * -(-int(before * factor + 0.5) // grain))
    if not problem.fits(tile):
        tile[axis] = before
    return tile[axis] > before
