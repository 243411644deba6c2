"""Causes that only a p-norm has."""

import math

import numpy as np

from tensorop_cli.analysis.case import Origin
from tensorop_cli.analysis.causes.cause import UNKNOWN, Cause, Freedom, Guesses
from tensorop_cli.analysis.causes.formulas import whole_blocks
from tensorop_cli.analysis.model import Expected, held
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.sample import Sample
from tensorop_cli.store.tensor import HostArray


def signed_extreme(sample: Sample, origin: Origin) -> Guesses:
    p, m = _model(sample).p, sample.measures
    if not math.isinf(p):
        return
    which = "largest" if p > 0 else "smallest"
    if origin.step.step.like.signed_extremes:
        evidence = f"each value is its row's {which} magnitude, not MegEngine's signed extreme"
        value = np.abs(sample.x).min(axis=1, keepdims=True) if p < 0 else np.maximum(m.high, -m.low)
        yield Cause("signed-extreme", evidence, "leave out --like megengine"), _near(sample, value)
        return
    cause = Cause(
        "signed-extreme",
        f"each value is its row's {which} signed value, as in MegEngine, not its {which} magnitude",
        "take abs(x) first, or pass --like megengine",
    )
    yield cause, _near(sample, m.high if p > 0 else m.low)


def other_norms(sample: Sample) -> Guesses:
    model, m, n = _model(sample), sample.measures, sample.measures.width
    if model.sums_powers:
        cause = Cause(
            UNKNOWN,
            "the values are the sums of powers, with no root",
            "take the root",
            Freedom.ONE_NUMBER,
        )
        value = m.norm**model.p
        yield cause, Expected(value, value * (m.error / m.norm) * max(1, abs(model.p)))
    for taken in whole_blocks(n) if sample.has_whole_rows else ():
        cause = Cause(
            "tail-unwritten",
            f"the norms leave out the last {n - taken:,} of each row's {n:,} values",
            "handle what is left after the last whole block",
        )
        yield cause, _near(sample, model.norms(held({"x": sample.x[:, :taken]})))


def _near(sample: Sample, value: HostArray) -> Expected:
    return Expected(value, sample.right.bound + _model(sample).arithmetic.v * np.abs(value))


def _model(sample: Sample) -> PNorm:
    assert isinstance(sample.model, PNorm)
    return sample.model
