"""Wrong gradients that are more than one step from the formula."""

from dataclasses import replace
from itertools import chain

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.regression import Term, Terms, recover
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.normalise.check.statistics import expect_with, model_of


def terms_of_training(sample: Sample) -> Guesses:
    """In inference the statistics are constants, so dx has one term."""
    if not sample.has_whole_rows:
        return
    cause = Cause(
        "gradient-term",
        "dx has the terms mean(g) and h * mean(g * h), which belong to training",
        "in inference, use dx = dy * weight * rstd",
        figures={"term": "mean(g), mean(g * h)"},
    )
    yield cause, expect_with(sample, model=replace(model_of(sample), frozen=False))


def mixed_summands(sample: Sample) -> Guesses:
    """It names no cause, but shows that the summand of dweight or dbias is at fault."""
    m, x, dy, weight = sample.measures, sample.x, sample.arrays["dy"], sample.arrays["weight"]
    h, output = m.normalised(x), model_of(sample).output
    factors = [1, h, weight, m.rstd, x, h * m.rstd, h * weight]
    factors += [x - m.mean, x * m.rstd] if model_of(sample).centred else []
    if sample.got.size > 4 * (len(factors) + 1):
        summands = chain([h], (dy * each for each in factors))
        terms = [Term("sum", row_sum(sample.by_channel(each))) for each in summands]
        evidence = f"{output} is a mixture of the sums of dy, h and their products"
        fix = f"sum {'dy * h, with h the normalised x' if output == 'dweight' else 'dy'}"
        found = recover(sample, Terms("gradient", terms, np.zeros((1, 1), int)))
        yield Cause(UNKNOWN, evidence, fix, Freedom.UNNAMED_SHARDS), found.expected
