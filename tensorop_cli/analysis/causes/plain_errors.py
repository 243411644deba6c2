"""Simple errors that no listed cause gives. They compete, so that no cause is bent to fit one."""

import numpy as np

from tensorop_cli.analysis.causes.cause import UNKNOWN, Cause, Freedom, Guesses
from tensorop_cli.analysis.model import Expected
from tensorop_cli.analysis.precision import PRECISIONS
from tensorop_cli.analysis.sample import Sample
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.store.tensor import HostArray

_LEAST_VALUES = 3


def plain_errors(sample: Sample) -> Guesses:
    want, bound, _ = sample.right
    usable = np.isfinite(want) & np.isfinite(sample.got) & (bound > 0)
    if usable.sum() < _LEAST_VALUES:
        return
    # With a row or two, any fault in the statistics is a factor or an offset.
    freedom = Freedom.ONE_NUMBER if len(want) >= _LEAST_VALUES else Freedom.ONE_NUMBER_FOR_ONE_ROW

    rounding = 2 * PRECISIONS[sample.subject.dtype or FLOAT64].roundoff

    def multiple_of(part: HostArray) -> float:
        error, part = ((each / bound)[usable] for each in (sample.got - want, part))
        return float(np.sum(error * part) / np.sum(part * part))

    parts = {"every value is": want}
    if "bias" in sample.arrays and sample.model.reach == "element":
        parts["before the bias, every value is"] = want - sample.arrays["bias"]
    for start, part in parts.items():
        excess = multiple_of(part)
        digits = (
            3 + max(0, -int(np.log10(abs(excess)))) if np.isfinite(np.log10(abs(excess))) else 3
        )
        cause = Cause(
            UNKNOWN, f"{start} {1 + excess:.{digits}g} times the right one", freedom=freedom
        )
        # The bias, and its share of the bound, are not stretched.
        share = np.nan_to_num(np.abs(part) / (np.abs(part) + np.abs(want - part)), nan=1)
        yield cause, Expected(want + excess * part, bound * (1 + share * (abs(1 + excess) - 1)))
    offset = multiple_of(np.ones_like(want))
    cause = Cause(UNKNOWN, f"every value is off by {offset:+.3g}", freedom=freedom)
    yield cause, Expected(want + offset, bound + rounding * abs(offset))
