"""A normalisation's statistics as another kernel had them: supposed, or read off its output."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.model import Expected, held
from tensorop_cli.analysis.normalisation import Measures, Normalisation
from tensorop_cli.analysis.rows import Arrays
from tensorop_cli.analysis.sample import Sample
from tensorop_cli.analysis.sums import row_sum
from tensorop_cli.store.tensor import HostArray


class Estimate(NamedTuple):
    """One value a row, and its standard error."""

    value: HostArray
    noise: HostArray


class Implied(NamedTuple):
    """None where the output does not tell."""

    mean: Estimate | None
    variance: Estimate | None


def model_of(sample: Sample) -> Normalisation:
    assert isinstance(sample.model, Normalisation)
    return sample.model


def expect_with(
    sample: Sample,
    measures: Measures | None = None,
    model: Normalisation | None = None,
    arrays: Arrays | None = None,
) -> Expected:
    model, arrays = model or model_of(sample), arrays or sample.arrays
    return sample.expect(
        model, arrays, model.with_gradient_sums(held(arrays), measures or sample.measures)
    )


def expect_statistics(
    sample: Sample,
    mean: HostArray | None,
    variance: HostArray | None,
    model: Normalisation | None = None,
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
    h, mean = m.normalised(sample.x), None
    weight = sample.arrays.get("weight", np.ones((1, 1)))
    if model.output == "rstd":
        rstd, noise = got, np.full(got.shape, rounding)
    elif model.output == "dx":
        terms = [sample.arrays["dy"] * weight - m.g_mean, h] + [np.ones_like(h)] * model.centred
        (rstd, noise), along_h, *constant = _fit(got, np.abs(got), terms, rounding)
        noise = noise / np.abs(rstd)
        if constant:
            moved, doubt = (each / along_h.value / m.rstd for each in constant[0])
            moved = np.where(np.abs(moved) > 3 * np.abs(doubt), moved, 0)
            mean = Estimate(m.mean - moved, np.abs(doubt))
    else:
        scaled = got - sample.arrays.get("bias", 0.0)
        terms = [h * weight] + [np.broadcast_to(weight, h.shape)] * model.centred
        stretch, *shift = _fit(scaled, np.abs(got) + np.abs(scaled), terms, rounding)
        # A constant row has nothing to stretch.
        factor = np.where(np.isinf(stretch.noise) & ~np.isnan(stretch.value), 1, stretch.value)
        rstd, noise = m.rstd * factor, stretch.noise / np.abs(factor)
        if shift:
            mean = Estimate(m.mean - shift[0].value / rstd, shift[0].noise / np.abs(rstd))
    total = np.where(rstd >= 0, 1 / rstd**2, np.nan)
    return Implied(mean, Estimate(total - model.eps, 2 * total * np.hypot(noise, m.rstd_error / 8)))


def _fit(
    values: HostArray, sizes: HostArray, terms: list[HostArray], rounding: float
) -> list[Estimate]:
    """Least squares along each row, for values whose errors are `rounding` times their sizes."""
    typical = sizes.mean(axis=1, keepdims=True)
    weights = 1 / np.where(typical > 0, sizes + typical / 4, 1)
    design = np.stack(terms, axis=1) * weights[:, None]
    target = values * weights
    usable = np.isfinite(row_sum(target) + design.sum(axis=(1, 2))[:, None])
    design, target = np.where(usable[..., None], design, 0), np.where(usable, target, 0)
    lengths = np.sqrt(np.square(design).sum(axis=2, keepdims=True))
    design = design / np.where(lengths > 0, lengths, 1)
    inverse = np.linalg.pinv(design @ design.transpose(0, 2, 1), hermitian=True)
    found = inverse @ (design @ target[..., None])
    residual = target - (found * design).sum(axis=1)
    scatter = np.sqrt(row_sum(residual**2) / max(1, values.shape[1] - len(terms)))
    # A short row can fit well by luck.
    scatter = np.maximum(scatter, rounding / 2)
    return [
        Estimate(
            np.where(usable, np.where(lengths[:, k] > 0, found[:, k] / lengths[:, k], 0), np.nan),
            np.where(
                lengths[:, k] > 0, scatter * np.sqrt(inverse[:, k, k, None]) / lengths[:, k], np.inf
            ),
        )
        for k in range(len(terms))
    ]
