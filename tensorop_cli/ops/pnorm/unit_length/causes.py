"""The faults that a kernel of normalize can have."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.constants import epsilon
from tensorop_cli.check.diagnosis.faults import Fault, Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import Aim, Elements
from tensorop_cli.check.regression import Estimate, Term, Terms
from tensorop_cli.check.results import Cause
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic, row_sum
from tensorop_cli.core.dtypes import DType
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.pnorm import formulas
from tensorop_cli.ops.pnorm.causes import PowersCheck
from tensorop_cli.ops.pnorm.unit_length.model import NormalizeModel
from tensorop_cli.ops.pnorm.unit_length.passes import Normalize
from tensorop_cli.tensors.tensor import HostArray

_Divisor = Callable[[HostArray, float], HostArray]
_USES_OF_EPS: dict[str, tuple[_Divisor, int, bool]] = {
    "max(norm, eps)": (np.maximum, 1, False),
    "(norm + eps)": (np.add, 1, True),
    "sqrt(norm^2 + eps)": (lambda norm, eps: np.sqrt(norm**2 + eps), 2, True),
    "sqrt(max(norm^2, eps))": (lambda norm, eps: np.maximum(norm, math.sqrt(eps)), 2, False),
}
"""Each with the power of the norm that eps meets, and whether it is added to that."""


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
    yield Cause("eps-value", ""), _with_eps(sample, np.maximum, other)


def other_eps(sample: Sample) -> Guesses:
    own, norm, used = _model(sample).eps, sample.measures.norm, sample.once(_implied_norms)
    for words, (divisor, power, is_added) in _USES_OF_EPS.items():
        # A floor shows only in the rows that it raised.
        shows = is_added | sample.bad.any(axis=1, keepdims=True)
        noise = np.where(shows, power * used.noise * used.value ** (power - 1), np.inf)
        implied = Estimate(used.value**power - is_added * norm**power, noise)
        eps = epsilon("eps", math.nan, partial(_with_eps, sample, divisor))
        for cause, expected in eps.fitted(sample, implied):
            value, right = cause.figures["estimate"], f"max(norm, {own:g})"
            evidence = f"the values fit x / {words} with eps = {value:.3g}, not x / {right}"
            yield cause._replace(evidence=evidence, fix=f"divide by {right}, in float32"), expected


def _with_eps(sample: Sample, divisor: _Divisor, eps: float) -> Expected:
    return _divided(sample, divisor(sample.measures.norm, eps))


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
