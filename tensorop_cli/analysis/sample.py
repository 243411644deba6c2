"""A few rows held in memory, on which guesses at a fault are tried."""

import math
from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tensorop_cli.analysis.judging import Judged, Rule, judge
from tensorop_cli.analysis.model import Expected, Model, held
from tensorop_cli.analysis.precision import HALVES
from tensorop_cli.analysis.rows import Arrays, Rows, numbers, positions, sizes_of, whole, within
from tensorop_cli.analysis.subject import Piece, Subject, channel_shares, channel_values
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Box, Shape
from tensorop_cli.engine.plan import boxes
from tensorop_cli.store.tensor import HostArray, Tensor

FIT = 1.5
"""A guess fits if no element is further from it than this many bounds."""

_ELEMENTS = 1 << 16
_LEAST_ROWS, _MOST_ROWS = 16, 128
_MOST_ELEMENTS = 1 << 20
_WORKING_BYTES_PER_ELEMENT = 256


class RowPicker:
    """Hears the whole sweep, and keeps the worst rows and those that would show a fault best."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._best: dict[int, tuple[HostArray, HostArray]] = {}

    def add(self, piece: Piece, judged: Judged) -> None:
        rows = self.subject.rows
        if piece.measures is None or prod(rows.domain) <= _ELEMENTS:
            return
        here = positions(within(piece.block, rows.one_a_row), rows.one_a_row).ravel()
        kinds = (judged.excess.max(rows.reduced), *self.subject.model.telling(piece.measures))
        for kind, found in enumerate(kinds):
            scores, ids = self._best.get(kind, (np.zeros(0), np.zeros(0, int)))
            scores = np.concatenate([scores, np.broadcast_to(found.ravel(), here.shape)])
            best = np.argsort(-scores, kind="stable")[: 1 if kind else _MOST_ROWS]
            self._best[kind] = scores[best], np.concatenate([ids, here])[best]

    def rows(self, count: int) -> list[int]:
        worst, *telling = (ids.tolist() for _, ids in self._best.values())
        spaced = np.linspace(0, self.subject.rows.count - 1, max(2, count // 2)).astype(int)
        ranked = [*worst[:1], *(ids[0] for ids in telling), *spaced.tolist(), *worst]
        return sorted(list(dict.fromkeys(ranked))[:count])


class Sample:
    """`got`, and what is expected of it, are (rows, width), or (rows, 1), or a list of channels."""

    def __init__(
        self, subject: Subject, got: Tensor, rule: Rule, cuts: Iterable[Box], tile: Shape
    ) -> None:
        """Each cut holds some rows, or the same part of each. Their measures are of all of them."""
        rows, self.subject, self.rule, self.model = subject.rows, subject, rule, subject.model
        cuts = list(cuts)
        parts, measures = [], []
        for cut in cuts:
            block = tuple(
                (0, rows.domain[a]) if a in rows.reduced else s for a, s in enumerate(cut)
            )
            part = subject.load(cut)
            tiles = held(part) if cut == block else subject.parts(block, tile)
            measures.append(self.model.measure(tiles))
            part["position"] = rows.flatten(positions(cut, rows.domain), sizes_of(cut))
            if self.model.reach != "channel":
                part["got"] = rows.load({"got": got}, cut)["got"].astype(float)
            parts.append(part)
        counts = [len(part["position"]) for part in parts]
        self.arrays: Arrays = {name: _joined([p[name] for p in parts], counts) for name in parts[0]}
        self.measures: Any = measures[0]._make(
            field[0] if isinstance(field[0], int) else _joined(field, counts)
            for field in zip(*measures, strict=True)
        )
        self.positions = self.arrays.pop("position")
        self.x = self.arrays["x"]
        self.has_whole_rows = self.x.shape[1] == rows.width
        if self.model.reach == "channel":
            spans = zip(cuts[0], cuts[-1], strict=True)
            self._box = tuple((first, last + size - first) for (first, _), (last, size) in spans)
            self.got = numbers(got.tile(within(self._box, subject.placed))).reshape(-1, 1) * 1.0
        else:
            self.got = self.arrays.pop("got")
        self.right = self.expect()

    def expect(
        self, model: Model | None = None, arrays: Arrays | None = None, measures: Any = None
    ) -> Expected:
        """What the output would be with any of these changed."""
        expected = (model or self.model).expect(arrays or self.arrays, measures or self.measures)
        if self.model.reach == "channel":
            shares = channel_shares(self.subject, sizes_of(self._box), expected)
            expected = channel_values(self.subject, shares.reshape(3, -1, 1))
        value, bound = (np.broadcast_to(each, self.got.shape) for each in expected[:2])
        return Expected(value, bound)

    def channel_terms(self) -> HostArray:
        """For each channel, the terms that it sums."""
        sizes, terms = sizes_of(self._box), self.model.expect(self.arrays, self.measures).value
        summed = tuple(axis for axis, size in enumerate(self.subject.placed) if size == 1)
        return Rows(sizes, summed).flatten(self.subject.rows.unflatten(terms, sizes), sizes)

    def excess(self, expected: Expected) -> HostArray:
        """How many of its bounds each value of `got` is from a guess."""
        return judge(self.got, expected.value, expected.bound, self.subject.dtype, Rule()).excess

    @cached_property
    def bad(self) -> HostArray:
        return self.fails(self.got)

    @cached_property
    def is_sound(self) -> bool:
        """Within the model's own bound, whatever the tolerance that was asked for."""
        return bool(self.excess(self.right).max() <= 1)

    def fails(self, values: HostArray) -> HostArray:
        return judge(values, *self.right[:2], self.subject.dtype, self.rule).excess > 1

    def misfit(self, expected: Expected) -> float | None:
        """The root mean square excess. None unless the guess fits and explains the mismatches."""
        excess = self.excess(expected)
        if excess.max() > FIT or not self._unexplained(expected) < self._to_explain / 4:
            return None
        return misfit_of(float(np.square(excess).sum()), excess.size, self.subject.dtype)

    @cached_property
    def _to_explain(self) -> float:
        return self._unexplained(self.right)

    def _unexplained(self, expected: Expected) -> float:
        """By the true bounds, since a guess may come with wider ones."""
        excess = self.excess(expected._replace(bound=self.right.bound))[self.bad]
        return float(np.square(np.minimum(excess, 1e100)).sum())


def misfit_of(squares: float, count: int, dtype: DType | None) -> float:
    """A root mean square excess, with a floor: to fit better than rounding allows means nothing.

    In half precision the last rounding outweighs the rest, and is the same for every guess.
    The floor is higher for a few values, which a guess may fit by luck.
    """
    return math.sqrt((squares + 0.25) / max(1, count) + (0.08 if dtype in HALVES else 0.25) ** 2)


def take_sample(
    picker: RowPicker, got: Tensor, rule: Rule, worst: int, memory: int
) -> Sample | None:
    """`got` has the output's shape in the domain, and `worst` is a place in it.

    None where there are no rows, or one channel has too many terms to hold.
    """
    subject, rows = picker.subject, picker.subject.rows
    most = max(_ELEMENTS, min(_MOST_ELEMENTS, memory // _WORKING_BYTES_PER_ELEMENT))
    if 0 in rows.domain:
        return None
    if prod(rows.domain) <= _ELEMENTS:
        return Sample(subject, got, rule, [whole(rows.domain)], rows.domain)
    along_row = _tile_of(sizes_of(rows.box_of(0)), most)
    across_rows = _tile_of(rows.one_a_row, _ELEMENTS // prod(along_row))
    tile = tuple(map(max, along_row, across_rows))
    at = tuple(int(each) for each in np.unravel_index(worst, subject.placed))
    if subject.model.reach == "channel":
        terms = prod(rows.domain) // prod(subject.placed)
        if terms > most:
            return None
        channels = _tile_of(subject.placed, min(most, max(_ELEMENTS, _LEAST_ROWS * terms)) // terms)
        sizes = [
            n if p == 1 else c
            for n, p, c in zip(rows.domain, subject.placed, channels, strict=True)
        ]
        step = tuple(n if a in rows.reduced else tile[a] for a, n in enumerate(sizes))
        return Sample(subject, got, rule, boxes(_around(at, sizes, rows.domain), step), tile)
    part = _around(at, along_row, rows.domain)
    count = min(_MOST_ROWS, max(_LEAST_ROWS, _ELEMENTS // rows.width), most // prod(along_row))
    cuts = (
        tuple(part[a] if a in rows.reduced else span for a, span in enumerate(rows.box_of(row)))
        for row in picker.rows(count)
    )
    return Sample(subject, got, rule, cuts, along_row)


def _tile_of(shape: Shape, elements: int) -> Shape:
    """The longest run in C order that is a box and has at most this many elements, or one."""
    tile: list[int] = []
    for size in reversed(shape):
        tile.insert(0, max(1, min(size, elements // prod(tile))))
    return tuple(tile)


def _around(index: Shape, sizes: Iterable[int], shape: Shape) -> Box:
    spans = zip(index, sizes, shape, strict=True)
    return tuple((min(at, limit - size), size) for at, size, limit in spans)


def _joined(arrays: Iterable[HostArray], counts: list[int]) -> HostArray:
    pairs = zip(arrays, counts, strict=True)
    return np.concatenate([np.broadcast_to(each, (n, each.shape[1])) for each, n in pairs])
