"""`half-accumulation`: sums kept in half precision.

Their error depends on the order of the additions, which is unknown. So sums are simulated in
several orders, and the kernel's must err as one of those does: as much, and the same way.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import TIE, Fault, Fit, Guesses, OpCheck, RecoveredSum
from tensorop_cli.check.probe_values import Aim
from tensorop_cli.check.regression import Estimate
from tensorop_cli.check.results import Cause, Freedom, Stage
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.core.dtypes import FLOAT32, HALVES, DType
from tensorop_cli.core.text import format_share
from tensorop_cli.tensors.tensor import HostArray

HALF_ACCUMULATION = "half-accumulation"
SUM_IN_FLOAT32 = "convert to float32 first, accumulate in it, and round once at the end"
# A half-precision sum has long stalled by then, so later terms would change nothing.
_LONGEST_HALF_RUN = 1 << 14


class HalfSums(NamedTuple):
    """`errors` are those of the kernel's sums, as shares of the running sums' size."""

    errors: HostArray
    terms: int
    dtype: DType
    exact: bool
    """The sums are those of one simulated order, to within rounding."""

    def cause(self, what: str) -> Cause:
        least, most = (format_share(float(f(np.abs(self.errors)))) for f in (np.min, np.max))
        extent = most if least == most else f"{least} to {most}"
        how = f"fall {extent} short" if (self.errors < 0).all() else f"are off by up to {most}"
        like = "as" if self.exact else "about as"
        evidence = (
            f"the sums of {what} {how}, {like} sums of {self.terms:,} terms do in {self.dtype}"
        )
        return Cause(
            HALF_ACCUMULATION,
            evidence,
            SUM_IN_FLOAT32,
            Freedom.ROUND_NUMBER if self.exact else Freedom.EVERY_ROW,
        )


def half_accumulation(op: OpCheck, stage: Stage, aims: tuple[Aim, ...]) -> Fault:
    """It has only a usual form and probes, since `accumulated` finds this fault for every op."""
    return Fault(HALF_ACCUMULATION, stage, usual=partial(_in_one_accumulator, op), aims=aims)


def _in_one_accumulator(op: OpCheck, sample: Sample) -> Guesses:
    cause, dtype = Cause(HALF_ACCUMULATION, ""), halves_of(sample)[0]
    if sample.model.reach == "channel":
        yield cause, sample.right._replace(value=half_sum(sample.channel_terms(), dtype, 1))
    elif reading := next((each for each in op.sums(sample) if each.are_added), None):
        yield cause, reading.rebuild([half_sum(each.terms, dtype, 1) for each in reading.sums])


def accumulated(sample: Sample, op: OpCheck, to_beat: float) -> Iterator[Fit]:
    """Simulating is slow, so it is done only where other sums would fit better than `to_beat`."""
    if sample.model.reach == "channel":
        yield from _over_rows(sample) if to_beat == np.inf else ()
        return
    for reading in op.sums(sample) if sample.has_whole_rows else ():
        if not reading.are_added:
            continue
        misfit = sample.misfit(reading.rebuild([each.found.value for each in reading.sums]))
        if not misfit or misfit * TIE >= to_beat:
            continue
        wrong = [each for each in reading.sums if _is_wrong(each)] or reading.sums[-1:]
        for dtype in halves_of(sample):
            if cause := _of_them_all(wrong, dtype):
                yield Fit(misfit, cause._replace(stage=reading.stage))
                if cause.freedom == Freedom.ROUND_NUMBER:
                    return


def _is_wrong(each: RecoveredSum) -> bool:
    return bool((np.abs(each.found.value - each.total) > each.allowed + 5 * each.found.noise).any())


def _of_them_all(sums: Sequence[RecoveredSum], dtype: DType) -> Cause | None:
    """The cause, worded for the last sum, if every sum errs as a half-precision one does."""
    for each in sums:
        if not (found := like_half_sums(each.terms, each.found, dtype)):
            return None
        cause = found.cause(each.name)
    return cause


def _over_rows(sample: Sample) -> Iterator[Fit]:
    observed = Estimate(sample.got, sample.model.arithmetic.v * np.abs(sample.got) / 2)
    misfit = sample.misfit(sample.right._replace(value=sample.got))
    for dtype in halves_of(sample):
        if misfit and (found := like_half_sums(sample.channel_terms(), observed, dtype)):
            yield Fit(misfit, found.cause("each channel")._replace(stage="accumulation"))


def half_sum(terms: HostArray, dtype: DType, lanes: int) -> HostArray:
    """Each row's sum in interleaved accumulators, with the dtype's digits but never overflowing."""
    rows, width = terms.shape
    steps = min(-(-width // lanes), _LONGEST_HALF_RUN)
    taken = terms[:, : steps * lanes]
    split = 2.0 ** (53 - dtype.bits.digits) + 1

    def shortened(values: HostArray) -> HostArray:
        # Veltkamp's splitting rounds to nearest, ties to even.
        raised = values * split
        return raised - (raised - values)

    padded = np.zeros((rows, steps * lanes))
    padded[:, : taken.shape[1]] = np.where(abs(taken) < 1, dtype.rounded(taken), shortened(taken))
    sums = np.zeros(rows * lanes)
    for step in padded.reshape(rows, steps, lanes).transpose(1, 0, 2).reshape(steps, -1):
        sums = shortened(sums + step)
    return shortened(row_sum(sums.reshape(rows, lanes)))


def like_half_sums(terms: HostArray, observed: Estimate, dtype: DType) -> HalfSums | None:
    total, size, v = row_sum(terms), row_sum(np.abs(terms)), dtype.bits.roundoff
    usable = (np.isfinite(size) & (size > 0)).ravel()
    usable &= ~(np.isinf(observed.noise) & np.isfinite(observed.value)).ravel()
    if not usable.any() or not np.isfinite(observed.value[usable]).all():
        return None
    terms, total, size = terms[usable], total[usable], size[usable]
    errors, noise = (observed.value[usable] - total) / size, observed.noise[usable] / size
    # How large the running sums get: signed terms mostly cancel.
    running = np.minimum(1, (np.abs(total) + np.sqrt(row_sum(terms**2))) / size)
    last_roundings = 5 * v * running + 3 * noise
    # Errors of the right size prove little. So the sums must also all fall short, as stalled
    # ones do, or be values of the half dtype.
    stalls = len(terms) >= 8 and (errors < 0).all()
    has_marks = stalls or any(
        _are_values_of(dtype, observed.value[usable] / n, observed.noise[usable] / n)
        for n in (1, terms.shape[1])
    )
    likeness = None
    for lanes in lane_counts(terms.shape[1]):
        simulated = (half_sum(terms, dtype, lanes) - total) / size
        gap, typical = np.abs(errors - simulated), np.median(np.abs(simulated))
        scatter = 1.5 * np.median(np.abs(simulated - np.median(simulated)))
        if len(terms) < 8:
            scatter = v * running * min(terms.shape[1] / lanes, 256) ** 0.5 / 4
        # Each row's error is the simulated one, far more closely than chance would have it.
        chance = np.median(np.abs(errors - (np.median(errors) if len(terms) > 2 else 0))) / 8
        if (gap <= last_roundings).all() and np.median(gap) < chance:
            return HalfSums(errors / running, terms.shape[1], dtype, len(terms) > 2)
        if (
            has_marks
            and np.mean(gap <= np.abs(simulated) / 2 + 5 * scatter + last_roundings) >= 0.85
            and (np.abs(errors) <= 3 * np.abs(simulated).max() + 5 * scatter + last_roundings).all()
            and np.median(np.abs(errors)) >= typical / 4
        ):
            # The kernel may differ from this order about as much as the reverse order does.
            backwards = (half_sum(terms[:, ::-1], dtype, lanes) - total) / size
            usual = np.hypot(2 * np.std(backwards - simulated), np.median(last_roundings))
            if len(terms) < 8 or np.std(errors - simulated) <= usual:
                likeness = HalfSums(errors / running, terms.shape[1], dtype, False)
    return likeness


def _are_values_of(dtype: DType, values: HostArray, noise: HostArray) -> bool:
    allowed = 5 * noise + 4 * FLOAT32.bits.roundoff * np.abs(values)
    # A value whose noise spans a step of the dtype is always near one of its values.
    if len(values) < 3 and (allowed >= dtype.bits.roundoff * np.abs(values)).all():
        return False
    return bool(np.mean(np.abs(dtype.rounded(values) - values) <= allowed) >= 0.85)


def halves_of(sample: Sample) -> tuple[DType, ...]:
    """A kernel that reads or writes one half dtype does not sum in the other."""
    used = (sample.model.arithmetic.dtype, sample.subject.operands["x"].layout.dtype)
    return tuple(dtype for dtype in HALVES if dtype in used) or HALVES


def lane_counts(terms: int) -> Iterator[int]:
    return (1 << power for power in range(terms.bit_length()))
