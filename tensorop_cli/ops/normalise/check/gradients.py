"""`gradient-term`: a term of a gradient is made of other factors."""

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Term, Terms, recover
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.normalise.check.statistics import model_of
from tensorop_cli.tensors.tensor import HostArray

_DX = "dx = rstd * (g - mean(g) - h * mean(g * h)), with g = dy * weight and h = (x - mean) * rstd"


def other_factors_in_dx(sample: Sample) -> Guesses:
    """Each factor in turn is replaced by one that it is mistaken for."""
    model, m, arrays = model_of(sample), sample.measures, sample.arrays
    dy, weight, h = arrays["dy"], arrays.get("weight", 1.0), m.normalised(sample.x)
    g, right = (
        dy * weight,
        {
            "outer": m.rstd,
            "direct": dy * weight,
            "first": dy * weight,
            "second": dy * weight,
            "inner": h,
            "along": h,
        },
    )
    formula = _DX if model.centred else _DX.replace(" - mean(g)", "").replace("(x - mean)", "x")

    def guess(term: str, evidence: str, **others: HostArray | float) -> tuple[Cause, Expected]:
        f = right | others
        means = (row_sum(each + 0 * g) / m.width for each in (f["first"], f["second"] * f["inner"]))
        parts = [f["direct"], -next(means) * model.centred, -f["along"] * next(means)]
        value = f["outer"] * sum(parts) + arrays.get("dsum", 0.0)
        size = np.abs(f["outer"]) * sum(map(np.abs, parts))
        bound = sample.right.bound * np.abs(f["outer"] / m.rstd) + 4 * model.arithmetic.v * size
        cause = Cause(
            "gradient-term", evidence, f"use {formula}", Freedom.ROUND_NUMBER, {"term": term}
        )
        return cause, Expected(np.asarray(value), bound)

    if "weight" in arrays:
        yield guess("mean(g * h)", "the weight is left out of mean(dy * weight * h)", second=dy)
        yield guess("mean(g)", "the weight is left out of mean(dy * weight)", first=dy)
        yield guess(
            "mean(g), mean(g * h)", "the weight is left out of the sums", first=dy, second=dy
        )
        yield guess("g", "the weight is in the sums, but not in the term dy * weight", direct=dy)
        last = {"outer": m.rstd * weight, "direct": dy, "first": dy, "second": dy}
        yield guess("g", "the weight multiplies the whole of dx, not dy", **last)
    for name, other in _mistaken_for_h(sample).items():
        yield guess("mean(g * h)", f"the sum takes {name} in place of h", inner=other)
        yield guess("h", f"{name} multiplies mean(g * h), in place of h", along=other)
        yield guess("h * mean(g * h)", f"both uses of h take {name}", inner=other, along=other)
    for name, outer in {"1": 1 + 0 * m.rstd, "rstd^2": m.rstd**2, "1 / rstd": 1 / m.rstd}.items():
        yield guess("rstd", f"dx is multiplied by {name}, not by rstd", outer=outer)
    if model.centred:
        yield guess("mean(g), mean(g * h)", "the two sums are swapped", first=g * h, inner=1.0)


def terms_of_training(sample: Sample) -> Guesses:
    """In inference the statistics are constants, so dx has one term."""
    if not sample.has_whole_rows:
        return
    m, (right, bound, _) = sample.measures, sample.right
    h = m.normalised(sample.x)
    first, second = row_sum(right) / m.width, h * row_sum(right * h) / m.width
    cause = Cause(
        "gradient-term",
        "dx has the terms mean(g) and h * mean(g * h), which belong to training",
        "in inference, use dx = dy * weight * rstd",
        figures={"term": "mean(g), mean(g * h)"},
    )
    size = np.abs(right) + np.abs(first) + np.abs(second) + row_sum(np.abs(right)) / m.width
    yield cause, Expected(right - first - second, bound + 4 * sample.model.arithmetic.v * size)


def other_summands(sample: Sample) -> Guesses:
    arrays, model, h = sample.arrays, model_of(sample), sample.measures.normalised(sample.x)
    dy, weight, rstd = arrays["dy"], arrays["weight"], sample.measures.rstd
    right = (
        "dy * h, with h the normalised x before the weight" if model.output == "dweight" else "dy"
    )
    summands = {
        "dy": dy,
        "dy * h": dy * h,
        "dy * weight": dy * weight,
        "h": h,
        "dy * rstd": dy * rstd,
    }
    summands |= {f"dy * {name}": dy * other for name, other in _mistaken_for_h(sample).items()}
    sums = {name: row_sum(sample.by_channel(each)) for name, each in summands.items()}
    for name, value in sums.items():
        size = np.sqrt(row_sum(sample.by_channel(summands[name] ** 2)))
        bound = sample.right.bound + 8 * model.arithmetic.v * (size + np.abs(value))
        evidence, fix = f"{model.output} is the sum of {name}", f"sum {right}"
        cause = Cause("gradient-term", evidence, fix, Freedom.ROUND_NUMBER, {"term": name})
        yield cause, Expected(value, bound)
    if sample.got.size > 4 * len(sums):
        terms = [Term(name, value) for name, value in sums.items()]
        evidence = f"{model.output} is a mixture of the sums of dy, h and their products"
        found = recover(sample, Terms("gradient", terms, np.zeros((1, 1), int)))
        yield Cause(UNKNOWN, evidence, f"sum {right}", Freedom.UNNAMED_SHARDS), found.expected


def _mistaken_for_h(sample: Sample) -> dict[str, HostArray]:
    m, x = sample.measures, sample.x
    h = m.normalised(x)
    others = {"x": x, "h * rstd": h * m.rstd}
    if model_of(sample).centred:
        others |= {"(x - mean)": x - m.mean, "x * rstd": x * m.rstd}
    return others | (
        {"h * weight": h * sample.arrays["weight"]} if "weight" in sample.arrays else {}
    )
