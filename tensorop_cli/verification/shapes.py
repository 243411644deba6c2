"""Sizes for a reference's named axes: the plain ones, those around tile edges, and their cost."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice, product, repeat
from typing import NamedTuple

import numpy as np

from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.verification.patterns import Pattern, Sizes

# A fault shows its cause best where whole tiles come before a partial one, so those sizes lead.
EDGES = [130, 4096, 33, 129, 1025, 1]
MORE_EDGES = [
    257,
    65,
    127,
    128,
    255,
    256,
    514,
    1000,
    2056,
    4099,
    65_539,
    96,
    63,
    64,
    48,
    31,
    17,
    16,
]
MORE_EDGES += [7, 3, 2]
"""These are shared out among the dtypes."""
_OUTER_EDGES = (130, 257, 65, 33, 1025, 17, 7, 3, 2, 1)
_MIXED = (6, 18, 34, 50, 66, 100, 130, 194)
_MOST_COMBINATIONS = 64
# In the elements of the reference's steps. The usual input is judged in some tens of milliseconds.
_USUAL_WORK, _MOST_WORK = 3e5, 1e7


class Measure(NamedTuple):
    """Of one call."""

    elements: HostArray
    """Of each input."""
    work: HostArray
    """Of each step of the reference, without Python's share: a row for each way to count it."""


class Growth:
    """Each input and step grows as a power of each size, which doubling that size shows."""

    def __init__(self, sizes: Sizes, base: Measure, doubled: Mapping[str, Measure | None]) -> None:
        self._sizes, self._base = sizes, base
        self._powers = {axis: _powers(base, each) for axis, each in doubled.items()}

    def of(self, sizes: Sizes) -> tuple[int, float]:
        """The elements of the largest input, and the work."""
        (elements, work), steps = self._base, float(self._base.work.shape[1])
        for axis, (of_elements, of_work, of_steps) in self._powers.items():
            ratio = sizes[axis] / self._sizes[axis]
            elements, work = elements * ratio**of_elements, work * ratio**of_work
            steps *= ratio**of_steps
        # Only the steps that a loop adds can be saved by a smaller input.
        return round(elements.max()), work.sum() + 8192 * max(steps - self._base.work.shape[1], 0)


def _powers(base: Measure, doubled: Measure | None) -> tuple[HostArray, HostArray, int]:
    def power(before: HostArray, after: HostArray) -> HostArray:
        return np.asarray(np.log2(np.maximum(after, 1) / np.maximum(before, 1)))

    if doubled is None:
        return np.ones(1), np.ones(1), 0
    elements = power(base.elements, doubled.elements)
    if base.work.size == doubled.work.size:
        return elements, power(base.work, doubled.work), 0
    return elements, np.maximum(power(base.work.sum(), doubled.work.sum()), 1), 1


class Axes:
    """The last two of a pattern are inner, and get a tile's size. Others count batches or heads."""

    def __init__(self, patterns: Sequence[Pattern], stated: Mapping[str, Sequence[int]]) -> None:
        self.names = list(dict.fromkeys([*(n for each in patterns for n in each.names), *stated]))
        self.stated, self.free = stated, [name for name in self.names if name not in stated]
        counts = {name for each in patterns for axis in each.axes for name in axis[:-1]}
        last = [each.axes[at][-1:] for at in (-1, -2) for each in patterns if len(each.axes) >= -at]
        inner = dict.fromkeys(chain(*last, *(each.bounds for each in patterns)))
        self.inner = [name for name in inner if name in self.free and name not in counts]
        self.outer = [name for name in self.free if name not in self.inner]

    def combinations(self) -> list[Sizes]:
        """Of the stated sizes. Each size is in one at least."""
        lists = list(self.stated.values())
        longest = max(map(len, lists), default=0)
        steps = (tuple(each[at % len(each)] for each in lists) for at in range(longest))
        found = dict.fromkeys(chain(islice(product(*lists), _MOST_COMBINATIONS), steps))
        return [dict(zip(self.stated, each, strict=True)) for each in found]

    def plain(self) -> Iterator[Sizes]:
        """For the free axes: unequal powers of two, then others in case those are refused."""
        for inner, others in (
            (chain((64, 32, 128), repeat(16)), chain((2, 3, 4), repeat(2))),
            (chain((64, 128, 32), repeat(16)), chain((2, 4), repeat(2))),
            (repeat(64), repeat(2)),
            (repeat(256), repeat(8)),
            (repeat(48), repeat(12)),
        ):
            yield dict(zip(self.inner, inner, strict=False)) | dict(
                zip(self.outer, others, strict=False)
            )

    def edges(self, more: Sequence[int]) -> Iterator[Sizes]:
        """Each has the sizes that differ from the plain ones."""
        for size in (*EDGES, *more):
            outer = self.outer if more and size in _OUTER_EDGES else []
            yield from ({axis: size} for axis in self.inner + outer)

    def together(self, count: int, seed: int) -> Iterator[Sizes]:
        """Equal sizes, which hide some faults and show others, and then unequal ones."""
        for size in (130, 32):
            yield from (dict.fromkeys(pair, size) for pair in combinations(self.inner[:4], 2))
        yield from (dict.fromkeys(self.free, size) for size in (4, 1))
        rng = np.random.default_rng(seed)
        for number in range(count):
            # Even sizes too, since a reference may refuse odd ones.
            mixed = (rng.permutation(_MIXED) + number % 2).tolist()
            sizes = {axis: int(rng.integers(1, 4)) for axis in self.free}
            sizes |= dict(zip(self.inner, mixed, strict=False))
            yield sizes | {axis: int(rng.choice(each)) for axis, each in self.stated.items()}

    def affordable_plain(self, sizes: Sizes, cost: Growth, most_elements: int | None) -> Sizes:
        """The sizes stay unequal, unless that is far too costly."""
        if cost.of(sizes)[1] > _USUAL_WORK:
            sizes = {**sizes, **{axis: max(sizes[axis] // 2, 16) for axis in self.inner}}
        elements, work = cost.of(sizes)
        fits = elements <= (most_elements or elements) and work <= 5 * _USUAL_WORK
        return sizes if fits else self.affordable(sizes, (), cost, most_elements)

    def affordable(
        self, sizes: Sizes, kept: Iterable[str], cost: Growth, most_elements: int | None
    ) -> Sizes:
        """The other free axes are halved: to 16 if that is enough, since kernels may need it."""
        free = [axis for axis in self.free if axis not in kept]
        most = most_elements or np.inf
        for inner, outer, work in ((32, 2, 1), (16, 1, 2), (4, 1, 8), (2, 1, np.inf)):
            sizes = _halved(
                sizes,
                {axis: inner if axis in self.inner else outer for axis in free},
                lambda each, work=work: (  # type: ignore[misc]
                    (found := cost.of(each))[0] > most or found[1] > work * _USUAL_WORK
                ),
            )
        return sizes


def is_too_costly(cost: Growth, sizes: Sizes, plain: Sizes) -> bool:
    return cost.of(sizes)[1] > max(_MOST_WORK, 2 * cost.of(plain)[1])


def _halved(sizes: Sizes, least: Sizes, is_too_large: Callable[[Sizes], bool]) -> Sizes:
    while is_too_large(sizes) and (room := [a for a in least if sizes[a] > least[a]]):
        axis = max(room, key=lambda each: sizes[each] / least[each])
        sizes = {**sizes, axis: max(sizes[axis] // 2, least[axis])}
    return sizes


def format_sizes(sizes: Sizes) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items())
