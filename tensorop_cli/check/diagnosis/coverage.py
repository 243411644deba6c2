"""Which elements were never written: they hold one value, an input, or unrelated values."""

from math import prod
from typing import Any

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.faults import Fault, Guesses
from tensorop_cli.check.places import Places
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom, Stage, Tail
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.check.tally import Tally
from tensorop_cli.tensors.tensor import HostArray

_LEAST_TO_CALL_UNRELATED = 16
BLOCK_SIZES = [1 << power for power in range(1, 14)]
_TAIL_FIX = "handle what is left after the last whole block"


def unwritten(case: Case) -> Cause | None:
    """From all the mismatches. Outside a tail the cause is unknown, and only its stage is given."""
    tally = case.tally
    if not tally or not tally.places or case.got.layout.dtype.kind == "complex":
        return None
    tail = tally.places.tail()
    everything = tail is not None and tail.length == tail.size
    holds, freedom = _contents(case, tally), Freedom.ONE_NUMBER
    if holds is None and _is_unrelated(tally):
        holds, freedom = "values unrelated to the right ones", Freedom.EVERY_ROW
        # A wrong address gives unrelated values too, so they must lie in a short tail.
        tail = tail if tail and tail.length <= tail.size / 2 else None
    if holds is None or (everything and tally.mismatches < 2):
        return None
    if tail:
        return _in_a_tail(tally.places, tail, holds, freedom)
    vague = freedom == Freedom.EVERY_ROW or (holds == "NaN" and not _is_regular(tally))
    return _elsewhere(tally.places, holds, vague)


def filled(sample: Sample) -> tuple[Cause, HostArray] | None:
    """Wrong elements that hold one value and make whole rows or columns, beside other faults."""
    got, wrong = sample.got, sample.got[sample.bad]
    if sample.model.reach != "element" or not wrong.size:
        return None
    values, counts = np.unique(wrong, return_counts=True)
    filler = values[counts.argmax()]
    same = np.isnan(got) if np.isnan(filler) else got == filler
    rows, columns = (
        same.all(axis, keepdims=True) & sample.bad.any(axis, keepdims=True) for axis in (1, 0)
    )
    lines: Any = rows | (columns & (len(got) > 1))
    if not lines.any() or lines.all():
        return None
    whole = got.size == prod(sample.subject.shape)
    places = Places(
        sample.subject.shape if whole else got.shape, sample.origin.channel_axis if whole else None
    )
    places.add(sample.positions[lines] if whole else np.flatnonzero(lines))
    holds, tail = _format_filler(filler), places.tail()
    cause = (
        _in_a_tail(places, tail, holds, Freedom.NONE) if tail else _elsewhere(places, holds, False)
    )
    return cause._replace(
        evidence="among the rows looked at, " * (not whole) + cause.evidence
    ), lines


def _in_a_tail(places: Places, tail: Tail, holds: str, freedom: Freedom) -> Cause:
    evidence = f"{places.name_tail(tail)} {'holds' if tail.length == 1 else 'hold'} {holds}"
    fix = _TAIL_FIX
    written = tail.size - tail.length
    if not written:
        evidence = f"the whole output holds {holds}"
        fix = "see that the kernel ran, and that this is the buffer it wrote"
    elif len(tail.axes) == 1 and tail.length < (block := written & -written):
        evidence += f"; the {written:,} before are right, and a multiple of {block:,}"
    return Cause("tail-unwritten", evidence, fix, freedom, stage="coverage")


def _elsewhere(places: Places, holds: str, vague: bool) -> Cause:
    """If `vague`, the cause ranks below any other stage that fits."""
    evidence = f"the wrong elements hold {holds}, as if never written; they are {places.describe()}"
    fix = "see that the grid, the loop's steps and the store's mask reach every element"
    freedom = Freedom.LAST_RESORT if vague else Freedom.UNNAMED_PLACES
    return Cause(UNKNOWN, evidence, fix, freedom, stage="coverage")


def _is_regular(tally: Tally) -> bool:
    """Whether the mismatches lie as an index would put them, and not as the data would."""
    width = tally.subject.rows.width if tally.subject.model.reach == "element" else 1
    rows = np.unique([position // width for position, *_ in tally.examples])
    in_part = tally.mismatches % width != 0 or tally.mismatches < len(rows) * width
    return in_part or (len(rows) > 2 and len(np.unique(np.diff(rows))) <= 2)


def _format_filler(filler: float) -> str:
    return "NaN" if np.isnan(filler) else f"{filler:g}"


def unread_tail(stage: Stage) -> Fault:
    return Fault("tail-unwritten", stage, (_whole_blocks_only,))


def _whole_blocks_only(sample: Sample) -> Guesses:
    """A loop that stops at its last whole block takes its sums from less than the row."""
    n = sample.measures.width
    lengths = {n - n % block for block in BLOCK_SIZES} - {0, n}
    for taken in sorted(lengths, reverse=True) if sample.has_whole_rows else ():
        head = {name: each[:, :taken] for name, each in sample.arrays.items()}
        expected = sample.expect(measures=sample.measure(head))
        evidence = f"the sums leave out the last {n - taken:,} of each row's {n:,} values"
        cause = Cause("tail-unwritten", evidence, _TAIL_FIX)
        tail = sample.got[:, taken:]
        if tail.size and (np.isnan(tail).all() or (tail == tail[0, 0]).all()):
            if not sample.excess(expected)[:, taken:].max() <= FIT:
                evidence += f", where the output holds {tail[0, 0]:g}"
                expected = expected._replace(value=np.hstack([expected.value[:, :taken], tail]))
                cause = cause._replace(evidence=evidence, stage="coverage")
        # If most of one block is left out, the loop more likely stopped after the first.
        elif taken & taken - 1 == 0 and n - taken > taken / 4:
            cause = cause._replace(freedom=Freedom.ONE_NUMBER)
        yield cause, expected


def _contents(case: Case, tally: Tally) -> str | None:
    filler, sample = tally.filler, case.sample
    # One wrong value is always the same as itself.
    if filler is not None and (tally.mismatches > 1 or filler == 0 or np.isnan(filler)):
        return _format_filler(filler)
    if sample and sample.model.reach == "element" and sample.bad.any():
        for name in sample.model.data:
            if name in sample.arrays and (sample.got == sample.arrays[name])[sample.bad].all():
                return f"the values of {name}"
    return None


def _is_unrelated(tally: Tally) -> bool:
    _, got, want, _ = (np.array(each, float) for each in zip(*tally.examples, strict=True))
    if got.size < _LEAST_TO_CALL_UNRELATED:
        return False
    # Wrong arithmetic can spoil every value as thoroughly, but leaves them finite and as large.
    if tally.mismatches > prod(tally.subject.shape) / 2 and np.isfinite(got).all():
        sizes = np.median(np.abs(got)), np.median(np.abs(want))
        if max(sizes) < 30 * min(sizes):
            return False
    # Ranks, since stale memory holds NaNs and values of any size.
    ranks = [np.argsort(np.argsort(each)) for each in (got, want)]
    return bool(np.abs(np.corrcoef(np.array(ranks))).min() < min(0.5, 0.05 + 3 / np.sqrt(got.size)))
