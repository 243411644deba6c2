"""Simple errors that no listed cause gives. They compete, so that no cause is forced to fit one."""

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.tensors.tensor import HostArray

_LEAST_VALUES = 3


def plain_errors(sample: Sample) -> Guesses:
    added = sample.model.added_last
    want, bound, _ = sample.right
    usable = np.isfinite(want) & np.isfinite(sample.got) & (bound > 0)
    usable &= True if sample.ignored is None else ~sample.ignored
    if usable.sum() < _LEAST_VALUES:
        return
    # With a row or two, any fault in the statistics is a factor or an offset.
    freedom = Freedom.ONE_NUMBER if len(want) >= _LEAST_VALUES else Freedom.ONE_NUMBER_FOR_ONE_ROW

    rounding = 2 * (sample.subject.dtype or FLOAT64).bits.roundoff

    def multiple_of(part: HostArray) -> float:
        error, part = ((each / bound)[usable] for each in (sample.got - want, part))
        return float(np.sum(error * part) / np.sum(part * part))

    parts = {"every value is": want}
    if added in sample.arrays and sample.model.reach == "element":
        parts[f"before the {added}, every value is"] = want - sample.arrays[added]
    for start, part in parts.items():
        excess = multiple_of(part)
        digits = (
            3 + max(0, -int(np.log10(abs(excess)))) if np.isfinite(np.log10(abs(excess))) else 3
        )
        cause = Cause(
            UNKNOWN, f"{start} {1 + excess:.{digits}g} times the right one", freedom=freedom
        )
        # What was added, and its share of the bound, are not stretched.
        share = np.nan_to_num(np.abs(part) / (np.abs(part) + np.abs(want - part)), nan=1)
        yield cause, Expected(want + excess * part, bound * (1 + share * (abs(1 + excess) - 1)))
    offset = multiple_of(np.ones_like(want))
    cause = Cause(UNKNOWN, f"every value is off by {offset:+.3g}", freedom=freedom)
    yield cause, Expected(want + offset, bound + rounding * abs(offset))
