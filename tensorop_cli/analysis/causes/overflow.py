"""`half-overflow`: a square or a sum passed 65504, the largest float16."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Origin
from tensorop_cli.analysis.causes.cause import ROUND_NUMBER, Cause, Guesses, row_name
from tensorop_cli.analysis.causes.statistics import Implied, expect_statistics, model_of
from tensorop_cli.analysis.model import Expected
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import PRECISIONS, coarser
from tensorop_cli.analysis.rows import index_of
from tensorop_cli.analysis.sample import FIT, Sample
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.analysis.wording import format_index, format_share
from tensorop_cli.core.dtypes import FLOAT16
from tensorop_cli.core.text import plural
from tensorop_cli.store.tensor import HostArray

_LARGEST, _ROUNDOFF = PRECISIONS[FLOAT16].largest, PRECISIONS[FLOAT16].roundoff


class _Quantity(NamedTuple):
    """What may have overflowed in each row. With a `centre`, it is one element's power."""

    size: HostArray
    name: str
    centre: HostArray | float | None = None


def typical_overflow(sample: Sample, origin: Origin) -> Guesses:
    """Rows are lost if their squares, or even one of them, pass float16."""
    model, m = model_of(sample), sample.measures
    for quantity in _of_normalisation(sample):
        if (lost := quantity.size > _LARGEST).any():
            row = int(np.where(lost, quantity.size, 0).argmax())
            cause = _cause(
                sample,
                origin,
                quantity,
                row,
                f"{row_name(sample, origin, row)} is lost",
                ROUND_NUMBER,
            )
            expected = expect_statistics(sample, None, np.where(lost, np.inf, m.variance))
            yield cause._replace(price=1.1), expected
    if (m.width * m.variance > _LARGEST).any():
        fix, loose = "square and sum in float32", _in_float16(model)
        evidence = "the values fit {} held at 65504, the largest float16"
        squares = np.minimum((sample.x - m.mean) ** 2, _LARGEST).mean(axis=1, keepdims=True)
        for what, variance in (
            ("a sum of squares", np.minimum(m.variance, _LARGEST / m.width)),
            ("squares", squares),
        ):
            cause = Cause("half-overflow", evidence.format(what), fix)
            yield cause, expect_statistics(sample, None, variance, loose)


def half_overflow(sample: Sample, origin: Origin, implied: Implied) -> Guesses:
    model, m, got = model_of(sample), sample.measures, sample.got
    if model.reach == "channel":
        return
    emptied = expect_statistics(sample, None, np.full_like(m.variance, np.inf))
    blank = (sample.excess(emptied) <= FIT) & (model.output != "mean")
    lost = (blank | ~np.isfinite(got)).all(axis=1, keepdims=True)
    lost &= sample.bad.any(axis=1, keepdims=True)
    if not lost.any():
        return
    # The rows that did not overflow still went through float16.
    reach, mean, variance = _stall(m.width), None, None
    if implied.mean:
        shift = reach * np.hypot(m.mean, m.spread)
        mean = np.clip(implied.mean.value, m.mean - shift, m.mean + shift)
    if implied.variance:
        most = (m.variance + m.mean**2 * reach) * (1 + reach)
        variance = np.clip(implied.variance.value, m.variance * (1 - reach), most)
    others = expect_statistics(sample, mean, variance, _in_float16(model))
    blank_is = "equals the bias" if "bias" in sample.arrays and model.output == "y" else "is 0"
    for cause in _explanations(sample, origin, lost, _of_normalisation(sample), blank_is):
        wrong = sample.bad.any(axis=1, keepdims=True) & ~lost
        if wrong.any() and implied.variance:
            off = format_share(
                float(np.nanmax(np.abs(implied.variance.value / m.variance - 1)[wrong]))
            )
            rest = f"; in other rows float16 leaves the variance off by up to {off}"
            cause = cause._replace(evidence=cause.evidence + rest)
        yield cause, others._replace(value=np.where(lost, got, others.value))


def overflowing_norm(sample: Sample, origin: Origin) -> Guesses:
    assert isinstance(sample.model, PNorm)
    p, m, got = sample.model.p, sample.measures, sample.got
    lost = sample.bad & (~np.isfinite(got) if p > 0 else got == 0)
    power = "square" if p == 2 else f"power {p:g}"
    quantities = [
        _Quantity(m.norm**p, "magnitudes" if p == 1 else "squares" if p == 2 else "powers")
    ]
    if p > 1:
        quantities.insert(0, _Quantity(np.maximum(m.high, -m.low) ** p, power, 0.0))
    bound = (
        m.error + m.norm * np.abs(np.expm1(np.log1p(-_stall(m.width)) / p)) + 4 * _ROUNDOFF * m.norm
    )
    for cause in _explanations(sample, origin, lost, quantities, "is 0") if lost.any() else ():
        yield cause, Expected(np.where(lost, got, m.norm), bound)
    if (held := quantities[-1].size > _LARGEST).any():
        evidence = "the values fit a sum held at 65504, the largest float16"
        value = np.where(held, _LARGEST ** (1 / p), m.norm)
        yield (
            Cause("half-overflow", evidence, "sum in float32"),
            Expected(value, value * 4 * _ROUNDOFF),
        )


def _of_normalisation(sample: Sample) -> Iterator[_Quantity]:
    m = sample.measures
    total = _Quantity(np.abs(m.mean) * m.width, "values")
    if model_of(sample).output != "mean":
        yield _Quantity(np.maximum(m.high - m.mean, m.mean - m.low) ** 2, "square", m.mean)
        yield _Quantity(np.maximum(m.high, -m.low) ** 2, "square", 0.0)
        yield _Quantity(m.width * m.variance, "squares")
        yield _Quantity(m.width * (m.variance + m.mean**2), "squares")
    yield total


def _explanations(
    sample: Sample, origin: Origin, lost: HostArray, quantities: Iterable[_Quantity], blank_is: str
) -> Iterator[Cause]:
    """The first quantity that passes float16 in the rows that are lost, and only in those."""
    kept = ~lost & np.isfinite(sample.right.value).all(axis=1, keepdims=True)
    for quantity in quantities:
        # A sum in float16 falls short of the true one, and so overflows later.
        is_sum = quantity.centre is None
        early, late = (0.9, 1 / (1 - _stall(sample.measures.width))) if is_sum else (0.98, 1.02)
        size = quantity.size / _LARGEST
        if (size[lost] > early).all() and not (size[kept] > late).any():
            row = int(np.where(lost, size, 0).argmax())
            values = sample.got[row]
            outcome = (
                "is NaN"
                if np.isnan(values).any()
                else "is infinite"
                if np.isinf(values).any()
                else blank_is
            )
            more = int(lost.sum()) - 1
            likewise = f", like at least {plural(more, 'other')}" * (more > 0)
            yield _cause(
                sample,
                origin,
                quantity,
                row,
                f"{row_name(sample, origin, row)} {outcome}{likewise}",
                1.0,
            )
            return


def _cause(
    sample: Sample, origin: Origin, quantity: _Quantity, row: int, outcome: str, price: float
) -> Cause:
    if quantity.centre is None or not sample.has_whole_rows:
        what = (
            f"its {quantity.name} sum to"
            if quantity.centre is None
            else f"its largest {quantity.name} is"
        )
        evidence = f"{outcome}; {what} {quantity.size[row, 0]:.3g}, and float16 ends at 65504"
        return Cause("half-overflow", evidence, "square and sum in float32", price)
    column = int(np.abs(sample.x - quantity.centre)[row].argmax())
    index = format_index(index_of(int(sample.positions[row, column]), origin.x_shape))
    evidence = (
        f"{outcome}; x{index} = {sample.x[row, column]:.4g}, whose {quantity.name} exceeds float16"
    )
    verb = "squaring" if quantity.name == "square" else "raising to the power"
    return Cause("half-overflow", evidence, f"convert to float32 before {verb}", price)


def _stall(width: int) -> float:
    """The most that a float16 sum of this many terms is taken to lose."""
    return min(0.9, (4 + width / 2) * _ROUNDOFF)


def _in_float16(model: Normalisation) -> Normalisation:
    return model._replace(
        arithmetic=Arithmetic(coarser(model.arithmetic.dtype, FLOAT16) or FLOAT16)
    )


def norm_would_overflow(sample: Sample) -> bool:
    assert isinstance(sample.model, PNorm)
    m = sample.measures
    return bool((np.isfinite(sample.right.value) & (m.norm**sample.model.p > _LARGEST)).any())
