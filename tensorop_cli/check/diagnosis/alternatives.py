"""Causes that are tested on every element, by checking the dump as another output."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.judging import judge_piece
from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.sample import misfit_of
from tensorop_cli.check.scan import scan
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece, sweep
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape, box_shape
from tensorop_cli.core.text import format_axes
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.tensors.tensor import HostArray, Tensor

_MOST_ELEMENTS_UNSCREENED = 1 << 20


class Alternative(NamedTuple):
    """Another reading of the op or of the dump, under which the dump may be right."""

    cause: Cause
    subject: Subject
    got: Tensor
    holds: DType | None = None
    """Every value of `got` must be one of this dtype."""

    def misfit(self, case: Case) -> float | None:
        """None as soon as an element mismatches."""
        size = self.got.layout.size
        if prod(self.subject.placed) != size:
            return None
        if case.sample and self.got is case.got and not self._is_held(case.sample.got):
            return None
        found = np.zeros(2)

        def examine(subject: Subject, piece: Piece) -> tuple[float, int]:
            if scanned := scan(piece, subject, case.rule):
                got, want, _ = piece.as_rows
                worst, squares = scanned.row_excess.max(), scanned.squares
                error = np.abs(got - want)
            else:
                got, _, error, excess = judge_piece(piece, subject, case.rule)
                worst, squares = excess.max(), float(np.square(excess).sum())
            if worst > 1 or not self._is_held(got):
                raise _Mismatch
            return squares, int(np.count_nonzero(error > np.abs(got / 4)))

        def collect(sums: tuple[float, int]) -> None:
            found[:] += sums

        try:
            # A sweep may read every row several times before it can judge the first.
            if size > _MOST_ELEMENTS_UNSCREENED and (first := self._first_row(case)):
                sweep(first.subject, first.got, case.runtime, partial(examine, first.subject))
            sweep(self.subject, self.got, case.runtime, partial(examine, self.subject), collect)
        except _Mismatch:
            return None
        squares, far = found
        # An ill-conditioned reading has bounds so wide that anything would pass.
        return misfit_of(squares, size, case.subject.dtype) if far <= size / 5 else None

    def _first_row(self, case: Case) -> "Alternative | None":
        subject, rows = self.subject, self.subject.rows
        if subject.model.reach != "element" or rows.count == 1:
            return None
        box = rows.box_of(0)
        row = subject._replace(rows=Rows(box_shape(box), rows.reduced), operands=subject.tiles(box))
        got = in_shape(self.got, rows.domain, case.runtime).tile(box)
        return self._replace(subject=row, got=got)

    def _is_held(self, got: HostArray) -> bool:
        held = self.holds.rounded(got.real.astype(float)) if self.holds else None
        return held is None or np.array_equal(held, got, equal_nan=True)


class _Mismatch(Exception):
    pass


def other_axes(case: Case, flags_for: Callable[[Shape], str | None]) -> Iterator[Alternative]:
    """`flags_for` gives the op's flags that reduce over some axes, if it has any."""
    subject, rows, sides = case.subject, case.subject.rows, case.subject.sides
    every = tuple(range(len(rows.domain)))
    candidates = [every[start:] for start in reversed(every)] + [(axis,) for axis in every]
    seen = {moving_axes(rows.reduced, rows.domain)}
    for axes in candidates + [every[:end] for end in every[2:]]:
        if moving_axes(axes, rows.domain) in seen:
            continue
        seen.add(moving_axes(axes, rows.domain))
        own = format_axes(rows.reduced or every)
        fix = f"reduce over {own}"
        if flags := flags_for(axes):
            fix += f", or pass {flags} if that is meant"
        cause = Cause("wrong-axis", f"the values are right for {format_axes(axes)}, not {own}", fix)
        other = subject._replace(rows=Rows(rows.domain, axes))
        yield Alternative(cause, other, case.got)
        along = tuple(size if axis in axes else 1 for axis, size in enumerate(rows.domain))
        if sides and all(each.layout.size == prod(along) for each in sides.values()):
            moved = {name: in_shape(each, along, case.runtime) for name, each in sides.items()}
            yield Alternative(
                cause, other._replace(operands={**subject.operands, **moved}), case.got
            )


def moving_axes(axes: Shape, domain: Shape) -> Shape:
    return tuple(axis for axis in axes if domain[axis] > 1)
