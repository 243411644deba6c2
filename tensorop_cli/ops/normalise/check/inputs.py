"""Kernels that differ on 1 + weight, or put the residual elsewhere."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.faults import Change, with_arrays
from tensorop_cli.check.diagnosis.sides import whole_side
from tensorop_cli.check.regression import Term, Terms
from tensorop_cli.check.results import Cause
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.normalise.check.statistics import model_of


def column_terms(sample: Sample) -> Terms | None:
    model, m, arrays = model_of(sample), sample.measures, sample.arrays
    if model.output not in ("y", "dx") or "weight" not in arrays:
        return None
    weighed = m.normalised(sample.x) if model.output == "y" else arrays["dy"] * m.rstd
    terms = [Term("weight", weighed, arrays["weight"], partial(whole_side, sample, "weight"))]
    if model.output == "y":
        whole = partial(whole_side, sample, "bias") if "bias" in arrays else None
        terms.append(Term("bias", np.ones_like(weighed), arrays.get("bias", 0.0), whole))
    noun = "column" if sample.origin.channel_axis is None else "channel"
    return Terms("affine", terms, sample.places_in("weight"), noun)


def one_plus_weight(sample: Sample) -> Iterator[Change]:
    if offset := model_of(sample).weight_offset:
        evidence = f"the values fit the weight alone, not {offset:g} + weight"
        fix = f"add {offset:g} to the weight in float32, or leave out --weight-offset"
        yield with_arrays(
            Cause("one-plus-weight", evidence, fix), lambda a: {"weight": a["stored_weight"]}
        )
    evidence = "the values fit a factor of 1 + weight, as Gemma uses"
    cause = Cause("one-plus-weight", evidence, "multiply by the weight itself, or store weight - 1")
    yield with_arrays(cause, lambda a: {"weight": a["weight"] + 1})


def residual_misapplied(sample: Sample) -> Iterator[Change]:
    def found(
        evidence: str, fix: str = "add the residual to x first, and use the sum throughout"
    ) -> Cause:
        return Cause("residual-misapplied", evidence, fix)

    def using(values: float, statistics: float, after: float, of: Sample) -> Sample | None:
        """With so many times the residual in each place."""
        a = of.arrays
        if not of.has_whole_rows and statistics != 1:
            return None
        arrays, measured_on = (
            a | {"x": a["addend"] + k * a["residual"]} for k in (values, statistics)
        )
        read = of.reading(arrays, measured_on)
        value = read.right.value + (after * a["residual"] if after else 0)
        bound = read.right.bound + 2 * of.model.arithmetic.v * np.abs(value) * after
        return read.changed(right=read.right._replace(value=value, bound=bound))

    if "residual" in sample.arrays:
        yield Change(found("the values fit x without the residual"), partial(using, 0, 0, 0))
        in_statistics = found("the statistics are those of x without the residual")
        yield Change(in_statistics._replace(stage="statistics"), partial(using, 1, 0, 0))
        yield Change(
            found("the residual is in the statistics, but not in the values"),
            partial(using, 0, 1, 0),
        )
        for times, how in ((2, "added twice"), (-1, "subtracted")):
            yield Change(found(f"the residual was {how}"), partial(using, times, times, 0))
        for times, how in (
            ((0, "not before"), (1, "as well as before")) if model_of(sample).output == "y" else ()
        ):
            cause = found(f"the residual was added after the op, {how}")._replace(stage="affine")
            yield Change(cause, partial(using, times, times, 1))
    if "dsum" in sample.arrays and model_of(sample).output == "dx":
        fix = "add dsum to dx once, after the normalisation's own gradient"
        cause = found("dx lacks dsum", fix)._replace(stage="gradient")
        yield with_arrays(cause, lambda a: {"dsum": 0 * a["dsum"]})
        cause = cause._replace(evidence="dsum was added to dy, not to dx")
        yield with_arrays(cause, lambda a: {"dsum": 0 * a["dsum"], "dy": a["dy"] + a["dsum"]})
