"""Faults in the one sum that a softmax gradient takes along each row."""

from collections.abc import Iterator

import numpy as np

from tensorop_cli.check.diagnosis.coverage import TAIL_FIX, whole_blocks
from tensorop_cli.check.diagnosis.faults import Guesses, RecoveredSum, Sums
from tensorop_cli.check.diagnosis.half_sums import (
    HALF_ACCUMULATION,
    half_sum,
    halves_of,
    like_half_sums,
)
from tensorop_cli.check.diagnosis.overflow import Quantity, overflow_cause
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Estimate, Term, Terms, recover
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.softmax.check.model import SoftmaxGradientModel
from tensorop_cli.ops.softmax.check.totals import with_totals
from tensorop_cli.tensors.tensor import HostArray


def row_terms(sample: Sample) -> Terms:
    model, total = _model(sample), sample.measures.total
    direct, shares = _name(model), "exp(y)" if model.log else "y"
    of_sum = Term(
        f"term {shares} * sum({direct})", -model.scale * model.shares(sample.arrays), total
    )
    return Terms("gradient", [Term(f"term {direct}", model.scale * _summands(sample)), of_sum])


def recovered_sums(sample: Sample) -> Iterator[Sums]:
    name, found = _name(_model(sample)), sample.once(_implied_totals)
    each = RecoveredSum(name, _summands(sample), found, sample.measures.error)
    yield Sums("gradient", [each], lambda used: with_totals(sample, used[0]), False)


def other_factors(sample: Sample) -> Guesses:
    """The sum is of something else, or is multiplied by something else."""
    model, y, dy = _model(sample), sample.x, sample.arrays["dy"]
    right = "dy - exp(y) * sum(dy)" if model.log else "y * (dy - sum(dy * y))"
    summands = {"dy": dy, "dy * y": dy * y, "y": y, "dy * exp(y)": dy * np.exp(y)}
    for shares_name, shares in {"y * ": y, "exp(y) * ": np.exp(y), "": 1 + 0 * y}.items():
        for name, terms in summands.items() if sample.has_whole_rows else ():
            term, taken = f"{shares_name}sum({name})", model.scale * shares * row_sum(terms)
            rounding = np.abs(taken) + np.abs(model.scale * shares) * np.sqrt(row_sum(terms**2))
            bound = sample.right.bound + 8 * model.arithmetic.v * rounding
            evidence, fix = f"the values fit {_name(model)} - {term}", f"use dx = {right}"
            cause = Cause("gradient-term", evidence, fix, Freedom.ROUND_NUMBER, {"term": term})
            yield cause, Expected(model.scale * _summands(sample) - taken, bound)


def usual_gradient_accumulation(sample: Sample) -> Guesses:
    total = half_sum(_summands(sample), halves_of(sample)[0], 1)
    yield Cause(HALF_ACCUMULATION, ""), with_totals(sample, total)


def accumulated_gradient(sample: Sample) -> Guesses:
    implied = sample.once(_implied_totals)
    for dtype in halves_of(sample) if sample.has_whole_rows else ():
        if found := like_half_sums(_summands(sample), implied, dtype):
            yield found.cause(_name(_model(sample))), with_totals(sample, implied.value)


def gradient_overflow(sample: Sample) -> Guesses:
    lost = row_sum(sample.bad & ~np.isfinite(sample.got)) > 0
    total = Quantity(np.abs(sample.measures.total), f"values of {_name(_model(sample))}")
    if cause := overflow_cause(sample, lost, [total], "is lost"):
        value = np.where(lost & ~np.isfinite(sample.got), sample.got, sample.right.value)
        yield cause, Expected(value, sample.right.bound)


def gradient_tail(sample: Sample) -> Guesses:
    width = sample.measures.width
    for taken in whole_blocks(width) if sample.has_whole_rows else ():
        cause = Cause(
            "tail-unwritten",
            f"the sums of {_name(_model(sample))} leave out each row's last {width - taken:,}",
            TAIL_FIX,
        )
        yield cause, with_totals(sample, row_sum(_summands(sample)[:, :taken]))


def _implied_totals(sample: Sample) -> Estimate:
    terms = row_terms(sample)
    (error,) = recover(sample, terms._replace(terms=terms.terms[1:])).errors
    return Estimate(sample.measures.total + error.value, error.noise)


def _model(sample: Sample) -> SoftmaxGradientModel:
    assert isinstance(sample.model, SoftmaxGradientModel)
    return sample.model


def _summands(sample: Sample) -> HostArray:
    return _model(sample).summands(sample.arrays)


def _name(model: SoftmaxGradientModel) -> str:
    return "dy" if model.log else "dy * y"
