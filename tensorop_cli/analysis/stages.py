"""The steps of a chain, each with its exact input and the error that this may carry."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.precision import coarser
from tensorop_cli.analysis.rows import in_shape
from tensorop_cli.analysis.subject import Subject, given_subject, op_subject, sweep
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.views import indexed, permuted
from tensorop_cli.engine.job import InferredStep
from tensorop_cli.engine.run import densified, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.store.tensor import Tensor


class Stage(NamedTuple):
    step: InferredStep
    x: Tensor
    slack: Tensor | None
    """How far from x the earlier steps of a sound kernel may have left each value."""
    runtime: Runtime

    @property
    def computes(self) -> bool:
        return self.step.inference.view is None

    @property
    def main_output(self) -> str:
        return self.step.step.op.outputs[0]

    def layout(self, name: str | None = None) -> Layout:
        layout = self.step.inference.outputs[name or self.main_output]
        assert isinstance(layout, Layout)
        return layout

    def subject(self, name: str, dtype: DType | None) -> Subject:
        if self.computes:
            assert dtype is not None
            return op_subject(self.step, self.x, self.slack, name, dtype, self.runtime)
        want, slack = self._moved(self.x), self.slack and self._moved(self.slack)
        rounds = dtype not in (None, coarser(want.layout.dtype))
        subject = given_subject(want, slack, dtype, self.runtime)
        return subject._replace(model=Given(dtype if rounds else None))

    def then(self, step: InferredStep) -> "Stage":
        """The result is not rounded on the way: its bound becomes the next step's slack."""
        if not self.computes and not self.step.step.out_dtype:
            slack = self.slack and self._moved(self.slack)
            return Stage(step, self._moved(self.x), slack, self.runtime)
        subject = self.subject(self.main_output, self.layout().dtype)
        tensors = [self.runtime.scratch(FLOAT64, subject.placed) for _ in range(2)]
        for piece in sweep(subject, {}, self.runtime):
            for (storage, layout), values in zip(tensors, (piece.want, piece.bound), strict=True):
                storage.write(layout.tile(piece.box), np.ascontiguousarray(values, float))
        x, slack = (in_shape(each, self.layout().shape, self.runtime) for each in tensors)
        return Stage(step, x, slack, self.runtime)

    def undo(self, tensor: Tensor) -> Tensor:
        """What a layout step must have been given. Of a broadcast's copies, the first is taken."""
        view, shape = self.step.inference.view, self.x.layout.shape
        taken = view and view(Layout.dense(FLOAT64, shape))
        assert taken is not None
        first = indexed(tensor.layout, tuple(slice(None if step else 1) for step in taken.strides))
        order = sorted(range(len(taken.shape)), key=lambda axis: -taken.strides[axis])
        return in_shape(tensor.view(permuted(first, order)), shape, self.runtime)

    def _moved(self, tensor: Tensor) -> Tensor:
        view = self.step.inference.view
        assert view is not None
        moved = viewed(tensor, view) or viewed(densified(tensor, self.runtime), view)
        assert moved is not None, "a dense tensor has every view"
        return moved
