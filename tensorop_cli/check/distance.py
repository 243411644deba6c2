"""The relative L2 distance of two tensors, a piece at a time."""

import math

import numpy as np

from tensorop_cli.check.judging import Judged
from tensorop_cli.tensors.tensor import HostArray

# Inside this range no square has overflowed, and those that vanished do not matter.
_LEAST_PLAIN, _MOST_PLAIN = 1e-280, 1e280


class SumOfSquares:
    """It is `total * scale^2`, so that it holds for all of float64's range."""

    def __init__(self, total: float = 0.0, scale: float = 0.0) -> None:
        self.total, self.scale = total, scale

    @classmethod
    def of(cls, values: HostArray) -> "SumOfSquares":
        values = np.abs(values) if values.dtype.kind == "c" else values.astype(float, copy=False)
        if _LEAST_PLAIN < (total := float(np.square(values).sum())) < _MOST_PLAIN:
            return cls(1.0, math.sqrt(total))
        peak = float(np.abs(values).max(initial=0))
        return cls(float(np.square(values / peak).sum()) if 0 < peak < math.inf else 1.0, peak)

    def __add__(self, other: "SumOfSquares") -> "SumOfSquares":
        small, large = sorted((self, other), key=lambda each: each.scale)
        if not 0 < large.scale < math.inf:
            return large
        return SumOfSquares(
            large.total + small.total * (small.scale / large.scale) ** 2, large.scale
        )


class Distance:
    """NaNs and infinities that agree are left out, and any other makes the distance infinite."""

    def __init__(self, judged: Judged | None = None) -> None:
        self._error = self._want = SumOfSquares()
        if judged is not None:
            self._error, self._want = SumOfSquares.of(judged.error), SumOfSquares.of(judged.want)
            if not math.isfinite(self._want.scale):
                self._want = SumOfSquares.of(judged.want[np.isfinite(judged.want)])

    def merge(self, other: "Distance") -> None:
        self._error, self._want = self._error + other._error, self._want + other._want

    @property
    def relative(self) -> float:
        """To 12 digits, so that the size of the tiles has no say."""
        error, want = self._error, self._want
        if not (error.scale and want.scale):
            return math.inf if error.scale else 0.0
        return float(f"{error.scale / want.scale * math.sqrt(error.total / want.total):.12g}")
