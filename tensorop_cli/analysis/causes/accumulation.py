"""`half-accumulation`: sums kept in half precision.

Their error depends on the order of the additions, which is unknown. So sums are simulated in
several orders, and the kernel's must err as one of those does: as much, and the same way.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Origin
from tensorop_cli.analysis.causes.cause import Cause, Freedom, Guesses
from tensorop_cli.analysis.causes.statistics import (
    Estimate,
    Implied,
    expect_statistics,
    model_of,
)
from tensorop_cli.analysis.model import Expected
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import HALVES, PRECISIONS, rounded
from tensorop_cli.analysis.sample import Sample
from tensorop_cli.analysis.sums import half_sum, row_sum
from tensorop_cli.analysis.wording import format_share
from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.store.tensor import HostArray

_ID, _FIX = (
    "half-accumulation",
    "convert to float32 first, accumulate in it, and round once at the end",
)


class _Likeness(NamedTuple):
    """`errors` are those of the kernel's sums, as shares of the running sums' size."""

    errors: HostArray
    terms: int
    dtype: DType
    exact: bool
    """The sums are those of one simulated order, to within rounding."""

    def cause(self, what: str) -> Cause:
        least, most = (format_share(float(f(np.abs(self.errors)))) for f in (np.min, np.max))
        extent = most if least == most else f"{least} to {most}"
        how = f"fall {extent} short" if (self.errors < 0).all() else f"are off by up to {most}"
        like = "as" if self.exact else "about as"
        evidence = (
            f"the sums of {what} {how}, {like} sums of {self.terms:,} terms do in {self.dtype}"
        )
        return Cause(_ID, evidence, _FIX, Freedom.ROUND_NUMBER if self.exact else Freedom.EVERY_ROW)


def typical_accumulation(sample: Sample, origin: Origin) -> Guesses:
    """From left to right, in one accumulator."""
    cause, dtype, model = Cause(_ID, ""), _halves(sample)[0], sample.model
    if isinstance(model, PNorm):
        yield (
            cause,
            sample.right._replace(value=half_sum(_powers(sample), dtype, 1) ** (1 / model.p)),
        )
    elif model.reach == "channel":
        yield cause, sample.right._replace(value=half_sum(sample.channel_terms(), dtype, 1))
    elif "rstd" in sample.arrays:
        yield cause, _gradient_sums(sample, dtype, 1)
    else:
        yield cause, _statistics(sample, dtype, 1)


def rounded_mean(sample: Sample, origin: Origin) -> Guesses:
    m = sample.measures
    for dtype in _halves(sample) if model_of(sample).centred else ():
        mean = rounded(m.mean, dtype)
        shift = format_share(float(np.nan_to_num(np.abs(mean - m.mean) * m.rstd).max()))
        evidence = f"the values fit a mean rounded to {dtype}, off by up to {shift} of the spread"
        cause = Cause(_ID, evidence, "keep the mean in float32 until it has been subtracted")
        for variance in (m.variance, m.variance + (mean - m.mean) ** 2):
            yield cause, expect_statistics(sample, mean, variance)


def accumulated_statistics(sample: Sample, implied: Implied) -> Guesses:
    model, m, x = model_of(sample), sample.measures, sample.x
    if not sample.has_whole_rows:
        return
    n, mean, variance = m.width, *implied
    for dtype in _halves(sample):
        found, shifted = None, None
        if mean and not _within(mean, m.mean, m.mean_error / m.rstd):
            if not (found := _like_half_sums(x, Estimate(mean.value * n, mean.noise * n), dtype)):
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
            if squares := _like_half_sums((x - origin) ** 2, observed, dtype):
                yield squares.cause("squares"), expect_statistics(sample, shifted, variance.value)
                break


def accumulated_gradients(sample: Sample) -> Guesses:
    """Gradients say too little of the sums behind them, so only a simulated order can match."""
    if sample.model.reach == "channel":
        observed = Estimate(sample.got, sample.right.bound / 16)
        for dtype in _halves(sample):
            if found := _like_half_sums(sample.channel_terms(), observed, dtype):
                yield found.cause("each channel"), sample.right._replace(value=sample.got)
    elif sample.has_whole_rows:
        simulate = _gradient_sums if "rstd" in sample.arrays else _statistics
        for dtype in _halves(sample):
            for lanes in _lanes(sample.measures.width):
                way = "one accumulator" if lanes == 1 else f"{lanes:,} accumulators"
                evidence = f"the values fit sums over each row kept in {dtype}, in {way}"
                yield (
                    Cause(_ID, evidence, _FIX, Freedom.ROUND_NUMBER),
                    simulate(sample, dtype, lanes),
                )


def accumulated_norm(sample: Sample) -> Guesses:
    model = sample.model
    assert isinstance(model, PNorm)
    total = sample.got**model.p
    observed = Estimate(total, total * abs(model.p) * model.arithmetic.v / 2)
    for dtype in _halves(sample) if sample.has_whole_rows else ():
        if found := _like_half_sums(_powers(sample), observed, dtype):
            what = "squares" if model.p == 2 else "magnitudes" if model.p == 1 else "powers"
            yield found.cause(what), sample.right._replace(value=sample.got)


def _like_half_sums(terms: HostArray, observed: Estimate, dtype: DType) -> _Likeness | None:
    total, size, v = row_sum(terms), row_sum(np.abs(terms)), PRECISIONS[dtype].roundoff
    usable = (np.isfinite(size) & (size > 0)).ravel()
    usable &= ~(np.isinf(observed.noise) & np.isfinite(observed.value)).ravel()
    if not usable.any() or not np.isfinite(observed.value[usable]).all():
        return None
    terms, total, size = terms[usable], total[usable], size[usable]
    errors, noise = (observed.value[usable] - total) / size, observed.noise[usable] / size
    # How large the running sums get: signed terms mostly cancel.
    running = np.minimum(1, (np.abs(total) + np.sqrt(row_sum(terms**2))) / size)
    last_roundings = 5 * v * running + 3 * noise
    # Errors of the right size prove little alone. Half sums also stall, or are half values.
    stalls = len(terms) >= 8 and (errors < 0).all()
    has_marks = stalls or any(
        _are_values_of(dtype, observed.value[usable] / n, observed.noise[usable] / n)
        for n in (1, terms.shape[1])
    )
    likeness = None
    for lanes in _lanes(terms.shape[1]):
        simulated = (half_sum(terms, dtype, lanes) - total) / size
        gap, typical = np.abs(errors - simulated), np.median(np.abs(simulated))
        scatter = 1.5 * np.median(np.abs(simulated - np.median(simulated)))
        if len(terms) < 8:
            scatter = v * running * min(terms.shape[1] / lanes, 256) ** 0.5 / 4
        # Each row's error is the simulated one, far more closely than chance would have it.
        chance = np.median(np.abs(errors - (np.median(errors) if len(terms) > 2 else 0))) / 8
        if (gap <= last_roundings).all() and np.median(gap) < chance:
            return _Likeness(errors / running, terms.shape[1], dtype, len(terms) > 2)
        if (
            has_marks
            and np.mean(gap <= np.abs(simulated) / 2 + 5 * scatter + last_roundings) >= 0.85
            and (np.abs(errors) <= 3 * np.abs(simulated).max() + 5 * scatter + last_roundings).all()
            and np.median(np.abs(errors)) >= typical / 4
        ):
            likeness = _Likeness(errors / running, terms.shape[1], dtype, False)
    return likeness


def _are_values_of(dtype: DType, values: HostArray, noise: HostArray) -> bool:
    allowed = 5 * noise + 4 * PRECISIONS[FLOAT32].roundoff * np.abs(values)
    return bool(np.mean(np.abs(rounded(values, dtype) - values) <= allowed) >= 0.85)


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


def _powers(sample: Sample) -> HostArray:
    assert isinstance(sample.model, PNorm)
    return np.abs(sample.x) ** sample.model.p


def _halves(sample: Sample) -> tuple[DType, ...]:
    """A kernel that reads or writes one half dtype does not sum in the other."""
    assert isinstance(sample.model, Normalisation | PNorm)
    used = (sample.model.arithmetic.dtype, sample.subject.operands["x"].layout.dtype)
    return tuple(dtype for dtype in HALVES if dtype in used) or HALVES


def _lanes(terms: int) -> Iterator[int]:
    return (1 << power for power in range(terms.bit_length()))
