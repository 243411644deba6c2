"""`wrong-temperature`: the logits were multiplied by something other than the scale."""

import math
from dataclasses import replace

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.softmax.check.model import SoftmaxGradientModel, SoftmaxModel
from tensorop_cli.ops.softmax.check.totals import exponents, logarithms, model_of, with_totals

_LN_2 = math.log(2)
_TO_BASE_2 = "multiply by log2(e) before exp2"


def usual_temperatures(sample: Sample) -> Guesses:
    """For softmax and for its gradient."""
    assert isinstance(sample.model, SoftmaxModel | SoftmaxGradientModel)
    scale = sample.model.scale
    slips = {
        scale * _LN_2: ("as exp2 without log2(e) does", _TO_BASE_2),
        scale / _LN_2: ("as a factor of log2(e) that no exp2 undoes does", "leave log2(e) out"),
        scale * scale: ("the scale applied twice", "apply the scale once"),
        1 / (scale or 1): ("the scale's reciprocal", "multiply by the scale, and do not divide"),
        1.0: ("the scale left out", f"multiply by {scale:g}"),
    }
    for other, (how, fix) in slips.items():
        if other != scale and math.isfinite(other):
            yield _cause(scale, other, f": {how}", fix), _with_scale(sample, other)


def in_base_two(sample: Sample) -> Guesses:
    """Slips that only logsoftmax can make, since it takes a logarithm too."""
    model = model_of(sample)
    if not model.log:
        return
    other = model.scale * _LN_2
    value, bound, _ = _with_scale(sample, other)
    how, fix = ", and are logarithms to base 2", f"{_TO_BASE_2}, and log2's result by ln(2)"
    yield _cause(model.scale, other, how, fix), Expected(value / _LN_2, bound / _LN_2)
    cause = _cause(model.scale, other, ", in the sums only", _TO_BASE_2)
    yield cause, with_totals(sample, row_sum(np.exp2(sample.once(exponents))))


def fitted_temperature(sample: Sample) -> Guesses:
    """Within a row, the logarithms of the probabilities rise with x by the scale."""
    logs, weights = sample.once(logarithms)
    x = np.where(weights > 0, sample.x, 0)
    x, logs = (
        each - np.nan_to_num(row_sum(each * weights) / row_sum(weights)) for each in (x, logs)
    )
    slope, scale = (
        float(np.sum(x * logs * weights) / np.sum(x * x * weights)),
        model_of(sample).scale,
    )
    if not math.isfinite(slope):
        return
    for other, freedom in (
        (float(f"{slope:.2g}"), Freedom.ONE_NUMBER),
        (slope, Freedom.ANY_NUMBER),
    ):
        fix = f"multiply the logits by {scale:g}, or pass --scale {other:.6g} if that is meant"
        yield _cause(scale, other, "", fix)._replace(freedom=freedom), _with_scale(sample, other)


def _cause(scale: float, other: float, how: str, fix: str) -> Cause:
    evidence = f"the values fit a scale of {other:.6g}, not {scale:g}{how}"
    return Cause("wrong-temperature", evidence, fix, Freedom.ROUND_NUMBER, {"scale": other})


def _with_scale(sample: Sample, scale: float) -> Expected:
    assert isinstance(sample.model, SoftmaxModel | SoftmaxGradientModel)
    model = replace(sample.model, scale=scale)
    if isinstance(model, SoftmaxGradientModel):
        # The gradient is a multiple of the right one, and so may its errors be.
        value, bound, _ = sample.expect(model)
        return Expected(
            value, np.fmax(bound, sample.right.bound * abs(scale / (sample.model.scale or 1)))
        )
    return sample.expect(model, measures=sample.measure(sample.arrays, model))
