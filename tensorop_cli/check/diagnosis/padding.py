"""`padding-counted`: zeros past the end of each row entered its sums, or their divisor."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.coverage import BLOCK_SIZES
from tensorop_cli.check.diagnosis.faults import Fault, Guesser, Guesses, OpCheck, RecoveredSum, Sums
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import Aim
from tensorop_cli.check.regression import Estimate, pooled
from tensorop_cli.check.results import Cause, Freedom, Stage
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.core.text import format_list
from tensorop_cli.tensors.tensor import HostArray

_ID = "padding-counted"
_USUAL_BLOCK = 32


class _Form(NamedTuple):
    """One way to count padding, in the sums of a reading from the `first` on."""

    reading: Sums
    first: int
    term: str | None
    """Which of a sum's `padding_terms` each zero adds, if any."""
    divides: bool

    def totals(self, width: int, zeros: int) -> list[HostArray]:
        share, sums = width / (width + zeros * self.divides), self.reading.sums
        padded = [(each.total + zeros * self._added(each)) * share for each in sums[self.first :]]
        return [each.total for each in sums[: self.first]] + padded

    def expect(self, width: int, zeros: int) -> Expected:
        return self.reading.rebuild(self.totals(width, zeros))

    def implied_zeros(self, width: int) -> Estimate:
        """The inverse of `totals`, on the last sum."""
        last = self.reading.sums[-1]
        found, noise = last.found
        of_each = self._added(last) - self.divides * found / width
        return Estimate((found - last.total) / of_each, np.abs(noise / of_each))

    def cause(self, width: int, zeros: int, freedom: Freedom) -> Cause:
        names = format_list(each.name for each in self.reading.sums[self.first :])
        ways = [f"add {self.term} each"] * bool(self.term) + ["count in the divisor"] * self.divides
        evidence = f"the sums of {names} fit rows of {width:,} padded to {width + zeros:,}"
        fix = "mask the padding out of each sum's terms"
        fix += f", and divide by {width:,}" * self.divides
        evidence += f" with zeros, which {' and '.join(ways)}"
        figures = {"padded_width": width + zeros}
        return Cause(_ID, evidence, fix, freedom, figures, self.reading.stage)

    def _added(self, each: RecoveredSum) -> HostArray | float:
        return each.padding_terms.get(self.term or "", 0.0)


def padding_counted(op: OpCheck, stage: Stage, aim: Aim, *own: Guesser) -> Fault:
    """`own` are the op's forms that its sums cannot express."""
    fixed, fitted = partial(_in_blocks, op), partial(_estimated, op)
    return Fault(_ID, stage, (fixed, *own), (fitted,), usual=partial(_usual, op), aims=(aim,))


def _usual(op: OpCheck, sample: Sample) -> Guesses:
    width, form = sample.measures.width, next(_forms(sample, op))
    counts = _block_paddings(sample) if form.divides else [-width % _USUAL_BLOCK]
    for zeros in filter(None, counts):
        yield form.cause(width, zeros, Freedom.NONE), form.expect(width, zeros)


def _in_blocks(op: OpCheck, sample: Sample) -> Guesses:
    """There are many forms and blocks, so each block is first tried on a few rows."""
    # Many wrong sums give nothing but NaN, so such a dump points to none of them.
    if np.isnan(sample.got).all():
        return
    few, width = sample.once(Sample.few_rows), sample.measures.width
    forms = list(_forms(few, op))
    for zeros in _block_paddings(sample):
        fits = (few.excess(each.expect(width, zeros)).max() <= FIT for each in forms)
        # On a right output, the guesses that do not fit rule causes out for the other outputs.
        if not sample.bad.any() or any(fits):
            for form in _forms(sample, op):
                yield form.cause(width, zeros, Freedom.NONE), form.expect(width, zeros)


def _estimated(op: OpCheck, sample: Sample) -> Guesses:
    """A padded width that is no multiple of a usual block."""
    width, usual = sample.measures.width, _block_paddings(sample)
    for form in _forms(sample, op):
        found, last = pooled(form.implied_zeros(width)), form.reading.sums[-1]
        most = 1024 * width if form.divides else max(width, BLOCK_SIZES[-1])
        if not found or not 0 < (zeros := round(found[0])) <= most or zeros in usual:
            continue
        total = form.totals(width, zeros)[-1]
        allowed = 2 * last.allowed * np.fmax(1, np.abs(total / last.total))
        if last.found.differs_from(total, allowed).mean() < 0.5:
            freedom = Freedom.EVERY_ROW if form.divides else Freedom.ANY_NUMBER
            freedom = Freedom.ROUND_NUMBER if _is_round(width, width + zeros) else freedom
            yield form.cause(width, zeros, freedom), form.expect(width, zeros)


def _forms(sample: Sample, op: OpCheck) -> Iterator[_Form]:
    """The usual one is first."""
    usual = None
    for reading in (each for each in op.sums(sample) if each.may_be_padded):
        # Terms taken about a recovered mean inherit its NaN, which would then seem explained.
        usual = usual or reading
        if (np.isnan(reading.sums[-1].total) > np.isnan(usual.sums[-1].total)).any():
            continue
        for first in range(len(reading.sums)):
            for term in (*reading.sums[-1].padding_terms, None):
                for divides in (True, False) if reading.are_means else (False,):
                    if term or divides:
                        yield _Form(reading, first, term, divides)


def padded_widths(sample: Sample) -> list[int]:
    """Rows are padded to a block size as a whole, or along each of their last axes."""
    runs, n = sample.subject.rows.runs, sample.measures.width
    widths = {n // run * -(-run // block) * block for run in runs for block in BLOCK_SIZES}
    return sorted(width for width in widths if n < width <= max(16 * n, 1024))


def _block_paddings(sample: Sample) -> list[int]:
    return [width - sample.measures.width for width in padded_widths(sample)]


def _is_round(width: int, padded: int) -> bool:
    """No kernel pads a row to over twice its length, unless to a power of two."""
    return padded % 64 == 0 and (padded <= 2 * max(width, 192) or padded.bit_count() == 1)
