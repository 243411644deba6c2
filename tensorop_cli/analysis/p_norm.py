"""The model of a p-norm. docs/diagnosing.md derives its bound."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.model import Expected, Parts, Reach, extremes
from tensorop_cli.analysis.rows import Arrays
from tensorop_cli.analysis.sums import Arithmetic, RowSum
from tensorop_cli.kernels.array import ArrayKernels
from tensorop_cli.reductions.work import Pass
from tensorop_cli.store.tensor import HostArray


class Norms(NamedTuple):
    width: int
    low: HostArray
    high: HostArray
    norm: HostArray
    error: HostArray


class PNorm(NamedTuple):
    p: float
    """0 for any norm that counts."""
    along_rows: Pass
    """The op's own pass that gathers, for tiles of shape (rows, width)."""
    arithmetic: Arithmetic

    @property
    def reach(self) -> Reach:
        return "row"

    @property
    def sums_powers(self) -> bool:
        return 0 < abs(self.p) < math.inf

    def measure(self, parts: Parts) -> Norms:
        width, low, high = extremes(parts)
        norm = self.norms(parts)
        error = self.arithmetic.v * np.abs(norm) + self.arithmetic.tiny
        if self.sums_powers:
            error = error + norm * self._relative_error(parts, width, norm)
        if "slack" in next(iter(parts())):
            # A norm is monotonic in each element's magnitude, and an extreme in its value.
            moves = [self.norms(_moved(parts, way)) - norm for way in (-1, 1)]
            error = error + np.maximum(*map(np.abs, moves))
        return Norms(width, low, high, norm, error)

    def norms(self, parts: Parts) -> HostArray:
        _, _, run, merge, conclude = self.along_rows[:5]
        assert merge is not None and conclude is not None
        sums = (run(ArrayKernels(), {"x": np.ascontiguousarray(p["x"])}, ()) for p in parts())
        found: HostArray = conclude(reduce(merge, sums))[1]["y"].reshape(-1, 1)
        return found

    def expect(self, arrays: Arrays, measures: Norms) -> Expected:
        return Expected(measures.norm, measures.error)

    def telling(self, measures: Norms) -> tuple[HostArray, ...]:
        return measures.norm, -measures.low - measures.high

    def _relative_error(self, parts: Parts, width: int, norm: HostArray) -> HostArray:
        p, u = self.p, self.arithmetic.u
        powers = RowSum(self.arithmetic.accumulator)
        # A scale that is a power of two leaves the roundings of whole powers as they were.
        fraction, exponent = np.frexp(norm)
        for part in parts():
            scaled = np.abs(np.ldexp(part["x"], -exponent))
            powers.add((scaled if abs(p) <= 16 else scaled / fraction) ** p)
        in_sum = self.arithmetic.sum_error(width) + 2 * powers.drift / powers.total
        # A power is often exp(p * log(x)), and 1 / p is rounded: both err by the logarithm.
        logarithms = 0 if p in (1, 2) else np.abs(np.log(norm)) + math.log(width) / abs(p)
        error = np.expm1((in_sum + 2 * self.arithmetic.half) / abs(p)) + 4 * u * (1 + logarithms)
        return np.where(np.isfinite(error), error, 0)


def _moved(parts: Parts, way: int) -> Parts:
    def moved(part: Arrays) -> Arrays:
        return {"x": np.copysign(np.maximum(np.abs(part["x"]) + way * part["slack"], 0), part["x"])}

    return lambda: map(moved, parts())
