"""Kernels that find other statistics.

Each is written in terms of the right mean and variance, so it can be tried on a part of each row.
"""

from dataclasses import replace

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.diagnosis.half_sums import HALF_ACCUMULATION, halves_of
from tensorop_cli.check.diagnosis.padding import padded_widths
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.core.text import format_share
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    expect_with,
    model_of,
)


def eps_outside_sqrt(sample: Sample) -> Guesses:
    m, eps = sample.measures, model_of(sample).eps
    cause = Cause(
        "eps-outside-sqrt",
        f"the values fit a division by sqrt(variance) + {eps:g}",
        "add eps before taking the root: sqrt(variance + eps)",
    )
    yield cause, expect_with(sample, m.restated(None, 1 / (m.spread + eps)))
    # PyTorch's `x.std() + eps` has two faults, so it is tried only where n - 1 alone does not fit.
    for _, unbiased in unbiased_variance(sample):
        if sample.excess(unbiased).max() > FIT:
            evidence = f"{cause.evidence}, with the variance divided by n - 1"
            both = cause._replace(evidence=evidence, fix=f"{cause.fix}; and divide by n")
            spread = m.spread * (m.width / (m.width - 1)) ** 0.5
            yield both, expect_with(sample, m.restated(None, 1 / (spread + eps)))


def undivided_mean(sample: Sample) -> Guesses:
    """Such a mean swamps x, so the sums cannot be recovered from the output."""
    n = sample.measures.width
    for which, count in (("sum of x is", n), ("sums of x and squares are", 1)):
        evidence, fix = f"the {which} not divided at all", f"divide by {n:,}"
        cause = Cause("wrong-count", evidence, fix, Freedom.ONE_NUMBER, {"count": 1})
        yield cause, _divided_by(sample, 1, count)


def padded_divisors(sample: Sample) -> Guesses:
    """The squares are about a mean that rstd and dweight do not show."""
    n, is_needed = sample.measures.width, sample.model.reach != "element" or not sample.bad.any()
    for width in padded_widths(sample) if is_needed and model_of(sample).centred else ():
        evidence = f"the sums of rows of {n:,} are divided by the padded width, {width:,}"
        cause = Cause("padding-counted", evidence, f"divide by {n:,}")
        yield cause._replace(figures={"padded_width": width}), _divided_by(sample, width, width)


def _divided_by(sample: Sample, of_x: int, of_squares: int) -> Expected:
    m, n = sample.measures, sample.measures.width
    variance = (m.variance + (m.mean * (n / of_x - 1)) ** 2) * n / of_squares
    used = m.restated(m.mean * n / of_x, 1 / np.sqrt(variance + model_of(sample).eps))
    moved = used.mean_error * n / of_x
    return expect_with(sample, used._replace(mean_error=moved, rstd_error=m.rstd_error + moved))


def unbiased_variance(sample: Sample) -> Guesses:
    m = sample.measures
    if (n := m.width) > 1:
        cause = Cause(
            "unbiased-variance",
            f"the values fit a variance divided by {n - 1:,}, not {n:,}, which makes it "
            f"{format_share(1 / (n - 1))} too large",
            "divide by n, not n - 1 (in torch.var, correction=0)",
        )
        yield cause, expect_statistics(sample, None, m.variance * n / (n - 1))


def mean_subtracted(sample: Sample) -> Guesses:
    if sample.has_whole_rows:
        cause = Cause(
            UNKNOWN,
            "the values are those of layernorm, which subtracts each row's mean",
            "leave the mean in, or check it as layernorm",
        )
        yield cause, sample.expect_as(centred=True)


def mean_not_subtracted(sample: Sample) -> Guesses:
    model, m, saved = model_of(sample), sample.measures, "rstd" in sample.arrays

    def found(evidence: str, fix: str = "subtract the mean, or check it as rmsnorm") -> Cause:
        return Cause("mean-not-subtracted", evidence, fix)

    plain, zero = replace(model, centred=False), np.zeros_like(m.mean)
    rms = m.restated(zero, m.rstd if saved else 1 / np.sqrt(m.variance + m.mean**2 + model.eps))
    rms = rms._replace(spread=np.hypot(m.spread, m.mean))
    yield found("the values are those of RMSNorm"), expect_with(sample, rms, plain)
    if "bias" in sample.arrays:
        arrays = {name: each for name, each in sample.arrays.items() if name != "bias"}
        yield (
            found("the values are those of RMSNorm, with no bias"),
            expect_with(sample, rms, plain, arrays),
        )
    uncentred = found("the values fit x * rstd, with the right variance", "use (x - mean) * rstd")
    yield uncentred, expect_with(sample, m.restated(zero, m.rstd))
    raw = found("the values fit a variance of E[x^2]", "subtract the mean before squaring")
    yield raw, expect_statistics(sample, None, m.variance + m.mean**2)
    if model.output == "dx":
        missing = found(
            "dx lacks its term mean(dy * weight)", "subtract it, as the forward pass centres x"
        )
        yield missing._replace(stage="gradient"), expect_with(sample, m, plain)


def rstd_is_variance(sample: Sample) -> Guesses:
    model, m = model_of(sample), sample.measures
    other = replace(model, rstd_holds_variance=not model.rstd_holds_variance)
    like = ", or pass --like megengine" if sample.origin.channel_axis is not None else ""

    def found(evidence: str, fix: str) -> Cause:
        if model.rstd_holds_variance:
            evidence = "the kernel's rstd is 1 / sqrt(variance + eps), not MegEngine's variance"
            fix = "leave out --like megengine"
        return Cause("rstd-is-variance", evidence, fix)

    if model.output == "rstd":
        fix = f"store 1 / sqrt(variance + eps){like}"
        yield found("rstd holds the variance, as in MegEngine", fix), sample.expect(other)
        if not model.rstd_holds_variance:
            total = m._replace(spread=1 / m.rstd)
            yield found("rstd holds variance + eps", fix), sample.expect(other, measures=total)
    elif "rstd" in sample.arrays:
        saved = sample.arrays["rstd"]
        rstd = saved if model.rstd_holds_variance else 1 / np.sqrt(saved + model.eps)
        cause = found(
            "the kernel read the saved rstd as a variance, as MegEngine does",
            f"use it as 1 / sqrt(variance + eps){like}",
        )
        yield cause, expect_with(sample, m.restated(None, rstd))


def rounded_mean(sample: Sample) -> Guesses:
    m, fix = sample.measures, "keep the mean in float32 until it has been subtracted"
    for dtype in halves_of(sample):
        mean = dtype.rounded(m.mean)
        shift = format_share(float(np.nan_to_num(np.abs(mean - m.mean) * m.rstd).max()))
        evidence = f"the values fit a mean rounded to {dtype}, off by up to {shift} of the spread"
        for variance in (m.variance, m.variance + (mean - m.mean) ** 2):
            yield Cause(HALF_ACCUMULATION, evidence, fix), expect_statistics(sample, mean, variance)
