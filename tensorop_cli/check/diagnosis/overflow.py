"""`half-overflow`: a power or a sum passed 65504, the largest float16."""

from functools import partial

import numpy as np

from tensorop_cli.check.diagnosis.faults import Fault, Guesses, OpCheck, Quantity, Sums
from tensorop_cli.check.model import Expected
from tensorop_cli.check.probe_values import Aim
from tensorop_cli.check.results import Cause, Freedom, Stage
from tensorop_cli.check.rows import index_of
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, coarser
from tensorop_cli.core.text import format_index, format_share, plural
from tensorop_cli.tensors.tensor import HostArray

_LARGEST = FLOAT16.bits.largest


def half_overflow(op: OpCheck, stage: Stage, aims: tuple[Aim, ...] = ()) -> Fault:
    """Without `aims` no probe shows it, so a match does not list it as not shown."""
    alone, usual = partial(_overflow_alone, op), partial(_usual_overflow, op)
    fitted = (partial(_overflow_in_float16, op),)
    return Fault("half-overflow", stage, (alone,), fitted, usual=usual if aims else None, aims=aims)


def _usual_overflow(op: OpCheck, sample: Sample) -> Guesses:
    for quantity in op.may_overflow(sample):
        if (lost := quantity.size > _LARGEST).any():
            cause = _cause(sample, quantity, lost, "has an infinite sum")
            yield cause._replace(freedom=Freedom.ONE_NUMBER), _overflowed(op, sample, lost)


def _overflow_alone(op: OpCheck, sample: Sample) -> Guesses:
    """A sum that is infinite or saturates, and no other error."""
    yield from _usual_overflow(op, sample)
    if not any((each.size > _LARGEST).any() for each in op.may_overflow(sample)):
        return
    reading = next(op.sums(_in_float16(sample)))
    *others, last = reading.sums
    lost_by_terms = row_sum(last.terms - np.clip(last.terms, -_LARGEST, _LARGEST))
    for what, total in {
        f"a sum of {last.name}": np.clip(last.total, -_LARGEST, _LARGEST),
        last.name: last.total - lost_by_terms,
    }.items():
        evidence = f"the values fit {what} held at 65504, the largest float16"
        expected = reading.rebuild([*(each.total for each in others), total])
        if (np.abs(total - last.total) > last.allowed).any():
            yield Cause("half-overflow", evidence, "compute and sum them in float32"), expected


def _overflow_in_float16(op: OpCheck, sample: Sample) -> Guesses:
    """Some rows are lost, and the others have the errors of float16 sums."""
    got, wrong = sample.got, np.asarray(sample.bad.any(axis=1, keepdims=True))
    # A sum in float16 falls short of the true one by at most this share, and so overflows later.
    shortfall = min(0.9, (4 + sample.measures.width / 2) * FLOAT16.bits.roundoff)
    quantities = [each for each in op.may_overflow(sample) if (each.size > 0.9 * _LARGEST).any()]
    if sample.model.reach == "channel" or not quantities:
        return
    is_blank = sample.excess(_overflowed(op, sample, np.ones_like(wrong))) <= FIT
    lost = wrong & (is_blank | ~np.isfinite(got)).all(axis=1, keepdims=True)
    if not lost.any() or not (cause := _of_lost_rows(sample, lost, quantities, shortfall)):
        return
    for reading in op.sums(_in_float16(sample)):
        totals, last = _plausible(reading, shortfall, sample.measures.width), reading.sums[-1]
        own = cause
        if (others := wrong & ~lost).any():
            off = format_share(float(np.abs(totals[-1] / last.total - 1)[others].max()))
            evidence = f"{cause.evidence}; other rows' sums of {last.name} are off by up to {off}"
            own = cause._replace(evidence=evidence, freedom=Freedom.RANGE_OF_OVERFLOW)
        expected = reading.rebuild(totals)
        yield own, expected._replace(value=np.where(lost, got, expected.value))


def _plausible(reading: Sums, share: float, width: int) -> list[HostArray]:
    """The kernel's sums, brought within a share of their terms' size from the right ones."""
    totals = []
    for each in reading.sums:
        reach = share * width * np.abs(each.terms).mean(axis=1, keepdims=True)
        totals.append(
            each.total + np.clip(np.nan_to_num(each.found.value - each.total), -reach, reach)
        )
    return totals


def _overflowed(op: OpCheck, sample: Sample, lost: HostArray) -> Expected:
    reading = next(op.sums(sample))
    *others, last = (each.total for each in reading.sums)
    return reading.rebuild([*others, np.where(lost, np.copysign(np.inf, last), last)])


def _in_float16(sample: Sample) -> Sample:
    dtype = coarser(sample.model.arithmetic.dtype, FLOAT16) or FLOAT16
    return sample.changed(model=sample.model.held_to(dtype))


def _of_lost_rows(
    sample: Sample, lost: HostArray, quantities: list[Quantity], shortfall: float
) -> Cause | None:
    """By the first quantity that passes float16 in the rows that are lost, and only in those."""
    survived = ~lost & np.isfinite(sample.right.value).all(axis=1, keepdims=True)
    for quantity in quantities:
        early, late = (0.9, 1 / (1 - shortfall)) if quantity.centre is None else (0.98, 1.02)
        size = quantity.size / _LARGEST
        if (size[lost] > early).all() and not (size[survived] > late).any():
            values, added = sample.got[np.where(lost, size, 0).argmax()], sample.model.added_last
            outcome = f"equals the {added}" if added in sample.arrays and values.any() else "is 0"
            if not np.isfinite(values).all():
                outcome = "is NaN" if np.isnan(values).any() else "is infinite"
            return _cause(sample, quantity, lost, outcome)
    return None


def _cause(sample: Sample, quantity: Quantity, lost: HostArray, outcome: str) -> Cause:
    sizes, name, centre = quantity
    row, more = int(np.where(lost, sizes, 0).argmax()), int(lost.sum()) - 1
    outcome, size = f"{sample.row_name(row)} {outcome}", sizes[row, 0]
    if more:
        in_full = len(lost) == sample.subject.rows.count
        outcome += f", like {'' if in_full else 'at least '}{plural(more, 'other')}"
    why, fix = f"its sum of {name} is {size:.3g}, and float16 ends at 65504", "sum in float32"
    if centre is not None:
        fix = f"convert to float32 before {'squaring' if name == 'square' else 'the power'}"
        why = f"its largest {name}, {size:.3g}, exceeds float16"
    if centre is not None and sample.has_whole_rows:
        column = int(np.abs(sample.x - centre)[row].argmax())
        index = format_index(index_of(int(sample.positions[row, column]), sample.origin.x_shape))
        why = f"x{index} = {sample.x[row, column]:.4g}, whose {name} exceeds float16"
    if size > FLOAT32.bits.largest:
        why += "; it is past float32 too"
        fix = "divide each row by its largest magnitude first, or work in float64"
    return Cause("half-overflow", f"{outcome}; {why}", fix)
