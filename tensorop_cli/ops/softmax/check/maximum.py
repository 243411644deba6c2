"""`max-not-subtracted` and `stale-maximum`: faults in how a kernel uses a row's maximum."""

from collections.abc import Iterator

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
    model_of,
    with_totals,
)
from tensorop_cli.reference.edits.online import behind_in_blocks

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


def usual_stale_maximum(sample: Sample) -> Guesses:
    apart, block = sample.once(exponents), min(_USUAL_BLOCK, max(1, sample.measures.width // 2))
    total = row_sum(np.exp(apart + behind_in_blocks(apart, 1, block)))
    yield Cause("stale-maximum", ""), with_totals(sample, total)


def likeliest_block(sample: Sample) -> Iterator[int]:
    """The size of block, usual or not, that fits best if the running sum was never rescaled."""
    totals = sample.once(implied_totals).value
    usable = np.isfinite(totals + sample.measures.total)
    rows = np.argsort(-np.where(usable, sample.bad, -1).sum(axis=1), kind="stable")
    rows, width = rows[: min(_ROWS_SCREENED, int(usable.sum()))], sample.measures.width
    apart, totals = sample.once(exponents)[rows], totals[rows]
    sums = np.logaddexp.accumulate(np.pad(apart, ((0, 0), (1, 0)), constant_values=-np.inf), axis=1)
    maxima = np.maximum.accumulate(apart, axis=1)

    def misfit(block: int) -> float:
        starts = np.arange(0, width, block)
        ends = np.minimum(starts + block, width)
        used = maxima[:, ends - 1]
        added = np.exp(sums[:, ends] - used) - np.exp(sums[:, starts] - used)
        return float(np.sum(np.log(np.nansum(added, axis=1, keepdims=True) / totals) ** 2))

    if width > 1 and rows.size:
        yield min(range(1, min(width, _EVERY_BLOCK_UP_TO + 1)), key=misfit)
