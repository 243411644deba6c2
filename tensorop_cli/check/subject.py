"""One output to be judged: its rows, the tensors it comes from, and its model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.float8 import computed_in
from tensorop_cli.check.lazy import rounded
from tensorop_cli.check.model import Model, Unchanged
from tensorop_cli.check.rows import Arrays, Rows, numbers
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Box, Shape, box_shape, operand_box
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import Tensor


class Subject(NamedTuple):
    rows: Rows
    operands: Mapping[str, Tensor]
    """Each of the domain's rank. x is first, and has its shape."""
    model: Model
    shape: Shape
    """Of the output, as the op gives it."""
    dtype: DType | None
    """The precision that the output is held to. None for integers."""
    inputs_as: DType | None = None
    """What the kernel rounded the model's `data` to before it began."""

    @property
    def placed(self) -> Shape:
        """The output's shape in the domain."""
        if self.model.reach == "channel":
            return self.operands[self.model.summed_like].layout.shape
        return self.rows.one_a_row if self.model.reach == "row" else self.rows.domain

    @property
    def computes(self) -> bool:
        return not isinstance(self.model, Unchanged)

    @property
    def is_exact(self) -> bool:
        """Values are only moved, so must come out as they went in."""
        model = self.model
        return isinstance(model, Unchanged) and not model.rounds and "slack" not in self.operands

    @property
    def sides(self) -> dict[str, Tensor]:
        """The operands that many rows share, or that have one value a row."""
        full = (*self.model.data, "slack")
        return {name: each for name, each in self.operands.items() if name not in full}

    def held_to(self, dtype: DType) -> "Subject":
        return self._replace(model=self.model.held_to(computed_in(dtype)), dtype=dtype)

    def tiles(self, box: Box) -> dict[str, Tensor]:
        return {n: t.tile(operand_box(t.layout.shape, box)) for n, t in self.operands.items()}

    def load(self, box: Box) -> Arrays:
        return self.as_rows({name: numbers(each) for name, each in self.tiles(box).items()}, box)

    def as_rows(self, tiles: Arrays, box: Box) -> Arrays:
        """The operands among these tiles, as the model takes them."""
        sizes = box_shape(box)
        return self.effective(
            {name: self.rows.flatten(tiles[name], sizes) for name in self.operands}
        )

    def effective(self, arrays: Arrays) -> Arrays:
        """From the stored operands of some rows, which are replaced."""
        for name, values in arrays.items() if self.computes else ():
            arrays[name] = values.astype(np.float64, copy=False)
            if self.inputs_as and name in self.model.data:
                arrays[name] = rounded(arrays[name], self.inputs_as)
        return self.model.effective(arrays)


def unchanged_subject(
    want: Tensor, slack: Tensor | None, dtype: DType | None, runtime: Runtime
) -> Subject:
    rows = Rows.lines(want.layout.shape)
    tensors = {"x": want} | ({"slack": slack} if slack else {})
    operands = {name: in_shape(each, rows.domain, runtime) for name, each in tensors.items()}
    return Subject(rows, operands, Unchanged(), want.layout.shape, dtype)
