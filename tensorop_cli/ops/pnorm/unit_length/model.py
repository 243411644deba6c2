"""The model of normalize. check/README.md derives its bound."""

from dataclasses import dataclass

import numpy as np

from tensorop_cli.check.model import Expected, Reach, safe_scale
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

    def unit(self, norm: HostArray, low: HostArray, high: HostArray) -> HostArray:
        """The quotient fits float64 where the norm does not."""
        return np.where(norm > 2.0**1000, safe_scale(low, high), 1.0)

    def expect(self, arrays: Arrays, measures: Norms) -> Expected:
        a, unit, eps = self.arithmetic, measures.unit, self.eps * measures.unit
        divisor = np.maximum(measures.norm, eps)
        # Frameworks pass eps as a float32, or in the dtype of x.
        of_eps = max(FLOAT32.bits.roundoff, a.half) * eps
        error = np.maximum(measures.norm + measures.error, eps + of_eps) - divisor
        if self.keeps_zeros:
            divisor = np.where(divisor == 0, np.inf, divisor)
        value = arrays["x"] * unit / divisor
        slack = arrays.get("slack", 0.0) * unit
        bound = np.abs(value) * (error / divisor + 2 * a.v) + slack / divisor
        return Expected(value, np.nan_to_num(bound) + a.tiny)

    def row_scores(self, measures: Norms) -> tuple[HostArray, ...]:
        return measures.norm, -measures.norm
