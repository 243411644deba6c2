"""`half-overflow`: a power or a sum passed 65504, the largest float16."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import index_of
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32
from tensorop_cli.core.text import format_index, plural
from tensorop_cli.tensors.tensor import HostArray

HALF_LARGEST = FLOAT16.bits.largest
SATURATED = "the values fit {} held at 65504, the largest float16"


class Quantity(NamedTuple):
    """What may have overflowed in each row: a sum or, with a `centre`, one element's power."""

    size: HostArray
    name: str
    centre: HostArray | float | None = None

    def cause(self, sample: Sample, lost: HostArray, outcome: str) -> Cause:
        row, more = int(np.where(lost, self.size, 0).argmax()), int(lost.sum()) - 1
        outcome = f"{sample.row_name(row)} {outcome}"
        if more:
            in_full = len(lost) == sample.subject.rows.count
            outcome += f", like {'' if in_full else 'at least '}{plural(more, 'other')}"
        fix = "sum in float32"
        why = f"its {self.name} sum to {self.size[row, 0]:.3g}, and float16 ends at 65504"
        if self.centre is not None:
            fix = (
                f"convert to float32 before {'squaring' if self.name == 'square' else 'the power'}"
            )
            why = f"its largest {self.name}, {self.size[row, 0]:.3g}, exceeds float16"
        if self.centre is not None and sample.has_whole_rows:
            column = int(np.abs(sample.x - self.centre)[row].argmax())
            index = format_index(
                index_of(int(sample.positions[row, column]), sample.origin.x_shape)
            )
            why = f"x{index} = {sample.x[row, column]:.4g}, whose {self.name} exceeds float16"
        if self.size[row, 0] > FLOAT32.bits.largest:
            why += "; it is past float32 too"
            fix = "divide each row by its largest magnitude first, or work in float64"
        return Cause("half-overflow", f"{outcome}; {why}", fix)


def overflow_cause(
    sample: Sample, lost: HostArray, quantities: list[Quantity], blank_is: str
) -> Cause | None:
    """The first quantity that passes float16 in the rows that are lost, and only in those."""
    survived = ~lost & np.isfinite(sample.right.value).all(axis=1, keepdims=True)
    for quantity in quantities if lost.any() else ():
        # A sum in float16 falls short of the true one, and so overflows later.
        is_sum = quantity.centre is None
        early, late = (
            (0.9, 1 / (1 - stall_share(sample.measures.width))) if is_sum else (0.98, 1.02)
        )
        size = quantity.size / HALF_LARGEST
        if (size[lost] > early).all() and not (size[survived] > late).any():
            values = sample.got[np.where(lost, size, 0).argmax()]
            not_finite = "is NaN" if np.isnan(values).any() else "is infinite"
            outcome = blank_is if np.isfinite(values).all() else not_finite
            return quantity.cause(sample, lost, outcome)
    return None


def stall_share(width: int) -> float:
    """The most that a float16 sum of this many terms is taken to lose."""
    return min(0.9, (4 + width / 2) * FLOAT16.bits.roundoff)
