"""Choosing the rows of a sample."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from tensorop_cli.check.judging import Judged, Rule
from tensorop_cli.check.lazy import computed
from tensorop_cli.check.sample import Origin, Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece, reuse_freed_pages
from tensorop_cli.core.layout import Box, Shape, box_shape, whole_box
from tensorop_cli.engine.plan import boxes, leading_tile
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray, Tensor

_LEAST_ELEMENTS, _ELEMENTS = 1 << 14, 1 << 16
_LEAST_ROWS, _MOST_ROWS = 16, 128
_WINDOW_ELEMENTS = 1 << 18
_MOST_ELEMENTS = 1 << 20
_WORKING_BYTES_PER_ELEMENT = 448

Ranking = list[tuple[HostArray, HostArray]]
"""By each kind of score, the highest scores and the numbers of their rows."""


class RowPicker:
    """Finds the rows with the worst errors, and those that would show a fault best."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._best: Ranking = []
        self.measures: dict[Box, Any] = {}
        """Of the long rows that a sweep took in parts, which spares reading them again."""

    def ranking(self, piece: Piece, judged: Judged) -> Ranking:
        rows = self.subject.rows
        by_rows = self.subject.computes and self.subject.model.reach != "channel"
        if not by_rows or prod(rows.domain) <= _LEAST_ELEMENTS:
            return []
        excess, block = judged.excess.max(rows.reduced), rows.block_of(piece.box)
        if excess.size == 1 and block != piece.box:
            self.measures[block] = piece.measures
        scores = computed(*self.subject.model.row_scores(piece.measures))
        found = [(excess.ravel(), _MOST_ROWS), *((each.ravel(), 1) for each in scores)]
        here, best = rows.numbers_in(piece.box), [_highest(*each) for each in found]
        return [(each[at], here[at]) for (each, _), at in zip(found, best, strict=True)]

    def merge(self, ranking: Ranking) -> None:
        if self._best and ranking:
            pairs = zip(self._best, ranking, strict=True)
            both = [(np.concatenate([a[0], b[0]]), np.concatenate([a[1], b[1]])) for a, b in pairs]
            best = [_highest(each[0], 1 if kind else _MOST_ROWS) for kind, each in enumerate(both)]
            ranking = [
                (scores[at], rows[at]) for (scores, rows), at in zip(both, best, strict=True)
            ]
        self._best = ranking or self._best

    def rows(self, count: int) -> list[int]:
        worst, *showing = (ids.tolist() for _, ids in self._best)
        spaced = np.linspace(0, self.subject.rows.count - 1, max(2, count // 2)).astype(int)
        ranked = [*worst[:1], *(ids[0] for ids in showing), *spaced.tolist(), *worst]
        return sorted(list(dict.fromkeys(ranked))[:count])


def whole_sample(
    subject: Subject, origin: Origin, got: Tensor, rule: Rule, runtime: Runtime
) -> Sample | None:
    """Every row, if there are some and they are few enough to hold."""
    domain = subject.rows.domain
    if not 0 < prod(domain) <= _within_budget(_ELEMENTS, runtime):
        return None
    reuse_freed_pages(runtime)
    return Sample(subject, origin, got, rule, [whole_box(domain)], runtime)


def take_sample(
    picker: RowPicker, origin: Origin, got: Tensor, rule: Rule, worst: int, runtime: Runtime
) -> Sample | None:
    """`got` has the output's shape in the domain, and `worst` is a place in it.

    None where there are no rows, or one channel has too many terms to hold.
    """
    subject, rows = picker.subject, picker.subject.rows
    usual, most = (_within_budget(each, runtime) for each in (_ELEMENTS, _MOST_ELEMENTS))
    if prod(rows.domain) <= usual:
        return whole_sample(subject, origin, got, rule, runtime)
    along_row = leading_tile(box_shape(rows.box_of(0)), most)
    across_rows = leading_tile(rows.one_a_row, usual // prod(along_row))
    tile = tuple(map(max, along_row, across_rows))
    at = tuple(int(each) for each in np.unravel_index(worst, subject.placed))
    if subject.model.reach == "channel":
        terms = prod(rows.domain) // prod(subject.placed)
        if terms > most:
            return None
        channels = leading_tile(subject.placed, min(most, max(usual, _LEAST_ROWS * terms)) // terms)
        sizes = [
            n if p == 1 else c
            for n, p, c in zip(rows.domain, subject.placed, channels, strict=True)
        ]
        step = tuple(n if a in rows.reduced else tile[a] for a, n in enumerate(sizes))
        return Sample(
            subject, origin, got, rule, boxes(_around(at, sizes, rows.domain), step), runtime
        )
    part = _around(at, along_row, rows.domain)
    count = min(_MOST_ROWS, max(_LEAST_ROWS, usual // rows.width), most // prod(along_row))
    cuts = (
        tuple(part[a] if a in rows.reduced else span for a, span in enumerate(rows.box_of(row)))
        for row in picker.rows(count)
    )
    return Sample(subject, origin, got, rule, cuts, runtime, picker.measures)


def take_window(sample: Sample, got: Tensor, first: int, runtime: Runtime) -> Sample:
    """Neighbouring rows, or more channels, around the place `first` of the output.

    It is the sample itself where that has them all, or too few would fit the budget.
    """
    subject, rows = sample.subject, sample.subject.rows
    most = _within_budget(_WINDOW_ELEMENTS, runtime)
    by_channel = subject.model.reach == "channel"
    outer = subject.placed if by_channel else rows.one_a_row
    each = prod(rows.domain) // prod(outer)
    if (
        sample.x.size == prod(rows.domain)
        or most // each < 4
        or (by_channel and most <= sample.x.size)
    ):
        return sample
    sizes = leading_tile(outer, 1 << (most // each).bit_length() - 1)
    at = np.unravel_index(first, subject.placed)
    cut = tuple(
        (0, whole) if count == 1 else (start := int(index) // size * size, min(size, count - start))
        for index, size, count, whole in zip(at, sizes, outer, rows.domain, strict=True)
    )
    window = Sample(subject, sample.origin, got, sample.rule, [cut], runtime)
    return window if window.bad.any() else sample


def _within_budget(elements: int, runtime: Runtime) -> int:
    fitting = runtime.settings.memory // _WORKING_BYTES_PER_ELEMENT
    return min(elements, max(_LEAST_ELEMENTS, fitting))


def _highest(scores: HostArray, count: int) -> HostArray:
    """Their places, from the highest down. Of equal scores the first wins, and a NaN comes last."""
    if count == 1 and not np.isnan(scores[at := np.array([scores.argmax()])]):
        return at
    # No score below the lowest of some `count` can be among them.
    some = np.sort(-scores[:: max(1, len(scores) // (64 * count))])
    at = np.flatnonzero(~(scores < -some[:count][-1]))
    return at[np.argsort(-scores[at], kind="stable")[:count]]


def _around(index: Shape, sizes: Iterable[int], shape: Shape) -> Box:
    spans = zip(index, sizes, shape, strict=True)
    return tuple((min(at, limit - size), size) for at, size, limit in spans)
