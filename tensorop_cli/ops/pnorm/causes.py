"""The faults that a p-norm's kernel can have."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import other_axes
from tensorop_cli.check.diagnosis.coverage import TAIL_FIX, whole_blocks
from tensorop_cli.check.diagnosis.faults import Fault, Guesses, OpCheck, RecoveredSum, Sums
from tensorop_cli.check.diagnosis.half_sums import (
    HALF_ACCUMULATION,
    half_sum,
    halves_of,
    like_half_sums,
)
from tensorop_cli.check.diagnosis.overflow import (
    HALF_LARGEST,
    SATURATED,
    Quantity,
    overflow_cause,
    stall_share,
)
from tensorop_cli.check.model import Expected, measured
from tensorop_cli.check.probe_values import overflow_aims, stall_aims
from tensorop_cli.check.regression import Estimate
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT16, DType
from tensorop_cli.ops.pnorm.model import NormModel
from tensorop_cli.ops.pnorm.passes import PNorm
from tensorop_cli.tensors.tensor import HostArray

WRONG_AXIS = Fault(
    "wrong-axis",
    "statistics",
    alternatives=partial(other_axes, flags_for=lambda axes: f"--dim {','.join(map(str, axes))}"),
)


class NormCheck(OpCheck):
    def __init__(self, norm: PNorm, keepdims: bool) -> None:
        self._norm, self._keepdims = norm, keepdims

    def model(self, output: str, dtype: DType) -> NormModel:
        return NormModel(arithmetic=Arithmetic(dtype), norm=self._norm)

    def faults(self, subject: Subject) -> list[Fault]:
        p = self._norm.p
        overflows = Fault(
            "half-overflow",
            "statistics",
            fitted=(norm_overflow,),
            usual=typical_norm_overflow,
            aims=overflow_aims(p),
        )
        stalls = Fault(
            HALF_ACCUMULATION,
            "statistics",
            fitted=(accumulated_norm,),
            usual=typical_accumulation,
            aims=stall_aims(p),
        )
        table = [
            (0 < abs(p) < math.inf, overflows),
            (0 < abs(p) < math.inf, stalls),
            (
                math.isinf(p),
                Fault("signed-extreme", "statistics", (signed_extreme,), usual=signed_extreme),
            ),
            (True, Fault("tail-unwritten", "statistics", (other_norms,))),
            (True, WRONG_AXIS),
        ]
        return [fault for applies, fault in table if applies]

    def sums(self, sample: Sample) -> Iterator[Sums]:
        found = Estimate(sample.got, sample.got * sample.model.arithmetic.v / 2)
        return sums_of_powers(sample, found, partial(_near, sample))

    def flags_for_shape(self, case: Case) -> str | None:
        same_rank = len(case.got.layout.shape) == len(case.subject.shape)
        return None if same_rank else f"--{'no-' * self._keepdims}keepdims"


def sums_of_powers(
    sample: Sample, norms: Estimate, with_norms: Callable[[HostArray], Expected]
) -> Iterator[Sums]:
    """`norms` are those that the kernel had."""
    model, m = _model(sample), sample.measures
    if model.sums_powers:
        p = model.p
        found = Estimate(norms.value**p, abs(p) * norms.noise * norms.value ** (p - 1))
        allowed = abs(p) * (m.error + model.arithmetic.v * m.norm) * m.norm ** (p - 1)
        each = RecoveredSum(powers_name(p), powers(sample), found, allowed)
        yield Sums("statistics", [each], lambda used: with_norms(used[0] ** (1 / p)), False)


def signed_extreme(sample: Sample) -> Guesses:
    p, m = _model(sample).p, sample.measures
    which = "largest" if p > 0 else "smallest"
    if _model(sample).norm.signed:
        evidence = f"each value is its row's {which} magnitude, not MegEngine's signed extreme"
        value = np.abs(sample.x).min(axis=1, keepdims=True) if p < 0 else np.maximum(m.high, -m.low)
        yield Cause("signed-extreme", evidence, "leave out --like megengine"), _near(sample, value)
        return
    cause = Cause(
        "signed-extreme",
        f"each value is its row's {which} signed value, as in MegEngine, not its {which} magnitude",
        "take abs(x) first, or pass --like megengine",
    )
    yield cause, _near(sample, m.high if p > 0 else m.low)


def other_norms(sample: Sample) -> Guesses:
    model, m, n = _model(sample), sample.measures, sample.measures.width
    if model.sums_powers:
        cause = Cause(
            UNKNOWN,
            "the values are the sums of powers, with no root",
            "take the root",
            Freedom.ONE_NUMBER,
        )
        value = m.norm**model.p
        yield cause, Expected(value, value * (m.error / m.norm) * max(1, abs(model.p)))
    for taken in whole_blocks(n) if sample.has_whole_rows else ():
        cause = Cause(
            "tail-unwritten",
            f"the norms leave out the last {n - taken:,} of each row's {n:,} values",
            TAIL_FIX,
        )
        yield cause, _near(sample, measured(model.norms(), {"x": sample.x[:, :taken]}))


def typical_norm_overflow(sample: Sample) -> Guesses:
    p, m = _model(sample).p, sample.measures
    value = np.where(m.norm**p > HALF_LARGEST, np.inf if p > 0 else 0, m.norm)
    yield Cause("half-overflow", ""), sample.right._replace(value=value)


def may_overflow(sample: Sample) -> list[Quantity]:
    p, m = _model(sample).p, sample.measures
    total = Quantity(m.norm**p, powers_name(p))
    peak = Quantity(np.maximum(m.high, -m.low) ** p, "square" if p == 2 else "power", 0.0)
    return [peak, total] if p > 1 else [total]


def norm_overflow(sample: Sample) -> Guesses:
    p, m, got = _model(sample).p, sample.measures, sample.got
    lost = sample.bad & (~np.isfinite(got) if p > 0 else got == 0)
    if cause := overflow_cause(sample, lost, may_overflow(sample), "is 0"):
        relative = np.abs(np.expm1(np.log1p(-stall_share(m.width)) / p)) + 4 * FLOAT16.bits.roundoff
        yield cause, Expected(np.where(lost, got, m.norm), m.error + relative * m.norm)
    if (held := m.norm**p > HALF_LARGEST).any():
        value = np.where(held, np.power(HALF_LARGEST, 1 / p), m.norm)
        cause = Cause("half-overflow", SATURATED.format("a sum"), "sum in float32")
        yield cause, Expected(value, value * 4 * FLOAT16.bits.roundoff)


def typical_accumulation(sample: Sample) -> Guesses:
    """From left to right, in one accumulator."""
    value = half_sum(powers(sample), halves_of(sample)[0], 1) ** (1 / _model(sample).p)
    yield Cause(HALF_ACCUMULATION, ""), sample.right._replace(value=value)


def accumulated_norm(sample: Sample) -> Guesses:
    model = _model(sample)
    total = sample.got**model.p
    observed = Estimate(total, total * abs(model.p) * model.arithmetic.v / 2)
    for dtype in halves_of(sample) if sample.has_whole_rows else ():
        if found := like_half_sums(powers(sample), observed, dtype):
            yield found.cause(powers_name(model.p)), sample.right._replace(value=sample.got)


def powers(sample: Sample) -> HostArray:
    return np.abs(sample.x) ** _model(sample).p


def powers_name(p: float) -> str:
    return {1.0: "magnitudes", 2.0: "squares"}.get(p, "powers")


def _near(sample: Sample, value: HostArray) -> Expected:
    return Expected(value, sample.measures.error + _model(sample).arithmetic.v * np.abs(value))


def _model(sample: Sample) -> NormModel:
    assert isinstance(sample.model, NormModel)
    return sample.model
