"""One output, judged in full, with all that a diagnosis may want to know of it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.judging import Rule, judged_pieces
from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.normalisation import Measures
from tensorop_cli.analysis.rows import in_shape
from tensorop_cli.analysis.sample import RowPicker, Sample, take_sample
from tensorop_cli.analysis.subject import Piece, Subject
from tensorop_cli.analysis.tally import Tally
from tensorop_cli.core.layout import Shape
from tensorop_cli.engine.job import InferredStep
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.store.tensor import Tensor

# A bound this wide, in units of the row's spread, checks little.
_TOO_WIDE = 0.1


class Origin(NamedTuple):
    """The step that gives the output, and the names that a verdict calls things by."""

    step: InferredStep
    x_shape: Shape
    output: str
    ref: str

    @property
    def channel_axis(self) -> int | None:
        """Of x, for an op that groups channels."""
        layout = self.step.inference.params.get("format")
        return None if layout is None else 1 if layout == "nchw" else len(self.x_shape) - 1


class Case:
    """`tally` is None where the shapes differ in more than axes of size 1."""

    def __init__(
        self,
        subject: Subject,
        origin: Origin,
        got: Tensor,
        rule: Rule,
        runtime: Runtime,
        advance: Callable[[int], None] = lambda elements: None,
    ) -> None:
        self.subject, self.origin, self.got, self.rule = subject, origin, got, rule
        self.runtime = runtime
        self.tally: Tally | None = None
        self.ill_conditioned_rows = 0
        self._picker = RowPicker(subject)
        if squeezed(got.layout.shape) == squeezed(subject.shape):
            like_x = subject.shape == origin.x_shape
            self.tally = Tally(subject, origin.channel_axis if like_x else None)
            for piece, judged in judged_pieces(subject, got, rule, runtime, advance):
                self.tally.add(piece, judged)
                self._picker.add(piece, judged)
                self._count_ill_conditioned(piece)

    @property
    def values_match(self) -> bool:
        return self.tally is not None and self.tally.mismatches == 0

    @cached_property
    def sample(self) -> Sample | None:
        subject = self.subject
        if (
            not self.tally
            or isinstance(subject.model, Given)
            or self.got.layout.dtype.kind == "complex"
        ):
            return None
        worst = self.tally.largest["worst"]
        at = (
            int(np.ravel_multi_index(worst["index"], subject.shape))
            if worst and worst["index"]
            else 0
        )
        got = in_shape(self.got, subject.placed, self.runtime)
        return take_sample(self._picker, got, self.rule, at, self.runtime.settings.memory)

    def _count_ill_conditioned(self, piece: Piece) -> None:
        m = piece.measures
        starts_rows = all(piece.box[axis][0] == 0 for axis in self.subject.rows.reduced)
        if isinstance(m, Measures) and starts_rows and self.rule.tolerance is None:
            self.ill_conditioned_rows += int((m.mean_error + m.rstd_error > _TOO_WIDE).sum())


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
