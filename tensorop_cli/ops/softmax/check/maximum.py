"""`max-not-subtracted` and `stale-maximum`: faults in how a kernel uses a row's maximum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.ops.softmax.check.totals import (
    exponents,
    implied_totals,
    logarithms,
    model_of,
    with_totals,
)
from tensorop_cli.tensors.tensor import HostArray

_USUAL_BLOCK = 32
_EVERY_BLOCK_UP_TO = 4096
_ROWS_SCREENED = 8


def max_not_subtracted(sample: Sample) -> Guesses:
    own = sample.model.arithmetic.accumulator
    ranges = [(own, own), (FLOAT16, FLOAT32), (FLOAT16, FLOAT16), (FLOAT64, FLOAT64)]
    for of_terms, of_sum in dict.fromkeys([*ranges, (FLOAT32, FLOAT32)]):
        for saturates in (False, True):
            yield from _raw_exponentials(sample, of_terms, of_sum, saturates)


def _raw_exponentials(sample: Sample, dtype: DType, of_sum: DType, saturates: bool) -> Guesses:
    """A device may flush subnormal terms or keep them, so each form is tried."""
    model, m, bits = model_of(sample), sample.measures, dtype.bits
    logits, least_normal = model.logits(sample.arrays), 2.0**bits.min_exponent
    too_high = (m.maximum + np.log(m.total) > np.log(bits.largest)) & (m.total < bits.largest)
    too_low = (m.maximum < np.log(least_normal / bits.roundoff)) & np.isfinite(m.maximum)
    if not (at_risk := too_high | too_low).any():
        return
    row = int((at_risk & sample.bad.any(axis=1, keepdims=True)).argmax())
    what = f"{'saturates' if saturates else 'overflows'}" if too_high[row, 0] else "underflows"
    cause = Cause(
        "max-not-subtracted",
        f"the values fit exp of the raw logits, which {what} in {dtype}: the largest in "
        f"{sample.row_name(row)} is {m.maximum[row, 0]:.4g}",
        "subtract the row's maximum before exp",
        # Where several ranges would fail alike, the kernel's own is the likeliest.
        Freedom.NONE if dtype == model.arithmetic.accumulator else Freedom.ROUND_NUMBER,
    )
    kept = dtype.rounded(np.minimum(np.exp(logits), bits.largest if saturates else np.inf))
    for terms in (kept, np.where(kept < least_normal, 0, kept)):
        total = of_sum.rounded(row_sum(terms))
        right = sample.expect(measures=m._replace(maximum=np.log(total), total=np.ones_like(total)))
        step = bits.smallest / total
        error = 2 * bits.roundoff + step * np.sqrt(m.width)
        if model.log:
            forms = [
                (logits - np.log(total), error),
                (np.log(terms / total), error + bits.smallest / terms),
            ]
        else:
            forms = [(each, each * error + step) for each in (terms / total, terms * (1 / total))]
            # The reciprocal of a subnormal sum overflows too.
            forms.append((terms * of_sum.rounded(1 / total), forms[0][1]))
        for value, more in forms:
            bound = np.nan_to_num(right.bound + more, nan=0, posinf=0) + model.arithmetic.tiny
            yield cause, Expected(value, bound)


class _Scheme(NamedTuple):
    """A way to lose track of the maximum, given a block size or a number of lanes."""

    evidence: str
    fix: str
    used: Callable[[HostArray, int], tuple[HostArray | float, HostArray]]
    """What was taken from each exponent, in the output and in the sum, beyond the maximum."""


def _block_maxima(apart: HostArray, block: int) -> HostArray:
    return np.maximum.reduceat(apart, np.arange(0, apart.shape[1], block), axis=1)


def _spread(maxima: HostArray, block: int, width: int) -> HostArray:
    return np.where(np.isfinite(maxima), maxima, 0)[:, np.arange(width) // block]


def _running(apart: HostArray, block: int) -> HostArray:
    maxima = np.maximum.accumulate(_block_maxima(apart, block), axis=1)
    return _spread(maxima, block, apart.shape[1])


def _own(apart: HostArray, block: int) -> HostArray:
    return _spread(_block_maxima(apart, block), block, apart.shape[1])


def _in_lanes(apart: HostArray, lanes: int) -> HostArray:
    """Each lane's sum is rescaled rightly when the lanes are merged."""
    rows, width = apart.shape
    padded = np.pad(apart, ((0, 0), (0, -width % lanes)), constant_values=-np.inf)
    running = np.maximum.accumulate(padded.reshape(rows, -1, lanes), axis=1)
    behind = (running - running[:, -1:]).reshape(rows, -1)[:, :width]
    return np.where(np.isfinite(behind), behind, 0)


def _own_lanes(apart: HostArray, lanes: int) -> HostArray:
    rows, width = apart.shape
    padded = np.pad(apart, ((0, 0), (0, -width % lanes)), constant_values=-np.inf)
    maxima = padded.reshape(rows, -1, lanes).max(axis=1)[:, np.arange(width) % lanes]
    return np.where(np.isfinite(maxima), maxima, 0)


_RESCALE = "when the maximum rises, multiply the running sum by exp(old maximum - new maximum)"
_RUNNING = _Scheme(
    "the sums fit blocks of {:,}, each added under the maximum so far and never rescaled",
    _RESCALE,
    lambda apart, block: (0.0, _running(apart, block)),
)
_SCHEMES = (
    _RUNNING,
    _Scheme(
        "the sums fit {:,} lanes, each of which adds under its maximum so far and never rescales",
        _RESCALE,
        lambda apart, lanes: (0.0, _in_lanes(apart, lanes)),
    ),
    _Scheme(
        "the sums fit blocks of {:,}, each summed under its own maximum and added as it is",
        "multiply each block's sum by exp(its maximum - the row's maximum) before adding",
        lambda apart, block: (0.0, _own(apart, block)),
    ),
    _Scheme(
        "the sums fit {:,} lanes, each summed under its own maximum and added as it is",
        "multiply each lane's sum by exp(its maximum - the row's maximum) before adding",
        lambda apart, lanes: (0.0, _own_lanes(apart, lanes)),
    ),
    _Scheme(
        "the sums are right, but each block of {:,} keeps exponentials of the maximum so far",
        "rescale the stored exponentials too, or compute them again from the last maximum",
        lambda apart, block: (_running(apart, block), np.zeros_like(apart)),
    ),
    _Scheme(
        "the values and sums fit blocks of {:,}, each taken under the maximum so far",
        f"{_RESCALE}, and the stored exponentials too",
        lambda apart, block: (_running(apart, block),) * 2,
    ),
)


def usual_stale_maximum(sample: Sample) -> Guesses:
    block = min(_USUAL_BLOCK, max(1, sample.measures.width // 2))
    yield _stale(sample, _RUNNING, block)


def stale_maximum(sample: Sample) -> Guesses:
    """Sizes are screened on a few rows, and the best for each scheme is tried on all."""
    width = sample.measures.width
    usable = np.isfinite(sample.once(implied_totals).value) & np.isfinite(sample.measures.total)
    worst_first = np.argsort(-np.where(usable, sample.bad, -1).sum(axis=1), kind="stable")
    rows = worst_first[: min(_ROWS_SCREENED, int(usable.sum()))]
    if width < 2 or not rows.size:
        return
    apart = sample.once(exponents)[rows]
    logs, weights = (each[rows] for each in sample.once(logarithms))

    def misfit(scheme: _Scheme, size: int) -> float:
        in_output, in_sum = scheme.used(apart, size)
        guess = apart - in_output - np.log(row_sum(np.exp(apart - in_sum)))
        return float(np.sum(np.where(weights > 0, guess - logs, 0) ** 2 * weights))

    usual = sorted(set(_usual_sizes(width)), key=lambda size: (size.bit_count(), size))
    for scheme in _SCHEMES:
        yield _stale(sample, scheme, min(usual, key=lambda size: misfit(scheme, size)))
    if (block := _any_block(apart, sample.once(implied_totals).value[rows])) not in usual:
        yield _stale(sample, _RUNNING, block)


def _usual_sizes(width: int) -> Iterator[int]:
    for power in range(width.bit_length()):
        yield from (odd << power for odd in (1, 3, 5, 25, 125) if odd << power < width)
    yield from (-(-width // parts) for parts in range(2, 9))


def _any_block(apart: HostArray, totals: HostArray) -> int:
    """For `_RUNNING`. With sums and maxima so far, a size costs only its number of blocks."""
    width = apart.shape[1]
    sums = np.logaddexp.accumulate(np.pad(apart, ((0, 0), (1, 0)), constant_values=-np.inf), axis=1)
    maxima = np.maximum.accumulate(apart, axis=1)

    def misfit(block: int) -> float:
        starts = np.arange(0, width, block)
        ends = np.minimum(starts + block, width)
        used = maxima[:, ends - 1]
        added = np.exp(sums[:, ends] - used) - np.exp(sums[:, starts] - used)
        return float(np.sum(np.log(np.nansum(added, axis=1, keepdims=True) / totals) ** 2))

    return min(range(1, min(width, _EVERY_BLOCK_UP_TO + 1)), key=misfit)


def _stale(sample: Sample, scheme: _Scheme, size: int) -> tuple[Cause, Expected]:
    apart = sample.once(exponents)
    in_output, in_sum = scheme.used(apart, size)
    freedom = Freedom.ROUND_NUMBER if size.bit_count() == 1 else Freedom.ONE_NUMBER
    total = row_sum(np.exp(apart - in_sum)) * np.exp(in_output)
    cause = Cause("stale-maximum", scheme.evidence.format(size), scheme.fix, freedom)
    return cause, with_totals(sample, total)
