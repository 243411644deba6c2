"""The model of normalize. docs/bounds.md derives its bound."""

from dataclasses import dataclass

import numpy as np

from tensorop_cli.check.model import Expected, Reach
from tensorop_cli.check.rows import Arrays
from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.ops.pnorm.model import NormModel, Norms
from tensorop_cli.tensors.tensor import HostArray


@dataclass(frozen=True, kw_only=True)
class NormalizeModel(NormModel):
    eps: float
    keeps_zeros: bool

    @property
    def reach(self) -> Reach:
        return "element"

    def expect(self, arrays: Arrays, measures: Norms) -> Expected:
        a, divisor = self.arithmetic, np.maximum(measures.norm, self.eps)
        # Frameworks pass eps as a float32, or in the dtype of x.
        of_eps = max(FLOAT32.bits.roundoff, a.half) * self.eps
        error = np.maximum(measures.norm + measures.error, self.eps + of_eps) - divisor
        if self.keeps_zeros:
            divisor = np.where(divisor == 0, np.inf, divisor)
        value = arrays["x"] / divisor
        bound = np.abs(value) * (error / divisor + 2 * a.v) + arrays.get("slack", 0.0) / divisor
        return Expected(value, np.nan_to_num(bound) + a.tiny)

    def row_scores(self, measures: Norms) -> tuple[HostArray, ...]:
        return measures.norm, -measures.norm
