"""`one-pass-variance`: E[x^2] - mean^2, whose error grows with the square of the mean."""

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import LONGEST_RUN, RowSum
from tensorop_cli.core.dtypes import FLOAT32, HALVES, DType
from tensorop_cli.core.text import format_share
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    implied_statistics,
    model_of,
)
from tensorop_cli.tensors.tensor import HostArray

_CANCELS_IN_HALF = 4
_FIX = "subtract the mean before squaring, or use Welford's method"


def typical_one_pass(sample: Sample) -> Guesses:
    """In the accumulator's precision, with pairwise sums."""
    x = sample.x.astype(model_of(sample).arithmetic.accumulator.carrier)
    found = np.square(x).mean(axis=1, keepdims=True) - x.mean(axis=1, keepdims=True) ** 2
    # The sample may hold only part of each row, so it is the error that carries over.
    variance = sample.measures.variance + (found - sample.x.var(axis=1, keepdims=True))
    yield Cause("one-pass-variance", ""), expect_statistics(sample, None, variance)


def one_pass_variance(sample: Sample) -> Guesses:
    """The error depends on the order of the sums, so only its size can be tested."""
    implied = sample.once(implied_statistics)
    model, m = model_of(sample), sample.measures
    if model.output == "dweight":
        yield from _in_a_sum_over_rows(sample)
    if implied.variance is None:
        return
    # Without a mean that outweighs the spread, nothing cancels.
    if np.mean((m.mean**2 > 2 * m.variance)[sample.bad.any(axis=1)]) < 0.9:
        return
    variance, noise = implied.variance
    second_moment, arithmetic = m.variance + m.mean**2, model.arithmetic
    in_sums = _error_of_sums(sample)
    dtypes = dict.fromkeys((arithmetic.accumulator, arithmetic.dtype), Freedom.RANGE_OF_ONE_PASS)
    if arithmetic.dtype == FLOAT32 and np.median(m.condition) > _CANCELS_IN_HALF:
        dtypes |= dict.fromkeys(HALVES, Freedom.EVERY_ROW)
    for dtype, freedom in dtypes.items():
        roundoff = dtype.bits.roundoff
        reach = (6 * roundoff + 3 * in_sums) * second_moment
        # Cancellation spoils most ill-conditioned rows. If it spoilt few, the fault is another.
        measurable = ~(noise > roundoff * second_moment)
        least = np.minimum(roundoff * second_moment / 10, m.variance / 50)
        disturbed = ~(np.abs(variance - m.variance) < least)
        if disturbed[measurable].sum() < measurable.sum() / 4:
            continue
        negative = np.isnan(variance) & (m.variance - reach + model.eps <= 0)
        plausible = np.clip(
            np.where(np.isnan(variance), m.variance, variance),
            m.variance - reach,
            m.variance + reach,
        )
        mean = None
        if implied.mean:
            shift = (2 * roundoff + in_sums) * np.sqrt(second_moment)
            found = np.where(np.isnan(implied.mean.value), m.mean, implied.mean.value)
            mean = np.clip(found, m.mean - shift, m.mean + shift)
        cause = Cause("one-pass-variance", _evidence(sample, variance, dtype), _FIX, freedom)
        yield cause, expect_statistics(sample, mean, np.where(negative, np.nan, plausible))


def _in_a_sum_over_rows(sample: Sample) -> Guesses:
    """No row's variance can be recovered, so the errors need only be no larger than it allows."""
    m, arithmetic = sample.measures, model_of(sample).arithmetic
    reach = (3 * arithmetic.u + _error_of_sums(sample)) * m.condition**2
    if np.median(reach / m.rstd_error) > 4:
        loose = sample.expect(measures=m._replace(rstd_error=m.rstd_error + np.minimum(reach, 1)))
        evidence = (
            f"each mean is about {np.median(m.condition):.3g} times its spread, and the errors are "
            f"as large as E[x^2] - mean^2 then leaves in {arithmetic.accumulator}"
        )
        if sample.excess(loose).max() <= 1:
            cause = Cause("one-pass-variance", evidence, _FIX, Freedom.EVERY_ROW)
            yield cause, sample.right._replace(value=sample.got)


def _error_of_sums(sample: Sample) -> HostArray:
    """The relative error that summing x, or its squares, may have in the accumulator."""
    arithmetic, width = model_of(sample).arithmetic, sample.measures.width
    error: HostArray = np.full((1, 1), arithmetic.sum_error(width))
    if not sample.has_whole_rows:
        return error + arithmetic.u * LONGEST_RUN
    for terms in (np.abs(sample.x), sample.x**2):
        total = RowSum(terms, arithmetic.accumulator)
        error = error + np.nan_to_num(total.drift / total.total)
    return error


def _evidence(sample: Sample, variance: HostArray, dtype: DType) -> str:
    m, row = sample.measures, sample.worst_row()
    error = abs(float((variance / m.variance)[row, 0]) - 1)
    outcome = f"is off by {format_share(error)}" if np.isfinite(error) else "came out wrong"
    if not variance[row, 0] > m.variance[row, 0] / 1000:
        outcome = "came out negative" if np.isnan(variance[row, 0]) else "came out as 0"
    return (
        f"{sample.row_name(row)} has mean {m.mean[row, 0]:.4g} and spread "
        f"{m.spread[row, 0]:.3g}; its variance {outcome}, which fits E[x^2] - mean^2 in {dtype}"
    )
