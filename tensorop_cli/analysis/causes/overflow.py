"""`half-overflow`: a square or a sum passed 65504, the largest float16."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Origin
from tensorop_cli.analysis.causes.cause import Cause, Freedom, Guesses, row_name
from tensorop_cli.analysis.causes.statistics import Implied, expect_statistics, model_of
from tensorop_cli.analysis.model import Expected
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import PRECISIONS, coarser
from tensorop_cli.analysis.rows import index_of
from tensorop_cli.analysis.sample import FIT, Sample
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.analysis.wording import format_index, format_share
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32
from tensorop_cli.core.text import plural
from tensorop_cli.store.tensor import HostArray

_LARGEST, _ROUNDOFF = PRECISIONS[FLOAT16].largest, PRECISIONS[FLOAT16].roundoff
_HELD = "the values fit {} held at 65504, the largest float16"


class _Quantity(NamedTuple):
    """What may have overflowed in each row: a sum or, with a `centre`, one element's power."""

    size: HostArray
    name: str
    centre: HostArray | float | None = None

    def cause(self, sample: Sample, origin: Origin, lost: HostArray, outcome: str) -> Cause:
        row, more = int(np.where(lost, self.size, 0).argmax()), int(lost.sum()) - 1
        outcome = f"{row_name(sample, origin, row)} {outcome}"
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
            index = format_index(index_of(int(sample.positions[row, column]), origin.x_shape))
            why = f"x{index} = {sample.x[row, column]:.4g}, whose {self.name} exceeds float16"
        if self.size[row, 0] > PRECISIONS[FLOAT32].largest:
            why += "; it is past float32 too"
            fix = "divide each row by its largest magnitude first, or work in float64"
        return Cause("half-overflow", f"{outcome}; {why}", fix)


def typical_overflow(sample: Sample, origin: Origin) -> Guesses:
    """An infinite variance, or one that saturates, and no other error."""
    m = sample.measures
    for quantity in _of_a_normalisation(sample):
        if (lost := quantity.size > _LARGEST).any():
            cause = quantity.cause(sample, origin, lost, "has an rstd of 0")
            expected = expect_statistics(sample, None, np.where(lost, np.inf, m.variance))
            yield cause._replace(freedom=Freedom.ONE_NUMBER), expected
    if (m.width * m.variance > _LARGEST).any():
        squares = np.minimum((sample.x - m.mean) ** 2, _LARGEST).mean(axis=1, keepdims=True)
        held = {"a sum of squares": np.minimum(m.variance, _LARGEST / m.width), "squares": squares}
        for what, variance in held.items():
            cause = Cause("half-overflow", _HELD.format(what), "square and sum in float32")
            yield cause, expect_statistics(sample, None, variance, _in_float16(sample))


def half_overflow(sample: Sample, origin: Origin, implied: Implied) -> Guesses:
    model, m, got = model_of(sample), sample.measures, sample.got
    if model.reach == "channel":
        return
    emptied = expect_statistics(sample, None, np.full_like(m.variance, np.inf))
    blank = (sample.excess(emptied) <= FIT) & (model.output != "mean")
    wrong = np.any(sample.bad, axis=1, keepdims=True)
    lost: HostArray = wrong & (blank | ~np.isfinite(got)).all(axis=1, keepdims=True)
    blank_is = "equals the bias" if "bias" in sample.arrays and model.output == "y" else "is 0"
    cause = _explanation(sample, origin, lost, _of_a_normalisation(sample), blank_is)
    if cause is None:
        return
    # The rows that did not overflow still went through float16.
    reach, mean, variance = _stall(m.width), None, None
    if implied.mean:
        shift = reach * np.hypot(m.mean, m.spread)
        mean = np.clip(implied.mean.value, m.mean - shift, m.mean + shift)
    if implied.variance:
        most = (m.variance + m.mean**2 * reach) * (1 + reach)
        variance = np.clip(implied.variance.value, m.variance * (1 - reach), most)
        if (others := wrong & ~lost).any():
            off = format_share(float(np.abs(variance / m.variance - 1)[others].max()))
            evidence = f"{cause.evidence}; other rows' variances are off by up to {off}"
            cause = cause._replace(evidence=evidence, freedom=Freedom.RANGE_OF_OVERFLOW)
    expected = expect_statistics(sample, mean, variance, _in_float16(sample))
    yield cause, expected._replace(value=np.where(lost, got, expected.value))


def typical_norm_overflow(sample: Sample, origin: Origin) -> Guesses:
    p, m = _power(sample), sample.measures
    value = np.where(m.norm**p > _LARGEST, np.inf if p > 0 else 0, m.norm)
    yield Cause("half-overflow", ""), sample.right._replace(value=value)


def norm_overflow(sample: Sample, origin: Origin) -> Guesses:
    p, m, got = _power(sample), sample.measures, sample.got
    total = _Quantity(m.norm**p, {1.0: "magnitudes", 2.0: "squares"}.get(p, "powers"))
    peak = _Quantity(np.maximum(m.high, -m.low) ** p, "square" if p == 2 else "power", 0.0)
    lost = sample.bad & (~np.isfinite(got) if p > 0 else got == 0)
    if cause := _explanation(sample, origin, lost, [peak, total] if p > 1 else [total], "is 0"):
        relative = np.abs(np.expm1(np.log1p(-_stall(m.width)) / p)) + 4 * _ROUNDOFF
        yield cause, Expected(np.where(lost, got, m.norm), m.error + relative * m.norm)
    if (held := total.size > _LARGEST).any():
        value = np.where(held, np.power(_LARGEST, 1 / p), m.norm)
        cause = Cause("half-overflow", _HELD.format("a sum"), "sum in float32")
        yield cause, Expected(value, value * 4 * _ROUNDOFF)


def _of_a_normalisation(sample: Sample) -> list[_Quantity]:
    m = sample.measures
    total = _Quantity(np.abs(m.mean) * m.width, "values")
    if model_of(sample).output == "mean":
        return [total]
    return [
        _Quantity(np.maximum(m.high - m.mean, m.mean - m.low) ** 2, "square", m.mean),
        _Quantity(np.maximum(m.high, -m.low) ** 2, "square", 0.0),
        _Quantity(m.width * m.variance, "squares"),
        _Quantity(m.width * (m.variance + m.mean**2), "squares"),
        total,
    ]


def _explanation(
    sample: Sample, origin: Origin, lost: HostArray, quantities: list[_Quantity], blank_is: str
) -> Cause | None:
    """The first quantity that passes float16 in the rows that are lost, and only in those."""
    kept = ~lost & np.isfinite(sample.right.value).all(axis=1, keepdims=True)
    for quantity in quantities if lost.any() else ():
        # A sum in float16 falls short of the true one, and so overflows later.
        is_sum = quantity.centre is None
        early, late = (0.9, 1 / (1 - _stall(sample.measures.width))) if is_sum else (0.98, 1.02)
        size = quantity.size / _LARGEST
        if (size[lost] > early).all() and not (size[kept] > late).any():
            values = sample.got[np.where(lost, size, 0).argmax()]
            not_finite = "is NaN" if np.isnan(values).any() else "is infinite"
            outcome = blank_is if np.isfinite(values).all() else not_finite
            return quantity.cause(sample, origin, lost, outcome)
    return None


def _stall(width: int) -> float:
    """The most that a float16 sum of this many terms is taken to lose."""
    return min(0.9, (4 + width / 2) * _ROUNDOFF)


def _in_float16(sample: Sample) -> Normalisation:
    model = model_of(sample)
    return model._replace(
        arithmetic=Arithmetic(coarser(model.arithmetic.dtype, FLOAT16) or FLOAT16)
    )


def _power(sample: Sample) -> float:
    assert isinstance(sample.model, PNorm)
    return sample.model.p
