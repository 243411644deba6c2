"""The faults that a p-norm's kernel can have."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.constants import Constant
from tensorop_cli.check.diagnosis.coverage import unread_tail
from tensorop_cli.check.diagnosis.faults import (
    Fault,
    Guesses,
    Quantity,
    RecoveredSum,
    Sums,
    formula,
    wrong_axis,
)
from tensorop_cli.check.diagnosis.half_sums import half_accumulation
from tensorop_cli.check.diagnosis.overflow import half_overflow
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import overflow_aims, stall_aims
from tensorop_cli.check.regression import Estimate
from tensorop_cli.check.results import Cause
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import DType
from tensorop_cli.ops.diagnosis.check import FormulaCheck
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.pnorm import formulas
from tensorop_cli.ops.pnorm.model import NormModel
from tensorop_cli.ops.pnorm.passes import PNorm
from tensorop_cli.tensors.tensor import HostArray

_TAKE_ABS = "take abs(x) first, or pass --like megengine"
_WRONG_AXIS = wrong_axis("statistics", lambda axes: f"--dim {','.join(map(str, axes))}")


class PowersCheck(FormulaCheck):
    """What norm and normalize share: a norm of each row."""

    def __init__(self, norm: PNorm) -> None:
        self._norm = norm
        self._powers = {1.0: "magnitudes", 2.0: "squares"}.get(norm.p, "powers")

    def implied_norms(self, sample: Sample) -> Estimate:
        """Those that the kernel had."""
        raise NotImplementedError

    def with_norms(self, sample: Sample, norms: HostArray) -> Expected:
        raise NotImplementedError

    def faults(self, subject: Subject) -> list[Fault]:
        other_p = Fault("wrong-constant", "statistics", fitted=(self._other_p,))
        p, faults = self._norm.p, [unread_tail("statistics"), _WRONG_AXIS, other_p]
        overflows = half_overflow(self, "statistics", overflow_aims(p))
        stalls = half_accumulation(self, "statistics", stall_aims(p))
        return [overflows, stalls, *faults] if 0 < abs(p) < math.inf else faults

    def _other_p(self, sample: Sample) -> Guesses:
        def expect(p: float) -> Expected:
            return sample.expect_as(norm=self._norm._replace(p=p))

        usual = dict.fromkeys((2.0, 1.0, math.inf) * sample.has_whole_rows, "")
        return Constant("wrong-constant", "p", self._norm.p, expect, usual).guesses()

    def operands(self, sample: Sample) -> dict[str, Any] | None:
        """Of the formula, if it has one. A part of a row is given the sum over all of it."""
        p, m = self._norm.p, sample.measures
        if not p or self._norm.signed or (math.isinf(p) and not sample.has_whole_rows):
            return None
        return {"x": sample.x, "p": p} | ({} if sample.has_whole_rows else {"powers": m.norm**p})

    def sums(self, sample: Sample) -> Iterator[Sums]:
        p, m = self._norm.p, sample.measures

        def found() -> Estimate:
            norms, noise = sample.once(self.implied_norms)
            return Estimate(norms**p, abs(p) * noise * norms ** (p - 1))

        def rebuilt(used: list[HostArray]) -> Expected:
            return self.with_norms(sample, used[0] ** (1 / p))

        if 0 < abs(p) < math.inf:
            allowed = abs(p) * (m.error + sample.model.arithmetic.v * m.norm) * m.norm ** (p - 1)
            each = RecoveredSum(self._powers, np.abs(sample.x) ** p, m.norm**p, allowed, found)
            yield Sums("statistics", [each], rebuilt, False)

    def may_overflow(self, sample: Sample) -> list[Quantity]:
        p, m = self._norm.p, sample.measures
        peak = Quantity(np.maximum(m.high, -m.low) ** p, "square" if p == 2 else "power", 0.0)
        return [peak] * (p > 1) + [Quantity(m.norm**p, self._powers)]


class NormCheck(PowersCheck):
    def __init__(self, norm: PNorm, keepdims: bool) -> None:
        super().__init__(norm)
        self._keepdims = keepdims

    def model(self, output: str, dtype: DType) -> NormModel:
        return NormModel(arithmetic=Arithmetic(dtype), norm=self._norm)

    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        if operands := self.operands(sample):
            yield NamedFormula(formulas.pnorm, operands)

    def faults(self, subject: Subject) -> list[Fault]:
        signed = formula("signed-extreme", "statistics", self._signed_extreme)
        return [signed] * math.isinf(self._norm.p) + super().faults(subject)

    def implied_norms(self, sample: Sample) -> Estimate:
        return Estimate(sample.got, sample.got * sample.model.arithmetic.v / 2)

    def with_norms(self, sample: Sample, norms: HostArray) -> Expected:
        return Expected(norms, sample.measures.error + sample.model.arithmetic.v * np.abs(norms))

    def flags_for_shape(self, case: Case) -> str | None:
        same_rank = len(case.got.layout.shape) == len(case.subject.shape)
        return None if same_rank else f"--{'no-' * self._keepdims}keepdims"

    def _signed_extreme(self, sample: Sample) -> Guesses:
        p, m = self._norm.p, sample.measures
        which = "largest" if p > 0 else "smallest"
        how, fix = f"signed value, as in MegEngine, not its {which} magnitude", _TAKE_ABS
        value = m.high if p > 0 else m.low
        if self._norm.signed:
            how, fix = "magnitude, not MegEngine's signed extreme", "leave out --like megengine"
            least = np.abs(sample.x).min(axis=1, keepdims=True)
            value = np.maximum(m.high, -m.low) if p > 0 else least
        cause = Cause("signed-extreme", f"each value is its row's {which} {how}", fix)
        yield cause, self.with_norms(sample, value)
