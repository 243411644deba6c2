"""The orders in which sound half-precision kernels round."""

from collections.abc import Callable, Iterator

import numpy as np

from tensorop_cli.check.diagnosis.faults import Order
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.ops.normalise.check.statistics import expect_with, model_of
from tensorop_cli.tensors.tensor import HostArray


def orders(sample: Sample) -> Iterator[Order]:
    model, m = model_of(sample), sample.measures
    dtype = model.arithmetic.dtype
    if model.output == "y":
        yield from _forward(sample)
    elif model.is_gradient:
        saved = m.restated(dtype.rounded(m.mean), dtype.rounded(m.rstd))
        exact = saved._replace(
            mean_error=0 * m.rstd, rstd_error=0 * m.rstd + 8 * model.arithmetic.u
        )
        want, bound, _ = expect_with(sample, exact, model.held_to(FLOAT32))
        name = f"the statistics saved in {dtype}, then float32 and one rounding"
        yield Order(name, dtype.rounded(want - bound), dtype.rounded(want + bound))


def shared_roundings(sample: Sample) -> float:
    model, m = model_of(sample), sample.measures
    if model.half_statistics:
        return float(np.nan_to_num(m.rstd_error).mean() / model.arithmetic.v) + 0.5
    # The weight may be rounded too, alike for all of a channel.
    channels = len(np.unique(sample.arrays["weight"][:8])) if "weight" in sample.arrays else np.inf
    of_rows = min(1, 2 / len(np.unique(m.rstd)) ** 0.5) * (model.output != "y") / 2
    of_sums = model.running_sum_error / model.arithmetic.v * (model.reach == "channel")
    return float(channels**-0.5 + of_rows + of_sums)


def _forward(sample: Sample) -> Iterator[Order]:
    model, m, x = model_of(sample), sample.measures, sample.x
    dtype, u = model.arithmetic.dtype, model.arithmetic.u
    rounded, one = dtype.rounded, np.ones((1, 1))
    weight, bias = sample.arrays.get("weight", one), sample.arrays.get("bias", 0 * one)
    relative = np.minimum(m.rstd_error, 2.0**-16) + 8 * u
    shift = np.minimum(m.mean_error, 2.0**-16) + 4 * u * (
        m.condition + np.nan_to_num(np.abs(bias / weight))
    )
    gains = [m.rstd * (1 + side * relative) for side in (-1, 1)]

    def ends(distance: HostArray, rstds: list[HostArray], loose: bool = True) -> list[HostArray]:
        """The least and the greatest normalised value that float32 may give."""
        low, high = np.sort([distance * each for each in rstds], axis=0)
        return [low - shift * loose, high + shift * loose]

    def order(name: str, h: list[HostArray], affine: Callable[[HostArray], HostArray]) -> Order:
        a, b = (rounded(affine(each)) for each in h)
        return Order(name, np.minimum(a, b), np.maximum(a, b))

    steps: dict[str, Callable[[HostArray], HostArray]] = {
        "rounded before the weight, as Llama does": lambda h: (
            rounded(rounded(h) * rounded(weight)) + bias
        ),
        "rounded before the weight and bias are fused": lambda h: rounded(h) * weight + bias,
        "the weight rounded, then float32": lambda h: h * rounded(weight) + bias,
    }
    in_dtype = [1 / np.sqrt(rounded(rounded(g**-2 - model.eps) + model.eps)) for g in gains]
    statistics = {f"rstd rounded to {dtype}": (m.mean, gains)}
    statistics |= (
        {f"the mean and rstd rounded to {dtype}": (rounded(m.mean), gains)} if model.centred else {}
    )
    statistics[f"the statistics computed in {dtype}"] = rounded(m.mean), in_dtype
    h = ends(x - m.mean, gains)
    yield from (order(name, h, affine) for name, affine in steps.items())
    llama = next(iter(steps.values()))
    for name, (mean, rstds) in statistics.items():
        h = ends(x - mean, list(map(rounded, rstds)))
        yield order(f"{name}, then float32", h, lambda h: h * weight + bias)
        yield order(f"{name}, and the result rounded before the weight", h, llama)
        h = ends(rounded(x - mean), list(map(rounded, rstds)), loose=False)
        yield order(f"{name}, and every later step rounded", h, llama)
    scales = [rounded(each * weight) for each in gains]
    folded = [x * each + rounded(bias - m.mean * m.rstd * weight) for each in scales]
    yield order(f"scale and shift folded and rounded to {dtype}", folded, lambda y: y)
