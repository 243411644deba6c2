"""`wrong-temperature`: the logits were multiplied by something other than the scale."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.constants import Constant
from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import least_squares
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.softmax.check.model import SoftmaxGradientModel, SoftmaxModel
from tensorop_cli.ops.softmax.check.totals import exponents, logarithms, model_of, with_totals

_LN_2 = math.log(2)
_TO_BASE_2 = "multiply by log2(e) before exp2"


def usual_temperatures(sample: Sample) -> Guesses:
    """For softmax and for its gradient."""
    return _scale(sample).guesses()


def in_base_two(sample: Sample) -> Guesses:
    """Slips that only logsoftmax can make, since it takes a logarithm too."""
    other = model_of(sample).scale * _LN_2
    cause, (value, bound, _) = _scale(sample).cause(other), _with_scale(sample, other)
    evidence, fix = f"{cause.evidence}; they are in base 2", f"{_TO_BASE_2}, and log2 by ln(2)"
    yield cause._replace(evidence=evidence, fix=fix), Expected(value / _LN_2, bound / _LN_2)
    cause = cause._replace(evidence=f"{cause.evidence}, in the sums only")
    yield cause, with_totals(sample, row_sum(np.exp2(sample.once(exponents))))


def fitted_temperature(sample: Sample) -> Guesses:
    """Within a row, the logarithms of the probabilities rise with x by the scale."""
    logs, weights = sample.once(logarithms)
    x = sample.x - np.where(weights > 0, sample.x, -np.inf).max(axis=1, keepdims=True)
    slopes, _ = least_squares(logs, [x, np.ones_like(x)], np.sqrt(weights), least_scatter=0.3)
    return _scale(sample).fitted(sample, slopes)


def _scale(sample: Sample) -> Constant:
    assert isinstance(sample.model, SoftmaxModel | SoftmaxGradientModel)
    scale = sample.model.scale
    slips = {
        scale * _LN_2: ("as from exp2 without log2(e)", _TO_BASE_2),
        scale / _LN_2: ("as from a factor of log2(e) and no exp2", "leave log2(e) out"),
        scale * scale: ("the scale applied twice", "apply the scale once"),
        1 / (scale or 1): ("the scale's reciprocal", "multiply by the scale, and do not divide"),
        1.0: ("the scale left out", f"multiply by {scale:g}"),
    }
    usual = {other: f": {how}" for other, (how, _) in slips.items() if math.isfinite(other)}
    fixes = {other: fix for other, (_, fix) in slips.items()}
    expect = partial(_with_scale, sample)
    return Constant("wrong-temperature", "scale", scale, expect, usual, "scale", fixes=fixes)


def _with_scale(sample: Sample, scale: float) -> Expected:
    if not isinstance(model := sample.model, SoftmaxGradientModel):
        return sample.expect_as(scale=scale)
    value, bound, _ = sample.expect(replace(model, scale=scale))
    # The gradient is a multiple of the right one, and so may its errors be.
    return Expected(value, np.fmax(bound, sample.right.bound * abs(scale / (model.scale or 1))))
