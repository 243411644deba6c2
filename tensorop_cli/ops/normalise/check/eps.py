"""`eps-value`: the kernel added something else to the variance."""

import math
from dataclasses import replace

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    implied_statistics,
    model_of,
)

# By whether the op subtracts the mean.
_DEFAULTS = {
    True: {
        1e-3: "the default of Keras",
        1e-5: "the default of PyTorch and ONNX",
        1e-6: "the default of Flax",
        1e-12: "BERT's",
    },
    False: {
        1e-5: "the default of ONNX",
        1e-6: "the default of Flax and Keras",
        2**-23: "the default of PyTorch",
    },
}
_USUAL = (1e-3, 1e-4, 1e-5, 1e-6, 2**-23, 1e-7, 1e-8, 1e-12, 0.0)
_LARGEST_LIKELY, _LARGEST_POSSIBLE = 1e-2, 1.0
_STANDARD_ERRORS = 3


def nearby_eps(sample: Sample) -> Guesses:
    """The likeliest slip, which is also the hardest to see: 1e-5 for 1e-6, or the reverse."""
    yield from _using(sample, 1e-6 if model_of(sample).eps == 1e-5 else 1e-5)


def eps_value(sample: Sample) -> Guesses:
    implied = sample.once(implied_statistics)
    if implied.variance is None:
        for eps in _USUAL:
            yield from _using(sample, eps)
        return
    model = model_of(sample)
    # Without an eps, a constant row is 0 / 0, which no estimate from the other rows could fit.
    if (sample.measures.variance == 0).any() and not np.isfinite(sample.got).all():
        yield from _using(sample, 0.0)
    each = implied.variance.value + model.eps - sample.measures.variance
    usable = np.isfinite(each) & np.isfinite(implied.variance.noise) & (implied.variance.noise > 0)
    if not usable.any():
        return
    each, noise = each[usable], implied.variance.noise[usable]
    weights = (noise.min() / noise) ** 2
    estimate = float(np.average(each, weights=weights))
    # Rows that disagree by more than their noise widen the uncertainty.
    scatter = math.sqrt(max(1.0, np.sum(((each - estimate) / noise) ** 2) / max(1, each.size - 1)))
    uncertainty = _STANDARD_ERRORS * scatter * float(noise.min() / np.sqrt(weights.sum()))
    if not math.isfinite(estimate + uncertainty) or estimate - uncertainty > _LARGEST_POSSIBLE:
        return
    estimate = max(estimate, 0.0)
    figures = {"estimate": estimate, "uncertainty": uncertainty}
    # An eps that was itself rounded to half is a little off a round number.
    reach = 1.5 * uncertainty + 2 * model.arithmetic.v * estimate
    near = sorted(
        (eps for eps in _USUAL if abs(eps - estimate) <= reach), key=lambda e: abs(e - estimate)
    )
    short = float(f"{estimate:.0e}")
    # With no other row to bear it out, a number must be round to more digits.
    is_sharp = reach < estimate / (50 if each.size > 1 else 1000)
    if not near and abs(short - estimate) <= reach and is_sharp and short <= _LARGEST_LIKELY:
        near = [short]
    if len(near) > 1 and estimate <= 1.5 * uncertainty:
        evidence = (
            f"the values fit an eps below {estimate + uncertainty:.0e}, or none, not {model.eps:g}"
        )
        cause = Cause(
            "eps-value",
            evidence,
            f"set the kernel's eps to {model.eps:g}",
            Freedom.ROUND_NUMBER,
            figures,
        )
        yield cause, expect_statistics(sample, None, None, replace(model, eps=near[0]))
        return
    digits = min(6, max(1, math.ceil(math.log10(max(estimate / uncertainty, 1)))))
    stated = f"{estimate:.{digits}e} +/- {uncertainty:.0e}"
    if near:
        yield from _using(sample, near[0], stated, Freedom.ROUND_NUMBER, figures)
    freedom = Freedom.ANY_NUMBER if estimate <= _LARGEST_LIKELY else Freedom.EVERY_ROW
    yield from _using(sample, estimate, stated, freedom, figures)


def _using(
    sample: Sample,
    eps: float,
    stated: str | None = None,
    freedom: Freedom = Freedom.ROUND_NUMBER,
    figures: dict[str, float] | None = None,
) -> Guesses:
    model = model_of(sample)
    defaults = _DEFAULTS[model.centred]
    known = f"; {eps:g} is {defaults[eps]}" if eps in defaults else ""
    cause = Cause(
        "eps-value",
        f"the values fit eps = {stated or f'{eps:g}'}, not {model.eps:g}{known}",
        f"set the kernel's eps to {model.eps:g}, or pass --eps {eps:.4g} if that is meant",
        freedom,
        figures or {"estimate": eps},
    )
    yield cause, expect_statistics(sample, None, None, replace(model, eps=eps))
