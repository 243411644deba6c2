"""Testing the errors of a half-precision output together, and naming its order of roundings.

An element's bound allows its worst rounding, which is enough to hide a small fault. But roundings
average out, and a fault does not.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from tensorop_cli.check.diagnosis.faults import OpCheck, Order
from tensorop_cli.check.float8 import is_float8, last_rounding, lost_by_rounding, nearest
from tensorop_cli.check.row_fit import fit_rows
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.tensors.tensor import HostArray

_STANDARD_ERRORS = 5
# The standard deviation of three or four roundings together, in units of the largest one.
_SCATTER = 0.8
_MARGIN = 0.1
# In the same units: a sum and its reciprocal, both rounded; and the scatter of one rounding.
_OF_A_DIVISOR, _LEAST_SCATTER = 1.5, 0.4
_LEAST_CHANNELS = 3


class BiasTest:
    def __init__(self, sample: Sample, op: OpCheck) -> None:
        self.sample, self._op, self._v = sample, op, sample.model.arithmetic.v
        want, sizes = sample.right.value, op.error_sizes(sample)
        dtype = sample.subject.dtype
        self._float8 = dtype if is_float8(dtype) else None
        if self._float8:
            sizes = sample.right.bound + last_rounding(np.abs(want), dtype)
        usable = np.isfinite(want + sizes + sample.got) & (sizes > 0)
        weights, self._want = _only(usable, 1 / sizes), _only(usable, want)
        terms = op.row_terms(sample) if sample.model.reach == "element" else None
        parts = [want]
        if terms and terms.stage == "statistics" and np.all(terms.terms[0].right == 1):
            parts = [each.values for each in terms.terms]
        part, *others = (_only(usable, each * weights) for each in parts)
        # What a row's other numbers could give, such as a rounded mean, is no bias.
        for other in others:
            size = _row_dots(other, other)
            part -= np.where(size > 0, _row_dots(part, other) / size, 0) * other
        total = _row_dots(part, part).sum()
        self.weights: HostArray = weights * part * (1 / total) if total > 0 else 0 * weights
        """The errors, summed with these weights, give the factor that they share."""

    def bias_of(self, values: HostArray) -> float | None:
        """None if sound roundings could have left it."""
        if self._float8:
            return self._float8_bias(values, self._float8)
        bias = self._shared(values)
        found = bias if self._is_past_rounding(bias) else self._plain_factor(values, bias)
        return None if found is None or self.order_of(values) else found

    def order_of(self, values: HostArray) -> str | None:
        """The first order that gives every value, bit for bit."""
        if self._float8:
            return None
        unknown = self.weights == 0
        for name, low, high in chain(self._last_steps, self._op.orders(self.sample)):
            if (((low <= values) & (values <= high)) | (unknown & ~np.isfinite(values))).all():
                return name
        return None

    def _is_past_rounding(self, bias: float) -> bool:
        shares = self.weights * self._want
        noise = self._v * _SCATTER * math.sqrt(_row_dots(shares, shares).sum())
        if not abs(bias) > _STANDARD_ERRORS * noise + _MARGIN * self._v:
            return False
        low, high = self._allowed
        return not low <= bias <= high

    def _plain_factor(self, values: HostArray, bias: float) -> float | None:
        """Values that scatter by one rounding about a sound kernel's have had no other roundings.

        So each tells the factor equally well, even where a few outweigh the rest in `bias`.
        """
        v, fits = self._v, []
        if not abs(bias) > v:
            return None
        want, bound = self._in_float32
        usable = (bound + self.sample.model.arithmetic.tiny < v * np.abs(want) / 4) & (values != 0)
        for each in self._op.before_last_rounding(self.sample) if usable.any() else ():
            ratios = values[usable] / each[usable] - 1
            fits.append((float(np.nan_to_num(ratios.std(), nan=np.inf)), float(ratios.mean())))
        if (scatter := min(fits, default=(math.inf,))[0]) > v:
            return None
        chance = len(np.unique(want[usable])) ** -0.5
        factor = min((f for s, f in fits if s <= scatter * (1 + 3 * chance)), key=abs)
        noise = max(scatter, _LEAST_SCATTER * v) * chance
        is_biased = factor * np.sign(bias) > _OF_A_DIVISOR * v + _STANDARD_ERRORS * noise
        return factor if is_biased else None

    def _float8_bias(self, values: HostArray, dtype: DType) -> float | None:
        """The last rounding has a bias of its own, so each sound result is rounded likewise."""
        want, bound, (low, high) = self._want, self.sample.right.bound, self._allowed
        own = self._shared(nearest(want, dtype))
        least, most = (
            self._shared(nearest(want * (1 + each), dtype))
            for each in (low - self._v, high + self._v)
        )
        # Only a value that is near the middle of a step can be rounded either way.
        steps = nearest(want + bound, dtype) - nearest(want - bound, dtype)
        noise = self._together(_only(self.weights != 0, self.weights * steps / 2))
        found, reach = self._shared(nearest(values, dtype)), _STANDARD_ERRORS * noise
        is_sound = min(least, own) - reach <= found <= max(most, own) + reach
        return None if is_sound or math.isnan(found + reach) else found - own

    def _together(self, errors: HostArray) -> float:
        """Their sum in quadrature. Equal values are rounded alike, so count as one."""
        labels = np.unique(self._want, return_inverse=True)[1]
        return float(np.linalg.norm(np.bincount(labels.ravel(), errors.ravel())))

    def _shared(self, values: HostArray) -> float:
        return float(_row_dots(self.weights, _only(self.weights != 0, values - self._want)).sum())

    @cached_property
    def _last_steps(self) -> list[Order]:
        want, bound = self._in_float32
        return list(_last_steps((want - bound, want + bound), self.sample.model.arithmetic.dtype))

    @cached_property
    def _in_float32(self) -> tuple[HostArray, HostArray]:
        """The right values, and their bound."""
        sample, single = self.sample, self.sample.model.held_to(FLOAT32)
        measures = sample.measure(sample.arrays, single) if sample.has_whole_rows else None
        return sample.expect(single, measures=measures)[:2]

    @cached_property
    def _allowed(self) -> tuple[float, float]:
        shares = (self.weights * self._want).ravel()
        unlisted = self._op.shared_roundings(self.sample) * np.abs(shares).sum()
        noise = _STANDARD_ERRORS * _SCATTER * self._together(shares)
        reach = self._v * (noise + unlisted + _MARGIN)
        ends = [
            self._shared(np.where(self.weights * side > 0, order.high, order.low))
            for order in (self._last_steps[0], *self._op.orders(self.sample))
            for side in (-1, 1)
        ]
        return float(np.min([0, *ends]) - reach), float(np.max([0, *ends]) + reach)


def channel_bias(sample: Sample, op: OpCheck) -> tuple[float, HostArray] | None:
    """With its weights. Each channel has errors of its own, which its wide bound allows for."""
    if len(sample.got) < _LEAST_CHANNELS or not (limits := op.factor_range(sample)):
        return None
    fit = fit_rows(sample.got.T, sample.right.value.T, [1.0])
    lost = lost_by_rounding(sample.got.T, sample.subject.dtype)
    factor, reach = fit.factor.item(), (fit.doubt + fit.moved_by(lost)).item()
    is_biased = factor < limits[0] - reach or factor > limits[1] + reach
    return (factor - 1, fit.weights.T) if is_biased else None


def _only(kept: HostArray, values: HostArray) -> HostArray:
    return values if kept.all() else np.where(kept, values, 0)


def _row_dots(a: HostArray, b: HostArray) -> HostArray:
    return np.einsum("ij,ij->i", a, b)[:, None]  # type: ignore[no-any-return]


def _last_steps(ends: tuple[HostArray, HostArray], dtype: DType) -> Iterator[Order]:
    """Float32 arithmetic, which leaves values between these, and one rounding or truncation."""
    yield Order(f"computed in float32 and rounded once to {dtype}", *map(dtype.rounded, ends))
    name = f"computed in float32 and truncated to {dtype}, not rounded to the nearest"
    yield Order(name, *(_truncated(each, dtype) for each in ends))


def _truncated(values: HostArray, dtype: DType) -> HostArray:
    step = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - dtype.bits.digits), dtype.bits.smallest)
    return np.trunc(values / step) * step  # type: ignore[no-any-return]
