"""The steps of a chain, each with its exact input and the error that this may carry."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import OpCheck
from tensorop_cli.check.float8 import computed_in
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.subject import Subject, unchanged_subject
from tensorop_cli.check.sweep import Piece, sweep
from tensorop_cli.core.dtypes import FLOAT64, DType, coarser
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.views import indexed, permuted
from tensorop_cli.engine.chain import Link
from tensorop_cli.engine.run_work import densified, in_shape, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import Tensor


class CheckedLink(NamedTuple):
    name: str
    link: Link
    op: OpCheck
    converts: bool
    """Whether it was asked for another dtype."""


class ExactStep(NamedTuple):
    step: CheckedLink
    x: Tensor
    slack: Tensor | None
    """How far from x the earlier steps of a sound kernel may have left each value."""
    runtime: Runtime

    @property
    def computes(self) -> bool:
        return self.step.link.work is not None

    @property
    def main_output(self) -> str:
        return next(iter(self.step.link.outputs))

    def layout(self, name: str | None = None) -> Layout:
        return self.step.link.outputs[name or self.main_output]

    def subject(self, name: str, dtype: DType | None, inputs_as: DType | None = None) -> Subject:
        work, runtime = self.step.link.work, self.runtime
        if work is None:
            want, slack = self._moved(self.x), self.slack and self._moved(self.slack)
            subject = unchanged_subject(want, slack, dtype, runtime)
            return (
                subject.held_to(dtype) if dtype and dtype != coarser(want.layout.dtype) else subject
            )
        assert dtype is not None
        tensors = {"x": self.x, **self.step.link.sides}
        operands = {n: in_shape(each, work.inputs[n].shape, runtime) for n, each in tensors.items()}
        if self.slack:
            operands["slack"] = in_shape(self.slack, work.domain, runtime)
        given = [each.layout.dtype for each in tensors.values()]
        working = computed_in(dtype, self.layout().dtype, inputs_as or dtype, *given)
        rows, model = Rows(work.domain, work.reduced), self.step.op.model(name, working)
        return Subject(rows, operands, model, self.layout(name).shape, dtype, inputs_as)

    def then(self, step: CheckedLink) -> "ExactStep":
        """The result is not rounded on the way: its bound becomes the next step's slack."""
        if not self.computes and not self.step.converts:
            slack = self.slack and self._moved(self.slack)
            return ExactStep(step, self._moved(self.x), slack, self.runtime)
        subject = self.subject(self.main_output, self.layout().dtype)
        tensors = [self.runtime.scratch(FLOAT64, subject.placed) for _ in range(2)]

        def write(piece: Piece) -> None:
            for (storage, layout), values in zip(tensors, (piece.want, piece.bound), strict=True):
                storage.write(layout.tile(piece.box), np.ascontiguousarray(values, float))

        sweep(subject, None, self.runtime, write)
        x, slack = (in_shape(each, self.layout().shape, self.runtime) for each in tensors)
        return ExactStep(step, x, slack, self.runtime)

    def undo(self, tensor: Tensor) -> Tensor:
        """What a layout step must have been given. Of a broadcast's copies, the first is taken."""
        view, shape = self.step.link.view, self.x.layout.shape
        taken = view and view(Layout.dense(FLOAT64, shape))
        assert taken is not None
        first = indexed(tensor.layout, tuple(slice(None if step else 1) for step in taken.strides))
        order = sorted(range(len(taken.shape)), key=lambda axis: -taken.strides[axis])
        return in_shape(tensor.view(permuted(first, order)), shape, self.runtime)

    def _moved(self, tensor: Tensor) -> Tensor:
        view = self.step.link.view
        assert view is not None
        moved = viewed(tensor, view) or viewed(densified(tensor, self.runtime), view)
        assert moved is not None, "a dense tensor has every view"
        return moved
