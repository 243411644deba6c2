"""`half-accumulation` in a normalisation's sums."""

import math

import numpy as np

from tensorop_cli.check.diagnosis.faults import TIE, Guesses
from tensorop_cli.check.diagnosis.half_sums import (
    HALF_ACCUMULATION,
    SUM_IN_FLOAT32,
    half_sum,
    halves_of,
    lane_counts,
    like_half_sums,
)
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Estimate
from tensorop_cli.check.results import Cause, Freedom, Stage
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.text import format_share
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    implied_statistics,
    model_of,
)
from tensorop_cli.tensors.tensor import HostArray


def typical_accumulation(sample: Sample) -> Guesses:
    """From left to right, in one accumulator."""
    cause, dtype, model = Cause(HALF_ACCUMULATION, ""), halves_of(sample)[0], sample.model
    if model.reach == "channel":
        yield cause, sample.right._replace(value=half_sum(sample.channel_terms(), dtype, 1))
    elif "rstd" in sample.arrays:
        yield cause, _gradient_sums(sample, dtype, 1)
    else:
        yield cause, _statistics(sample, dtype, 1)


def rounded_mean(sample: Sample) -> Guesses:
    m = sample.measures
    for dtype in halves_of(sample) if model_of(sample).centred else ():
        mean = dtype.rounded(m.mean)
        shift = format_share(float(np.nan_to_num(np.abs(mean - m.mean) * m.rstd).max()))
        evidence = f"the values fit a mean rounded to {dtype}, off by up to {shift} of the spread"
        cause = Cause(
            HALF_ACCUMULATION, evidence, "keep the mean in float32 until it has been subtracted"
        )
        for variance in (m.variance, m.variance + (mean - m.mean) ** 2):
            yield cause, expect_statistics(sample, mean, variance)


def accumulated_statistics(sample: Sample) -> Guesses:
    implied = sample.once(implied_statistics)
    model, m, x = model_of(sample), sample.measures, sample.x
    if not sample.has_whole_rows:
        return
    # Simulating sums is slow, so it waits until the statistics alone are known to be at fault.
    free = sample.misfit(
        expect_statistics(
            sample, implied.mean and implied.mean.value, implied.variance and implied.variance.value
        )
    )
    if not free or free * TIE >= sample.best_fixed_score:
        return
    n, mean, variance = m.width, *implied
    for dtype in halves_of(sample):
        found, shifted = None, None
        if mean and not _within(mean, m.mean, m.mean_error / m.rstd):
            if not (found := like_half_sums(x, Estimate(mean.value * n, mean.noise * n), dtype)):
                continue
            shifted = mean.value
        centre = m.mean if shifted is None else shifted
        if variance is None:
            if found:
                yield found.cause("x"), expect_statistics(sample, shifted, None)
            continue
        allowed = 2 * m.rstd_error / m.rstd**2
        about_centre = m.variance + (m.mean - centre) ** 2
        if found and any(_within(variance, each, allowed) for each in (m.variance, about_centre)):
            yield found.cause("x"), expect_statistics(sample, shifted, variance.value)
            continue
        # The squares were taken about the mean, or about 0 in a single pass.
        for origin in (centre, 0.0) if model.centred else (0.0,):
            observed = Estimate((variance.value + (centre - origin) ** 2) * n, variance.noise * n)
            if squares := like_half_sums((x - origin) ** 2, observed, dtype):
                yield squares.cause("squares"), expect_statistics(sample, shifted, variance.value)
                break


def accumulated_gradients(sample: Sample) -> Guesses:
    """Gradients say too little of the sums behind them, so only a simulated order can match."""
    if sample.best_fixed_score < math.inf:
        return
    if sample.model.reach == "channel":
        observed = Estimate(sample.got, sample.model.arithmetic.v * np.abs(sample.got) / 2)
        for dtype in halves_of(sample):
            if found := like_half_sums(sample.channel_terms(), observed, dtype):
                yield (
                    found.cause("each channel")._replace(stage="accumulation"),
                    sample.right._replace(value=sample.got),
                )
    elif sample.has_whole_rows:
        stage: Stage = "gradient" if "rstd" in sample.arrays else "statistics"
        simulate = _gradient_sums if "rstd" in sample.arrays else _statistics
        for dtype in halves_of(sample):
            for lanes in lane_counts(sample.measures.width):
                way = "one accumulator" if lanes == 1 else f"{lanes:,} accumulators"
                evidence = f"the values fit sums over each row kept in {dtype}, in {way}"
                yield (
                    Cause(
                        HALF_ACCUMULATION,
                        evidence,
                        SUM_IN_FLOAT32,
                        Freedom.ROUND_NUMBER,
                        stage=stage,
                    ),
                    simulate(sample, dtype, lanes),
                )


def _statistics(sample: Sample, dtype: DType, lanes: int) -> Expected:
    x = sample.x
    mean = half_sum(x, dtype, lanes) / x.shape[1] if model_of(sample).centred else None
    squares = x**2 if mean is None else (x - mean) ** 2
    return expect_statistics(sample, mean, half_sum(squares, dtype, lanes) / x.shape[1])


def _gradient_sums(sample: Sample, dtype: DType, lanes: int) -> Expected:
    m, g = sample.measures, sample.arrays["dy"] * sample.arrays.get("weight", 1.0)
    g_mean, gh_mean = (
        half_sum(t, dtype, lanes) / g.shape[1] for t in (g, g * m.normalised(sample.x))
    )
    return sample.expect(
        measures=m._replace(g_mean=g_mean * model_of(sample).centred, gh_mean=gh_mean)
    )


def _within(estimate: Estimate, value: HostArray, allowed: HostArray) -> bool:
    return not (np.abs(estimate.value - value) > allowed + 5 * estimate.noise).any()
