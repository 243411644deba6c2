"""Two tensors with as many elements, one by one."""

from math import prod

import numpy as np

from tensorop_cli.check.distance import Distance
from tensorop_cli.check.judging import Rule, judge_piece
from tensorop_cli.check.places import Cells
from tensorop_cli.check.results import Figures
from tensorop_cli.check.rows import positions
from tensorop_cli.check.subject import unchanged_subject
from tensorop_cli.check.sweep import Piece, sweep
from tensorop_cli.check.tally import Tally
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import coarser
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray, Tensor


class Comparison:
    def __init__(self, got: Tensor, want: Tensor, tolerance: Tolerance, runtime: Runtime) -> None:
        self._got, self._tolerance, self._runtime = got, tolerance, runtime
        self._rule = Rule(tolerance, computed=False)
        self.shape, self.size = want.layout.shape, want.layout.size
        dtype = coarser(got.layout.dtype, want.layout.dtype)
        self._subject = unchanged_subject(want, None, dtype, runtime)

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
        return tally.figures(self._tolerance.allowed(self._subject.dtype)), distance.relative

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
