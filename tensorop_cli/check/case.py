"""One output, judged in full, with all that a diagnosis may want to know of it."""

from functools import cached_property

import numpy as np

from tensorop_cli.check.judging import Rule
from tensorop_cli.check.results import Reading
from tensorop_cli.check.rows import squeezed
from tensorop_cli.check.sample import Origin, Sample
from tensorop_cli.check.sampling import Ranking, RowPicker, take_sample, take_window
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece, sweep
from tensorop_cli.check.tally import Tally
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import Tensor

_Findings = tuple[Tally, Ranking, int]


class Case:
    """`tally` is None where the shapes differ in more than axes of size 1."""

    def __init__(
        self, subject: Subject, origin: Origin, got: Tensor, rule: Rule, runtime: Runtime
    ) -> None:
        self.subject, self.origin, self.got, self.rule = subject, origin, got, rule
        self.runtime = runtime
        self.tally: Tally | None = None
        self.ill_conditioned_rows = 0
        self.reading: Reading | None = None
        self.bias: float | None = None
        """Set by whoever tests the errors together."""
        self._picker = RowPicker(subject)
        if squeezed(got.layout.shape) == squeezed(subject.shape):
            like_x = subject.shape == origin.x_shape
            self.tally = Tally(subject, origin.channel_axis if like_x else None)
            sweep(subject, got, runtime, self._examine, self._collect)

    @property
    def values_match(self) -> bool:
        return self.tally is not None and self.tally.mismatches == 0 and self.bias is None

    @cached_property
    def sample(self) -> Sample | None:
        subject = self.subject
        if not self.tally or not subject.computes or self.got.layout.dtype.kind == "complex":
            return None
        worst = self.tally.largest.get("worst")
        at = int(np.ravel_multi_index(worst.index, subject.shape)) if worst and worst.index else 0
        got = in_shape(self.got, subject.placed, self.runtime)
        return take_sample(self._picker, self.origin, got, self.rule, at, self.runtime)

    @cached_property
    def window(self) -> Sample | None:
        """For faults that relate a row to its neighbours."""
        if not self.sample or not self.tally or not self.tally.examples:
            return self.sample
        got = in_shape(self.got, self.subject.placed, self.runtime)
        return take_window(self.sample, got, self.tally.examples[0][0], self.runtime)

    def _examine(self, piece: Piece) -> _Findings:
        assert self.tally is not None
        subject, (tally, judged) = self.subject, self.tally.of_piece(piece, self.rule)
        counts = piece.measures and not self.rule.tolerance and subject.rows.starts_in(piece.box)
        ill_conditioned = subject.model.ill_conditioned(piece.measures) if counts else 0
        return tally, self._picker.ranking(piece, judged), ill_conditioned

    def _collect(self, findings: _Findings) -> None:
        assert self.tally is not None
        self.tally.merge(findings[0])
        self._picker.merge(findings[1])
        self.ill_conditioned_rows += findings[2]
