"""The model of a p-norm. check/README.md derives its bound."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.model import EXTREMES, Expected, Gather, Measuring, Model, Reach
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sums import RowSum, row_sum
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.native.device import Device
from tensorop_cli.ops.pnorm.kernels.array import ArrayPowers
from tensorop_cli.ops.pnorm.kernels.sums import PowerSums, merge_power_sums, norm_of
from tensorop_cli.ops.pnorm.passes import PNorm
from tensorop_cli.tensors.tensor import HostArray

_ONE = np.ones((1, 1))


class Norms(NamedTuple):
    width: int
    low: HostArray
    high: HostArray
    norm: HostArray
    error: HostArray
    unit: HostArray
    """`norm` and `error` are those of x times this power of two."""


@dataclass(frozen=True, kw_only=True)
class NormModel(Model):
    norm: PNorm

    @property
    def reach(self) -> Reach:
        return "row"

    @property
    def p(self) -> float:
        """0 for any norm that counts."""
        return self.norm.p

    @property
    def sums_powers(self) -> bool:
        return 0 < abs(self.p) < math.inf

    def measure(self, width: int, operands: Collection[str]) -> Measuring[Norms]:
        low, high = yield EXTREMES
        peak = np.maximum(high, -low)
        is_plain = self.p in (1, 2) and np.all((peak == 0) | ((peak > 1e-100) & (peak < 1e100)))
        sums = yield from self._plain_sums() if is_plain else self._sums()
        unit = _ONE if is_plain else self.unit(norm_of(sums, self.p), low, high)
        norm = self._norm_in(unit, sums)
        error = self.arithmetic.v * np.abs(norm) + self.arithmetic.tiny
        if self.sums_powers:
            error = error + norm * (yield from self._relative_error(width, norm, unit))
        if "slack" in operands:
            # A norm is monotonic in each element's magnitude, and an extreme in its value.
            less, more = (yield from self.norms(-1, unit)), (yield from self.norms(1, unit))
            error = error + np.maximum(np.abs(less - norm), np.abs(more - norm))
        return Norms(width, low, high, norm, error, unit)

    def unit(self, norm: HostArray, low: HostArray, high: HostArray) -> HostArray:
        return _ONE

    def norms(self, slacks: int = 0, unit: HostArray = _ONE) -> Measuring[HostArray]:
        """With each magnitude moved by so many times its slack."""
        return self._norm_in(unit, (yield from self._sums(slacks)))

    def expect(self, arrays: Arrays, measures: Norms) -> Expected:
        return Expected(measures.norm, measures.error)

    def row_scores(self, measures: Norms) -> tuple[HostArray, ...]:
        return measures.norm, -measures.low - measures.high

    def _norm_in(self, unit: HostArray, sums: PowerSums) -> HostArray:
        norms: HostArray = (
            norm_of(sums, self.p) * unit
            if sums.scale is None
            else norm_of(sums._replace(scale=sums.scale * unit), self.p)
        )
        return norms

    def _sums(self, slacks: int = 0) -> Measuring[PowerSums]:
        def sums_of(tile: Arrays) -> tuple[PowerSums]:
            x = tile["x"]
            if slacks:
                x = np.copysign(np.maximum(np.abs(x) + slacks * tile["slack"], 0), x)
            return (self.norm.sums(ArrayPowers(Device(), FLOAT64), x[:, :, None]),)

        return self._gathered(sums_of)

    def _plain_sums(self) -> Measuring[PowerSums]:
        """Where no power that matters can leave float64's range. Lazy arrays take these steps."""

        def sums_of(tile: Arrays) -> tuple[PowerSums]:
            return (PowerSums(np.asarray(row_sum(np.abs(tile["x"]) ** self.p))),)

        return self._gathered(sums_of)

    def _gathered(self, sums_of: Callable[[Arrays], tuple[PowerSums]]) -> Measuring[PowerSums]:
        sums: PowerSums = (yield Gather(sums_of, [partial(merge_power_sums, p=self.p)]))[0]
        return sums

    def _relative_error(self, width: int, norm: HostArray, unit: HostArray) -> Measuring[HostArray]:
        p, u = self.p, self.arithmetic.u
        # A scale that is a power of two leaves the roundings of whole powers as they were.
        fraction, exponent = np.frexp(norm)

        def powers_of(tile: Arrays) -> tuple[RowSum]:
            scaled = np.abs(np.ldexp(tile["x"] * unit, -exponent))
            terms = (scaled if abs(p) <= 16 else scaled / fraction) ** p
            return (RowSum(terms, self.arithmetic.accumulator),)

        (powers,) = yield Gather(powers_of)
        in_sum = self.arithmetic.sum_error(width) + 2 * powers.drift / powers.total
        # A power is often exp(p * log(x)), and 1 / p is rounded: both err by the logarithm.
        logarithms = 0 if p in (1, 2) else np.abs(np.log(norm)) + math.log(width) / abs(p)
        error = np.expm1((in_sum + 2 * self.arithmetic.half) / abs(p)) + 4 * u * (1 + logarithms)
        return np.where(np.isfinite(error), error, 0)
