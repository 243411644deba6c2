"""Normalize in plain array code, for NumPy and CuPy alike."""

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.pnorm.kernels.array import ArrayPowers
from tensorop_cli.ops.pnorm.unit_length.passes import Divisors, Normalize


class ArrayNormalize(ArrayPowers):
    def whole(self, op: Normalize, x: Array, out: Array) -> Array:
        return op.in_two_steps(self, x, out)

    def divide(self, axes: Shape, x: Array, out: Array, divisors: Divisors) -> Array:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return x / divisors.first.reshape(shape) / divisors.second.reshape(shape)


KERNEL = ArrayNormalize
