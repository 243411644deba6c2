"""The faults that a kernel of normalize can have."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.faults import Fault, Guesses, OpCheck, Sums
from tensorop_cli.check.diagnosis.half_sums import (
    HALF_ACCUMULATION,
    half_sum,
    halves_of,
    like_half_sums,
)
from tensorop_cli.check.diagnosis.overflow import HALF_LARGEST, overflow_cause, stall_share
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import Aim, Elements, overflow_aims, stall_aims
from tensorop_cli.check.regression import Estimate, Term, Terms
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic, row_sum
from tensorop_cli.core.dtypes import FLOAT16, DType
from tensorop_cli.ops.pnorm.causes import (
    WRONG_AXIS,
    may_overflow,
    other_norms,
    powers,
    powers_name,
    sums_of_powers,
)
from tensorop_cli.ops.pnorm.normalize.model import NormalizeModel
from tensorop_cli.ops.pnorm.normalize.passes import Normalize
from tensorop_cli.tensors.tensor import HostArray

_USUAL_EPS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.0)
_USES_OF_EPS: dict[str, Callable[[HostArray, float], HostArray]] = {
    "max(norm, {:.3g})": np.maximum,
    "norm + {:.3g}": np.add,
    "sqrt(norm^2 + {:.3g})": lambda norm, eps: np.sqrt(norm**2 + eps),
    "sqrt(max(norm^2, {:.3g}))": lambda norm, eps: np.maximum(norm, math.sqrt(eps)),
}


class NormalizeCheck(OpCheck):
    def __init__(self, op: Normalize) -> None:
        self._op = op

    def model(self, output: str, dtype: DType) -> NormalizeModel:
        norm, eps, keeps_zeros = self._op
        return NormalizeModel(
            arithmetic=Arithmetic(dtype), norm=norm, eps=eps, keeps_zeros=keeps_zeros
        )

    def faults(self, subject: Subject) -> list[Fault]:
        p = self._op.norm.p
        tiny = Aim("tiny", "eps: the norm is near it", partial(_tiny, self._op.eps))
        faults = [
            Fault("eps-value", "statistics", fitted=(other_eps,), usual=nearby_eps, aims=(tiny,)),
            Fault("tail-unwritten", "statistics", (divided_by_other_norms,)),
            WRONG_AXIS,
        ]
        of_sums = [
            Fault(
                "half-overflow",
                "statistics",
                fitted=(overflow,),
                usual=usual_overflow,
                aims=overflow_aims(p),
            ),
            Fault(
                HALF_ACCUMULATION,
                "statistics",
                fitted=(accumulated,),
                usual=usual_stall,
                aims=stall_aims(p),
            ),
        ]
        return faults + of_sums * (0 < p < math.inf)

    def row_terms(self, sample: Sample) -> Terms:
        return Terms("statistics", [Term("factor 1 / norm", sample.right.value)])

    def sums(self, sample: Sample) -> Iterator[Sums]:
        return sums_of_powers(sample, sample.once(_implied_norms), partial(_divided, sample))


def nearby_eps(sample: Sample) -> Guesses:
    other = 1e-12 if _model(sample).eps == 1e-6 else 1e-6
    yield Cause("eps-value", ""), _divided(sample, np.maximum(sample.measures.norm, other))


def other_eps(sample: Sample) -> Guesses:
    own, norm, row = _model(sample).eps, sample.measures.norm, sample.worst_row()
    used, right = float(sample.once(_implied_norms).value[row, 0]), float(norm[row, 0])
    fitted = (used, used - right, used * used - right * right, used * used)
    for (formula, divisor), estimate in zip(_USES_OF_EPS.items(), fitted, strict=True):
        values = dict.fromkeys(_USUAL_EPS, Freedom.ROUND_NUMBER)
        if 0 < estimate <= 1e-2:
            values.setdefault(estimate, Freedom.ANY_NUMBER)
        for eps, freedom in values.items():
            cause = Cause(
                "eps-value",
                f"the values fit x / {f'({formula})' if '(' not in formula else formula}".format(
                    eps
                )
                + f", not x / max(norm, {own:g})",
                f"divide by max(norm, {own:g}), in float32",
                freedom,
                {"estimate": eps},
            )
            yield cause, _divided(sample, divisor(norm, eps))


def divided_by_other_norms(sample: Sample) -> Guesses:
    for cause, norm in other_norms(sample):
        yield cause, sample.expect(measures=sample.measures._replace(norm=norm[0], error=norm[1]))


def usual_overflow(sample: Sample) -> Guesses:
    norm = sample.measures.norm
    overflowed = np.where(norm ** _model(sample).p > HALF_LARGEST, np.inf, norm)
    yield Cause("half-overflow", ""), _divided(sample, overflowed)


def overflow(sample: Sample) -> Guesses:
    want, bound, _ = sample.right
    blank = (np.nan_to_num(sample.got) == 0).all(axis=1, keepdims=True)
    lost = blank & sample.bad.any(axis=1, keepdims=True)
    if cause := overflow_cause(sample, lost, may_overflow(sample), "is all zeros"):
        shortfall = np.expm1(-np.log1p(-stall_share(sample.measures.width)) / _model(sample).p)
        wider = bound + np.abs(want) * (shortfall + 4 * FLOAT16.bits.roundoff)
        yield cause, Expected(np.where(lost, sample.got, want), wider)


def usual_stall(sample: Sample) -> Guesses:
    norm = half_sum(powers(sample), halves_of(sample)[0], 1) ** (1 / _model(sample).p)
    yield Cause(HALF_ACCUMULATION, ""), sample.expect(measures=sample.measures._replace(norm=norm))


def accumulated(sample: Sample) -> Guesses:
    p, (norm, noise) = _model(sample).p, sample.once(_implied_norms)
    # The norm may have been rounded before it was used.
    observed = Estimate(norm**p, p * norm**p * (noise / norm + sample.model.arithmetic.v / 2))
    for dtype in halves_of(sample) if sample.has_whole_rows else ():
        if found := like_half_sums(powers(sample), observed, dtype):
            yield found.cause(powers_name(p)), _divided(sample, norm)


def _implied_norms(sample: Sample) -> Estimate:
    """The divisor of each row, by least squares."""
    a, got = sample.model.arithmetic, sample.got
    weights = (got / (a.v * np.abs(got) + a.tiny)) ** 2
    weight = row_sum(weights)
    norm = row_sum(np.where(got == 0, 0, sample.x / got) * weights) / weight
    return Estimate(norm, norm * weight**-0.5)


def _divided(sample: Sample, divisor: HostArray) -> Expected:
    model = replace(_model(sample), eps=0.0, keeps_zeros=False)
    return sample.expect(model, measures=sample.measures._replace(norm=divisor))


def _tiny(eps: float, at: Elements) -> HostArray:
    least = 8 * at.dtype.bits.smallest
    norms = at.by_row(1e-3, eps / 2, 1e-5, 1e-7, 0.0, 4 * eps, 1e-9)
    return np.where(norms > 0, np.maximum(norms / math.sqrt(at.width), least), 0) * at.noise


def _model(sample: Sample) -> NormalizeModel:
    assert isinstance(sample.model, NormalizeModel)
    return sample.model
