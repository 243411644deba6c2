"""How large a formula's pieces are. That follows from shapes and the budget, never from threads."""

from collections.abc import Collection, Mapping
from math import lcm, prod
from typing import NamedTuple

from tensorop_cli.core.layout import Shape
from tensorop_cli.engine.plan import BUDGET_SHARES
from tensorop_cli.ops.formulas.declaration import Applied, Placed

_Extents = Mapping[str, int]
# What is left of a piece's bytes when it is halved. At a half, nothing is read twice.
_FREE, _CHEAP = 0.6, 0.8
_ENOUGH_PIECES = 8
_SHORTEST_RUN = 1024


class Cutter(NamedTuple):
    applied: Applied
    best_bytes: int = 4 << 20
    """A piece that is no larger stays in cache, and is not cut to share it between threads."""
    copies: int = 1
    """Of each operand in float64."""
    more_held: int = 0
    """Than the formula says, of each of its own arrays."""
    kept: Collection[str] = ()
    """The axes that are cut only if the budget demands it."""

    def cut(self, memory: int) -> tuple[Shape, int]:
        """The tile of the domain, and the bytes that working on one takes."""
        applied, budget = self.applied, memory // BUDGET_SHARES
        extents = dict(applied.sizes)
        least = self._bytes(extents | dict.fromkeys(applied.independent, 1))
        limit = memory - budget if least <= memory - budget else None
        while halvings := self._halvings(extents):
            size = self._bytes(extents)
            pieces = prod(-(-applied.sizes[axis] // extents[axis]) for axis in applied.independent)
            most = _CHEAP if pieces < _ENOUGH_PIECES else _FREE
            useful = [
                (left, axis, half)
                for left, axis, half in halvings
                if size > self.best_bytes and left <= most and self._is_harmless(axis, half)
            ]
            if not useful and size > budget:
                must = limit is not None and size > limit
                useful = [each for each in halvings if must or each[0] <= _CHEAP]
                useful = [each for each in useful if each[1] not in self.kept] or useful
            if not useful:
                break
            _, axis, extents[axis] = min(useful, key=lambda each: each[0])
        return tuple(extents[axis] for axis in applied.independent) or (1,), self._bytes(extents)

    def _halvings(self, extents: dict[str, int]) -> list[tuple[float, str, int]]:
        """Each with the share of the bytes that an exact half would leave, to two digits."""
        found, size = [], self._bytes(extents)
        for axis in self.applied.independent:
            if extents[axis] > 1:
                half = self._half(axis, extents[axis])
                saved = (1 - self._bytes(extents | {axis: half}) / size) / (
                    1 - half / extents[axis]
                )
                found.append((round(1 - saved / 2, 2), axis, half))
        return found

    def _half(self, axis: str, extent: int) -> int:
        """A piece holds whole blocks of each operand, or lies within one."""
        size, half = self.applied.sizes[axis], -(-extent // 2)
        owns = (own for each in self._tensors for name, own in _sizes(each) if name == axis)
        blocks = [size // own for own in owns if own > 1]
        if half >= (common := lcm(*blocks)):
            return -(-half // common) * common
        fitting = range(half, 0, -1)
        return next(n for n in fitting if all(n % each == 0 or each % n == 0 for each in blocks))

    def _is_harmless(self, axis: str, extent: int) -> bool:
        """Short runs are slow to read and write."""
        is_last = any(each.axes[-1:] == (axis,) for each in self._large)
        return axis not in self.kept and (extent >= _SHORTEST_RUN or not is_last)

    def _bytes(self, extents: _Extents) -> int:
        total = 1 + sum(
            8 * (count + self.more_held) * prod(extents[axis] for axis in axes)
            for axes, count in self.applied.held
        )
        for each in self._tensors:
            blocks = ((axis, own, self.applied.sizes[axis]) for axis, own in _sizes(each))
            counts = [(extents[a], -(-extents[a] * own // max(size, 1))) for a, own, size in blocks]
            stored = prod(own for _, own in counts)
            repeated = prod(extent if own > 1 else own for extent, own in counts)
            total += stored * (each.dtype.itemsize + 8 * self.copies)
            total += 8 * repeated * (repeated > stored)
        return total

    @property
    def _tensors(self) -> list[Placed]:
        return [*self.applied.inputs.values(), *self.applied.outputs.values()]

    @property
    def _large(self) -> list[Placed]:
        largest = max(prod(each.shape) for each in self._tensors)
        return [each for each in self._tensors if 16 * prod(each.shape) >= largest]


def _sizes(placed: Placed) -> list[tuple[str, int]]:
    return list(zip(placed.axes, placed.shape, strict=True))
