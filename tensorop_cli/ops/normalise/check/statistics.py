"""A normalisation's statistics as another kernel had them: supposed, or recovered from a dump."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import Quantity, RecoveredSum, Sums
from tensorop_cli.check.model import Expected, measured
from tensorop_cli.check.regression import Estimate, Recovered, Term, Terms, recover
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.normalise.check.model import RUNNING, Measures, NormaliseModel
from tensorop_cli.tensors.tensor import HostArray


class Implied(NamedTuple):
    """None where the output does not tell."""

    mean: Estimate | None
    variance: Estimate | None


def model_of(sample: Sample) -> NormaliseModel:
    assert isinstance(sample.model, NormaliseModel)
    return sample.model


def expect_with(
    sample: Sample,
    measures: Measures | None = None,
    model: NormaliseModel | None = None,
    arrays: Arrays | None = None,
) -> Expected:
    model, arrays = model or model_of(sample), arrays or sample.arrays
    summing = model.with_gradient_sums(measures or sample.measures)
    return sample.expect(model, arrays, measured(summing, arrays))


def expect_statistics(
    sample: Sample,
    mean: HostArray | None,
    variance: HostArray | None,
    model: NormaliseModel | None = None,
) -> Expected:
    """The output of a kernel that found this mean and variance. None keeps the true one."""
    model = model or model_of(sample)
    variance = sample.measures.variance if variance is None else variance
    measures = sample.measures.restated(mean, 1 / np.sqrt(variance + model.eps))
    return expect_with(sample, measures._replace(spread=np.sqrt(np.maximum(variance, 0))), model)


def implied_statistics(sample: Sample) -> Implied:
    """Errors in the statistics shift and stretch a whole row, so a line fitted to it finds them."""
    model, m, got = model_of(sample), sample.measures, sample.got
    rounding = model.arithmetic.v / 2
    if model.reach == "channel":
        return Implied(None, None)
    if model.output == "mean":
        return Implied(Estimate(got, rounding * np.abs(got)), None)
    if model.output == "rstd" and model.rstd_holds_variance:
        return Implied(None, Estimate(got, rounding * np.abs(got)))
    mean = None
    if model.output == "rstd":
        rstd, noise = got, np.full(got.shape, rounding)
    else:
        stretch, *others = sample.once(recovered).errors
        # A constant row has nothing to stretch.
        factor = 1 + np.where(np.isinf(stretch.noise), 0 * stretch.value, stretch.value)
        rstd, noise = m.rstd * factor, stretch.noise / np.abs(factor)
        if model.output == "y" and others:
            mean = Estimate(m.mean + others[0].value / factor, others[0].noise / np.abs(factor))
        elif len(others) == 2:
            # A wrong mean moves h, which looks like another constant term.
            along_h = (m.gh_mean + others[1].value) * m.rstd
            moved, doubt = (
                (others[0].value - stretch.value * m.g_mean) / along_h,
                others[0].noise / along_h,
            )
            mean = Estimate(
                m.mean - np.where(np.abs(moved) > 3 * np.abs(doubt), moved, 0), np.abs(doubt)
            )
    total = np.where(rstd >= 0, 1 / rstd**2, np.nan)
    return Implied(mean, Estimate(total - model.eps, 2 * total * np.hypot(noise, m.rstd_error / 8)))


def row_terms(sample: Sample) -> Terms:
    model, m, arrays = model_of(sample), sample.measures, sample.arrays
    h, weight = m.normalised(sample.x), arrays.get("weight", 1.0)
    if model.output == "y":
        terms = [Term("rstd", h * weight), Term("mean", -m.rstd * weight + 0 * h, 0.0)]
        return Terms("statistics", terms[: 1 + model.centred])
    if model.output == "sum":
        return Terms("addressing", [Term("scale", sample.right.value)])
    direct = arrays["dy"] * weight * m.rstd
    if model.frozen:
        return Terms("statistics", [Term("rstd", direct)])
    g = "dy * weight" if "weight" in arrays else "dy"
    terms = [Term(f"term {g}", direct), Term(f"term mean({g})", 0 * h - m.rstd, m.g_mean)]
    along_h = Term(f"term h * mean({g} * h)", -h * m.rstd, m.gh_mean)
    return Terms("gradient", [*terms[: 1 + model.centred], along_h])


def recovered(sample: Sample) -> Recovered:
    return recover(sample, row_terms(sample))


def recovered_sums(sample: Sample) -> Iterator[Sums]:
    model = model_of(sample)
    if model.output not in ("sum", *RUNNING):
        yield from _sums_of_statistics(sample)
    if model.needs_whole_rows:
        yield _sums_of_gradient(sample)


def follows_from(sample: Sample, other: Sample) -> bool:
    """Allows each row the largest errors that the other output shows in the statistics."""
    if model_of(other).output not in ("y", "dx", "rstd") or model_of(sample).output in (
        "dbias",
        "sum",
        "mean",
    ):
        return False
    (mean, variance), theirs, m = other.once(implied_statistics), other.measures, sample.measures
    assert variance is not None
    rstd_errors = np.abs(1 / np.sqrt(variance.value + model_of(other).eps) / theirs.rstd - 1)
    mean_errors = np.abs(mean.value - theirs.mean) * theirs.rstd if mean else 0 * rstd_errors
    of_rstd, of_mean = (
        float(np.nan_to_num(e, nan=np.inf).max()) for e in (rstd_errors, mean_errors)
    )
    if not of_rstd + of_mean < 1:
        return True
    loose = m._replace(rstd_error=m.rstd_error + 2 * of_rstd, mean_error=m.mean_error + 2 * of_mean)
    bias = (
        0
        if sample.bias_weights is None
        else np.nansum(sample.bias_weights * (sample.got - sample.right.value))
    )
    return bool(
        sample.excess(sample.expect(measures=loose)).max() <= FIT and abs(bias) <= 2 * of_rstd
    )


def may_overflow(sample: Sample) -> list[Quantity]:
    m = sample.measures
    total = Quantity(np.abs(m.mean) * m.width, "x")
    if model_of(sample).output == "mean":
        return [total]
    return [
        Quantity(np.maximum(m.high - m.mean, m.mean - m.low) ** 2, "square", m.mean),
        Quantity(np.maximum(m.high, -m.low) ** 2, "square", 0.0),
        Quantity(m.width * m.variance, "squares"),
        Quantity(m.width * (m.variance + m.mean**2), "squares"),
        total,
    ]


def _sums_of_statistics(sample: Sample) -> Iterator[Sums]:
    """The squares may have been taken about the right mean, the kernel's own, or 0."""
    model, m, x = model_of(sample), sample.measures, sample.x
    n, saved = m.width, "rstd" in sample.arrays
    has_mean = model.centred and (model.output != "dx" or model.needs_whole_rows)

    def mean() -> Estimate:
        return sample.once(implied_statistics).mean or Estimate(m.mean, 0 * m.mean)

    def squares(about_zero: bool) -> Estimate:
        unknown = Estimate(m.variance, np.full_like(m.variance, np.inf))
        variance, noise = sample.once(implied_statistics).variance or unknown
        if about_zero:
            own, doubt = mean()
            variance, noise = variance + own**2, np.hypot(noise, 2 * own * doubt)
        return Estimate(variance * n, noise * n)

    of_x = RecoveredSum(
        "x",
        m.mean + 0 * x if saved else x,
        m.mean * n,
        m.mean_error / m.rstd * n,
        lambda: Estimate(mean().value * n, mean().noise * n),
    )

    def about(centre: HostArray | float, is_zero: bool = False) -> Sums:
        def rebuilt(used: list[HostArray]) -> Expected:
            own = used[0] / n if has_mean else m.mean
            return expect_statistics(sample, own, used[-1] / n - own**2 * is_zero)

        right = 1 / m.rstd**2 - model.eps if saved else m.variance + (m.mean - centre) ** 2
        terms, allowed = right + 0 * x if saved else (x - centre) ** 2, 2 * m.rstd_error / m.rstd**2
        of_zero = {} if is_zero or not model.centred else {"mean^2": centre**2}
        found = partial(squares, is_zero)
        last = RecoveredSum("squares", terms, right * n, allowed * n, found, of_zero)
        sums = [*[of_x] * has_mean, last]
        return Sums("statistics", sums, rebuilt, are_added=not saved, may_be_padded=not saved)

    def as_mean(used: list[HostArray]) -> Expected:
        return expect_statistics(sample, used[0] / n, None)

    if model.output == "mean":
        yield Sums("statistics", [of_x], as_mean, may_be_padded=True)
        return
    yield about(m.mean)
    if model.centred and not saved:
        if mean().differs_from(m.mean, m.mean_error / m.rstd / 8).any():
            yield about(mean().value)
        yield about(0.0, True)


def _sums_of_gradient(sample: Sample) -> Sums:
    m, n, centred = sample.measures, sample.measures.width, model_of(sample).centred
    name = "dy * weight" if "weight" in sample.arrays else "dy"
    g = sample.arrays["dy"] * sample.arrays.get("weight", 1.0)
    terms = {name: (g, m.g_mean)} if centred else {}
    terms[f"{name} * h"] = g * m.normalised(sample.x), m.gh_mean
    relative = model_of(sample).arithmetic.sum_error(n) + m.rstd_error

    def found(term: int, right: HostArray) -> Estimate:
        error = sample.once(recovered).errors[term]
        return Estimate((right + error.value) * n, error.noise * n)

    def rebuilt(used: list[HostArray]) -> Expected:
        means = m._replace(g_mean=used[0] / n * centred, gh_mean=used[-1] / n)
        return sample.expect(measures=means)

    sums = [
        RecoveredSum(
            name, each, mean * n, relative * row_sum(np.abs(each)), partial(found, term, mean)
        )
        for term, (name, (each, mean)) in enumerate(terms.items(), 1)
    ]
    return Sums("gradient", sums, rebuilt)
