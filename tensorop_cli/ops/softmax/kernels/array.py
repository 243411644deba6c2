"""Softmax in plain array code, for NumPy and CuPy alike."""

import math

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.scaled import Scaled
from tensorop_cli.native.device import Device
from tensorop_cli.native.lines import in_three_axes
from tensorop_cli.ops.softmax.kernels.interface import ExpSums, Form, distances, merged_sums


class ArraySoftmax:
    def __init__(self, device: Device, dtype: DType) -> None:
        self._may_be_extreme = dtype == FLOAT64

    def exp_sums(self, form: Form, x: Array) -> ExpSums:
        return merged_sums(_rows(_signed(form, x), form), 0.0, abs(form.scale))

    def forward(self, form: Form, x: Array, out: Array, sums: ExpSums | None = None) -> Array:
        xp = namespace(x)
        top, rest = (_beside(x, form, each) for each in sums or self.exp_sums(form, x))
        apart = distances(_signed(form, x), top, abs(form.scale))
        return apart - xp.log1p(rest) if form.log else xp.exp(apart) / (1 + rest)

    def gradient_sums(self, form: Form, y: Array, dy: Array) -> Scaled:
        if not self._may_be_extreme:
            return Scaled(_rows(dy if form.log else dy * y, form).sum(axis=-1).reshape(-1), None)
        terms = Scaled.of(dy) if form.log else Scaled.of(dy).times(y)
        return Scaled._make(each.reshape(-1) for each in terms.summed((form.axis,)))

    def backward(
        self, form: Form, y: Array, dy: Array, out: Array, sums: Scaled | None = None
    ) -> Array:
        xp, (values, exponent) = namespace(y), sums or self.gradient_sums(form, y, dy)
        total = _beside(y, form, values)
        if not self._may_be_extreme:
            return form.scale * (dy - xp.exp(y) * total if form.log else y * (dy - total))
        taken = Scaled.of(total) if exponent is None else Scaled(total, _beside(y, form, exponent))
        if form.log:
            # exp(y) may underflow although its product with the sum does not.
            root = xp.exp(y / 2)
            taken = taken.times(root).times(root)
        common = xp.maximum(Scaled.of(dy).magnitudes(), taken.magnitudes())
        fraction, power = math.frexp(form.scale)
        dx = Scaled((Scaled.of(dy).at(common) - taken.at(common)) * fraction, common + power)
        return (dx if form.log else dx.times(y)).at()


def _signed(form: Form, x: Array) -> Array:
    return x if form.scale > 0 else x * (-1.0 if form.scale else 0.0)


def _rows(tile: Array, form: Form) -> Array:
    """NumPy sums pairwise only along a contiguous last axis."""
    lines = tile.reshape(in_three_axes(tile.shape, (form.axis,)))
    return namespace(tile).ascontiguousarray(lines.transpose(0, 2, 1))


def _beside(tile: Array, form: Form, per_row: Array) -> Array:
    return per_row.reshape(tuple(1 if a == form.axis else n for a, n in enumerate(tile.shape)))


KERNEL = ArraySoftmax
