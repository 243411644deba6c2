"""`half-overflow` in a normalisation."""

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.diagnosis.overflow import (
    HALF_LARGEST,
    SATURATED,
    Quantity,
    overflow_cause,
    stall_share,
)
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.core.dtypes import FLOAT16, coarser
from tensorop_cli.core.text import format_share
from tensorop_cli.ops.normalise.check.model import NormaliseModel
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    implied_statistics,
    model_of,
)
from tensorop_cli.tensors.tensor import HostArray


def typical_overflow(sample: Sample) -> Guesses:
    """An infinite variance, or one that saturates, and no other error."""
    m = sample.measures
    for quantity in _of_a_normalisation(sample):
        if (lost := quantity.size > HALF_LARGEST).any():
            cause = quantity.cause(sample, lost, "has an rstd of 0")
            expected = expect_statistics(sample, None, np.where(lost, np.inf, m.variance))
            yield cause._replace(freedom=Freedom.ONE_NUMBER), expected
    if (m.width * m.variance > HALF_LARGEST).any():
        squares = np.minimum((sample.x - m.mean) ** 2, HALF_LARGEST).mean(axis=1, keepdims=True)
        held = {
            "a sum of squares": np.minimum(m.variance, HALF_LARGEST / m.width),
            "squares": squares,
        }
        for what, variance in held.items():
            cause = Cause("half-overflow", SATURATED.format(what), "square and sum in float32")
            yield cause, expect_statistics(sample, None, variance, _in_float16(sample))


def half_overflow(sample: Sample) -> Guesses:
    implied = sample.once(implied_statistics)
    model, m, got = model_of(sample), sample.measures, sample.got
    if model.reach == "channel":
        return
    emptied = expect_statistics(sample, None, np.full_like(m.variance, np.inf))
    blank = (sample.excess(emptied) <= FIT) & (model.output != "mean")
    wrong = np.any(sample.bad, axis=1, keepdims=True)
    lost: HostArray = wrong & (blank | ~np.isfinite(got)).all(axis=1, keepdims=True)
    blank_is = "equals the bias" if "bias" in sample.arrays and model.output == "y" else "is 0"
    cause = overflow_cause(sample, lost, _of_a_normalisation(sample), blank_is)
    if cause is None:
        return
    # The rows that did not overflow still went through float16.
    reach, mean, variance = stall_share(m.width), None, None
    if implied.mean:
        shift = reach * np.hypot(m.mean, m.spread)
        mean = np.clip(implied.mean.value, m.mean - shift, m.mean + shift)
    if implied.variance:
        most = (m.variance + m.mean**2 * reach) * (1 + reach)
        variance = np.clip(implied.variance.value, m.variance * (1 - reach), most)
        if (others := wrong & ~lost).any():
            off = format_share(float(np.abs(variance / m.variance - 1)[others].max()))
            evidence = f"{cause.evidence}; other rows' variances are off by up to {off}"
            cause = cause._replace(evidence=evidence, freedom=Freedom.RANGE_OF_OVERFLOW)
    expected = expect_statistics(sample, mean, variance, _in_float16(sample))
    yield cause, expected._replace(value=np.where(lost, got, expected.value))


def _of_a_normalisation(sample: Sample) -> list[Quantity]:
    m = sample.measures
    total = Quantity(np.abs(m.mean) * m.width, "values")
    if model_of(sample).output == "mean":
        return [total]
    return [
        Quantity(np.maximum(m.high - m.mean, m.mean - m.low) ** 2, "square", m.mean),
        Quantity(np.maximum(m.high, -m.low) ** 2, "square", 0.0),
        Quantity(m.width * m.variance, "squares"),
        Quantity(m.width * (m.variance + m.mean**2), "squares"),
        total,
    ]


def _in_float16(sample: Sample) -> NormaliseModel:
    model = model_of(sample)
    return model.held_to(coarser(model.arithmetic.dtype, FLOAT16) or FLOAT16)
