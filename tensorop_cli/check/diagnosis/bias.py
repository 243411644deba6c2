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
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.tensors.tensor import HostArray

_STANDARD_ERRORS = 5
# The standard deviation of three or four roundings together, in units of the largest one.
_SCATTER = 0.8
_MARGIN = 0.1


class BiasTest:
    def __init__(self, sample: Sample, op: OpCheck) -> None:
        self.sample, self._op, self._v = sample, op, sample.model.arithmetic.v
        want, sizes = sample.right.value, op.error_sizes(sample)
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
        bias = self._shared(values)
        shares = self.weights * self._want
        noise = self._v * _SCATTER * math.sqrt(_row_dots(shares, shares).sum())
        if not abs(bias) > _STANDARD_ERRORS * noise + _MARGIN * self._v:
            return None
        low, high = self._allowed
        return None if low <= bias <= high or self.order_of(values) else bias

    def order_of(self, values: HostArray) -> str | None:
        """The first order that gives every value, bit for bit."""
        unknown = self.weights == 0
        for name, low, high in chain(self._last_steps, self._op.orders(self.sample)):
            if (((low <= values) & (values <= high)) | (unknown & ~np.isfinite(values))).all():
                return name
        return None

    def _shared(self, values: HostArray) -> float:
        return float(_row_dots(self.weights, _only(self.weights != 0, values - self._want)).sum())

    @cached_property
    def _last_steps(self) -> list[Order]:
        return list(_last_steps(self.sample))

    @cached_property
    def _allowed(self) -> tuple[float, float]:
        shares = (self.weights * self._want).ravel()
        # Equal values are rounded alike, so count as one.
        alike = np.bincount(np.unique(self._want, return_inverse=True)[1].ravel(), shares)
        unlisted = self._op.shared_roundings(self.sample) * np.abs(shares).sum()
        reach = self._v * (_STANDARD_ERRORS * _SCATTER * np.linalg.norm(alike) + unlisted + _MARGIN)
        ends = [
            self._shared(np.where(self.weights * side > 0, order.high, order.low))
            for order in (self._last_steps[0], *self._op.orders(self.sample))
            for side in (-1, 1)
        ]
        return float(np.min([0, *ends]) - reach), float(np.max([0, *ends]) + reach)


def _only(kept: HostArray, values: HostArray) -> HostArray:
    return values if kept.all() else np.where(kept, values, 0)


def _row_dots(a: HostArray, b: HostArray) -> HostArray:
    return np.einsum("ij,ij->i", a, b)[:, None]  # type: ignore[no-any-return]


def _last_steps(sample: Sample) -> Iterator[Order]:
    """Float32 arithmetic, and then one rounding or truncation."""
    dtype, single = sample.model.arithmetic.dtype, sample.model.held_to(FLOAT32)
    measures = sample.measure(sample.arrays, single) if sample.has_whole_rows else None
    want, bound, _ = sample.expect(single, measures=measures)
    ends = want - bound, want + bound
    yield Order(f"computed in float32 and rounded once to {dtype}", *map(dtype.rounded, ends))
    name = f"computed in float32 and truncated to {dtype}, not rounded to the nearest"
    yield Order(name, *(_truncated(each, dtype) for each in ends))


def _truncated(values: HostArray, dtype: DType) -> HostArray:
    step = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - dtype.bits.digits), dtype.bits.smallest)
    return np.trunc(values / step) * step  # type: ignore[no-any-return]
