"""Kernels that find other statistics.

Each is written in terms of the right mean and variance, so it can be tried on a part of each row.
"""

from dataclasses import replace

import numpy as np

from tensorop_cli.check.diagnosis.coverage import BLOCK_SIZES
from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.diagnosis.half_sums import HALF_ACCUMULATION, halves_of
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.text import format_share
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    expect_with,
    implied_statistics,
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


def undivided_mean(sample: Sample) -> Guesses:
    """Such a mean swamps x, so the sums cannot be recovered from the output."""
    m, eps = sample.measures, model_of(sample).eps
    n, fix = m.width, f"divide by {m.width:,}, the number of values summed"
    about_sum = m.variance + (m.mean * (n - 1)) ** 2
    for which, variance in (
        ("sum of x is", about_sum),
        ("sums of x and squares are", about_sum * n),
    ):
        evidence = f"the {which} not divided at all"
        used = m.restated(m.mean * n, 1 / np.sqrt(variance + eps))
        moved = used.mean_error * n
        used = used._replace(mean_error=moved, rstd_error=m.rstd_error + moved)
        cause = Cause("wrong-count", evidence, fix, Freedom.ONE_NUMBER, {"count": 1})
        yield cause, expect_with(sample, used)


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
        centred = replace(model_of(sample), centred=True)
        cause = Cause(
            UNKNOWN,
            "the values are those of layernorm, which subtracts each row's mean",
            "leave the mean in, or check it as layernorm",
        )
        yield cause, expect_with(sample, sample.measure(sample.arrays, centred), centred)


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


def padding_counted(sample: Sample) -> Guesses:
    """Rows are padded to a block size as a whole, or along each of their last axes."""
    runs, n = sample.subject.rows.runs, sample.measures.width
    widths = {n // run * -(-run // block) * block for run in runs for block in BLOCK_SIZES}
    for width in sorted(width for width in widths if n < width <= max(16 * n, 1024)):
        yield from _padded(sample, width, Freedom.NONE)


def padding_estimated(sample: Sample) -> Guesses:
    """A padded width that is no usual multiple."""
    implied = sample.once(implied_statistics)
    m, ratios = sample.measures, []
    if implied.mean:
        ratios.append(np.sum(m.mean**2) / np.sum(m.mean * implied.mean.value))
    if implied.variance:
        ratios.append(np.median(m.variance / implied.variance.value))
    for width in {round(m.width * ratio) for ratio in ratios if 1 < ratio < 1024} - {m.width}:
        yield from _padded(
            sample,
            width,
            Freedom.ROUND_NUMBER if _is_padding(m.width, width) else Freedom.EVERY_ROW,
        )


def _is_padding(width: int, padded: int) -> bool:
    """No kernel pads a row to over twice its length, unless to a power of two."""
    return padded % 64 == 0 and (padded <= 2 * max(width, 192) or padded.bit_count() == 1)


def _padded(sample: Sample, width: int, freedom: Freedom) -> Guesses:
    m, n = sample.measures, sample.measures.width
    zeros, mean = width - n, m.mean * n / width
    own_squares = n * (m.variance + (m.mean - mean) ** 2)

    def found(how: str, fix: str) -> Cause:
        evidence = f"the statistics fit rows of {n:,} padded to {width:,} with zeros{how}"
        return Cause("padding-counted", evidence, fix, freedom, {"padded_width": width})

    divide, mask = f"divide by {n:,}", "mask the padding after subtracting the mean"
    if not model_of(sample).centred:
        yield found("", divide), expect_statistics(sample, None, own_squares / width)
        return
    variants = (
        (found("", f"{divide}, and {mask}"), mean, (own_squares + zeros * mean**2) / width),
        (found(", which count in the divisor", divide), mean, own_squares / width),
        (
            found(", each of which adds mean^2 to the squares", mask),
            None,
            m.variance + zeros * m.mean**2 / n,
        ),
        (found(", in the variance's divisor", divide), None, m.variance * n / width),
        (
            found(", in the variance only", f"{divide}, and {mask}"),
            None,
            (n * m.variance + zeros * m.mean**2) / width,
        ),
    )
    for cause, shifted, variance in variants:
        yield cause, expect_statistics(sample, shifted, variance)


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
            cause = Cause(UNKNOWN, "rstd holds sqrt(variance + eps)", "store its reciprocal")
            yield cause, sample.expect(measures=m.restated(None, 1 / m.rstd))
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
