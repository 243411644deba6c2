"""`tail-unwritten`: the end of the output holds whatever was in the buffer."""

import numpy as np

from tensorop_cli.analysis.case import Case
from tensorop_cli.analysis.causes.cause import Cause, Freedom
from tensorop_cli.analysis.tally import Tally

_LEAST_TO_CALL_UNRELATED = 16


def tail_unwritten(case: Case) -> Cause | None:
    tally = case.tally
    tail = tally.places.tail() if tally else None
    if not tally or not tail or case.got.layout.dtype.kind == "complex":
        return None
    everything = tail.length == tail.size
    holds, freedom = _contents(case, tally), Freedom.ONE_NUMBER
    if holds is None and tail.length <= tail.size / 2 and _is_unrelated(tally):
        holds, freedom = "values unrelated to the right ones", Freedom.EVERY_ROW
    if holds is None or (everything and tally.mismatches < 2):
        return None
    if everything:
        fix = "see that the kernel ran, and that this is the buffer it wrote"
        return Cause("tail-unwritten", f"the whole output holds {holds}", fix, freedom)
    evidence = f"{tally.places.name_tail(tail)} {'holds' if tail.length == 1 else 'hold'} {holds}"
    fix = "handle what is left after the last whole block"
    if tail.axes and len(tail.axes) == 1:
        written = tail.size - tail.length
        block = written & -written
        if tail.length < block:
            evidence += f"; the {written:,} before are right, and a multiple of {block:,}"
    return Cause("tail-unwritten", evidence, fix, freedom)


def _contents(case: Case, tally: Tally) -> str | None:
    filler, sample = tally.filler, case.sample
    # One wrong value is always the same as itself.
    if filler is not None and (tally.mismatches > 1 or filler == 0 or np.isnan(filler)):
        return "NaN" if np.isnan(filler) else f"{filler:g}"
    if sample and sample.model.reach == "element" and sample.bad.any():
        for name in ("x", "dy"):
            if name in sample.arrays and (sample.got == sample.arrays[name])[sample.bad].all():
                return f"the values of {name}"
    return None


def _is_unrelated(tally: Tally) -> bool:
    _, got, want, _ = (np.array(each, float) for each in zip(*tally.examples, strict=True))
    if got.size < _LEAST_TO_CALL_UNRELATED:
        return False
    # Ranks, since stale memory holds NaNs and values of any size.
    ranks = [np.argsort(np.argsort(each)) for each in (got, want)]
    return bool(np.abs(np.corrcoef(np.array(ranks))).min() < min(0.5, 0.05 + 3 / np.sqrt(got.size)))
