"""The faults that a kernel of normalize can have."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.faults import Fault, Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import Aim, Elements
from tensorop_cli.check.regression import Estimate, Term, Terms
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic, row_sum
from tensorop_cli.core.dtypes import DType
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.pnorm import formulas
from tensorop_cli.ops.pnorm.causes import (
    PowersCheck,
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


class NormalizeCheck(PowersCheck):
    def __init__(self, op: Normalize) -> None:
        super().__init__(op.norm)
        self._op = op

    def model(self, output: str, dtype: DType) -> NormalizeModel:
        norm, eps, keeps_zeros = self._op
        return NormalizeModel(
            arithmetic=Arithmetic(dtype), norm=norm, eps=eps, keeps_zeros=keeps_zeros
        )

    def faults(self, subject: Subject) -> list[Fault]:
        tiny = Aim("tiny", "eps: the norm is near it", partial(_tiny, self._op.eps))
        eps = Fault("eps-value", "statistics", fitted=(other_eps,), usual=nearby_eps, aims=(tiny,))
        return [eps, *super().faults(subject)]

    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        if operands := self.operands(sample):
            yield NamedFormula(formulas.normalize, operands | {"eps": self._op.eps})

    def row_terms(self, sample: Sample) -> Terms:
        return Terms("statistics", [Term("factor 1 / norm", sample.right.value)])

    def implied_norms(self, sample: Sample) -> Estimate:
        """The norm may have been rounded before it was used."""
        norms, noise = sample.once(_implied_norms)
        return Estimate(norms, noise + norms * sample.model.arithmetic.v / 2)

    def with_norms(self, sample: Sample, norms: HostArray) -> Expected:
        return _divided(sample, norms)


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
