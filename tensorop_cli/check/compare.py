"""Two tensors with as many elements, one by one."""

from contextlib import suppress
from math import prod

import numpy as np

from tensorop_cli.check.distance import Distance
from tensorop_cli.check.judging import Rule, judge_piece
from tensorop_cli.check.places import Cells
from tensorop_cli.check.results import Figures
from tensorop_cli.check.rows import positions
from tensorop_cli.check.subject import Subject, unchanged_subject
from tensorop_cli.check.sweep import Piece, sweep
from tensorop_cli.check.tally import Tally
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import coarser
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray, Tensor


class Comparison:
    def __init__(self, got: Tensor, want: Tensor, tolerance: Tolerance, runtime: Runtime) -> None:
        self._got, self._tolerance, self._runtime = got, tolerance, runtime
        self.shape, self.size = want.layout.shape, want.layout.size
        dtype = coarser(got.layout.dtype, want.layout.dtype)
        self._subject = unchanged_subject(want, None, dtype, runtime)
        self._rule = Rule(scaled_to(self._subject, tolerance, runtime), computed=False)

    def figures(self) -> tuple[Figures, float]:
        """With the relative L2 distance."""
        tally, distance = Tally(self._subject), Distance()

        def examine(piece: Piece) -> tuple[Tally, Distance]:
            own, judged = tally.of_piece(piece, self._rule)
            return own, Distance(judged)

        def merge(found: tuple[Tally, Distance]) -> None:
            tally.merge(found[0])
            distance.merge(found[1])

        sweep(self._subject, self._got, self._runtime, examine, merge)
        dtype, used = self._subject.dtype, self._rule.tolerance or self._tolerance
        allowed = self._tolerance.allowed(dtype)._replace(atol=used.for_dtype(dtype).atol)
        return tally.figures(allowed), distance.relative

    def worst_by_cell(self, cells: Cells) -> HostArray:
        """The largest error in each cell, as a multiple of what is allowed."""
        worst = np.zeros(prod(cells.shape))

        def by_cell(piece: Piece) -> tuple[HostArray, HostArray]:
            excess = judge_piece(piece, self._subject, self._rule).excess
            return cells.cells_of(
                positions(piece.box, self._subject.placed)
            ).ravel(), excess.ravel()

        sweep(
            self._subject,
            self._got,
            self._runtime,
            by_cell,
            lambda found: np.maximum.at(worst, *found),
        )
        return worst.reshape(cells.shape)


class _Ordinary(Exception):
    """The right values are not small throughout, so the rest need not be read."""


def scaled_to(subject: Subject, tolerance: Tolerance, runtime: Runtime) -> Tolerance:
    """With a default atol that suits the size of the right values."""
    dtype, peaks = subject.dtype, [0.0]
    if dtype is None or not tolerance.for_dtype(dtype).atol or tolerance.atol is not None:
        return tolerance

    def largest(piece: Piece) -> float:
        want = piece.as_rows[1]
        sizes = np.abs(want if want.dtype.kind in "fc" else want.astype(float))
        if np.isfinite(peak := float(sizes.max())):
            return peak
        return float(np.nan_to_num(np.asarray(sizes), posinf=0).max())

    def collect(peak: float) -> None:
        if peak and tolerance.for_values(dtype, peak) == tolerance:
            raise _Ordinary
        peaks[0] = max(peaks[0], peak)

    with suppress(_Ordinary), Runtime(runtime.settings) as without_progress:
        sweep(subject, None, without_progress, largest, collect)
        return tolerance.for_values(dtype, peaks[0])
    return tolerance
