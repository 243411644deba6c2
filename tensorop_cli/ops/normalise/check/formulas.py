"""The normalisations as formulas, whose lines a cause quotes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.diagnosis.formula import NamedFormula, mean, total
from tensorop_cli.ops.normalise.check.statistics import model_of

_Given = dict[str, Any]


def _normalised(
    x: Any,
    eps: Any,
    centres: bool,
    centre: Any = None,
    variance: Any = None,
    rstd: Any = None,
    in_one_pass: bool = False,
) -> _Given:
    centred = x
    if centres:
        if centre is None:
            centre = mean(x)
        centred = x - centre
    if rstd is None:
        if in_one_pass:
            variance = mean(x * x) - centre * centre
        elif variance is None:
            variance = mean(centred * centred)
        rstd = 1 / np.sqrt(variance + eps)
    h = centred * rstd
    return {"mean": centre, "rstd": rstd, "variance": variance, "centred": centred, "h": h}


def forward(weight: Any = None, bias: Any = None, **given: Any) -> _Given:
    found = _normalised(**given)
    y = found["h"]
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return found | {"y": y}


def backward(
    dy: Any, form: str = "usual", weight: Any = None, dsum: Any = None, **given: Any
) -> _Given:
    """Kernels may also take rstd out of the second sum."""
    found = _normalised(**given)
    centred, rstd, h, g = found["centred"], found["rstd"], found["h"], dy
    if weight is not None:
        g = dy * weight
    terms = g
    if given["centres"] and form != "frozen":
        first_sum = mean(g)
        terms = g - first_sum
    if form == "usual":
        second_sum = mean(g * h)
        terms = terms - h * second_sum
    elif form == "rstd outside":
        second_sum = mean(g * centred)
        terms = terms - h * rstd * second_sum
    dx = terms * rstd
    if dsum is not None:
        dx = dx + dsum
    return {"dx": dx}


def _of_channels(dy: Any, weight: Any, **given: Any) -> _Given:
    h = _normalised(**given)["h"]
    dweight = total(dy * h)
    dbias = total(dy)
    return {"dweight": dweight, "dbias": dbias, "weight": weight}


def formulas(sample: Sample) -> Iterator[NamedFormula]:
    """The statistics are given where they were saved, or where the rows are not whole."""
    model, m, arrays = model_of(sample), sample.measures, sample.arrays
    given: _Given = {"x": sample.x, "eps": model.eps, "centres": model.centred}
    further = "dsum" if model.output == "dx" else "" if model.is_gradient else "bias"
    given |= {name: arrays[name] for name in ("weight", "dy", further) if name in arrays}
    if "rstd" in arrays and not model.uses_running:
        given |= {"centre": m.mean, "rstd": m.rstd}
    elif model.uses_running or model.reach == "channel" or not sample.has_whole_rows:
        given |= {"centre": m.mean, "variance": m.variance}
    if model.reach == "channel":
        yield NamedFormula(_of_channels, given, model.output)
    elif model.output == "dx":
        for form in ("frozen",) if model.frozen else ("usual", "rstd outside"):
            yield NamedFormula(backward, given | {"form": form}, "dx", form == "rstd outside")
    elif model.output in ("y", "mean", "rstd"):
        holds_variance = model.output == "rstd" and model.rstd_holds_variance
        output = "variance" if holds_variance else model.output
        yield NamedFormula(forward, given, output)
        if model.centred and "centre" not in given and output != "mean":
            yield NamedFormula(forward, given | {"in_one_pass": True}, output)
