"""Products of float64 values so large or small that only their mantissas may be multiplied.

Tiles are (samples, pixels, groups, channels, plane), in NumPy or CuPy alike.
"""

import math
from typing import NamedTuple

from tensorop_cli.kernels.interface import ORDINARY_EXPONENT, Array, Frame
from tensorop_cli.kernels.partials import NO_EXPONENT, namespace, scaled


class Scaled(NamedTuple):
    """`values * 2^exponent`, which need not fit in float64."""

    values: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array) -> "Scaled":
        return cls(*namespace(values).frexp(values))

    def times(self, factor: Array) -> "Scaled":
        fraction, exponent = Scaled.of(factor)
        return Scaled(self.values * fraction, self.exponent + exponent)

    def at(self, exponent: Array | int = 0) -> Array:
        """The numbers divided by `2^exponent`."""
        return scaled(self.values, self.exponent - exponent)

    def magnitudes(self) -> Array:
        """The exponent of each number. That of 0 is below all others."""
        fraction, exponent = Scaled.of(self.values)
        return namespace(fraction).where(fraction != 0, exponent + self.exponent, NO_EXPONENT)

    def summed(self, axes: tuple[int, ...]) -> "Scaled":
        """The axes stay, with size 1."""
        common = self.magnitudes().max(axis=axes, keepdims=True)
        # NumPy sums pairwise only along a contiguous run.
        kept = [axis for axis in range(common.ndim) if axis not in axes]
        terms = namespace(common).ascontiguousarray(self.at(common).transpose(*kept, *axes))
        return Scaled(terms.reshape(common.size, -1).sum(axis=-1).reshape(common.shape), common)


def is_ordinary(values: Array) -> bool:
    """Whether every finite non-zero magnitude is in the range that needs no rescaling."""
    magnitudes = abs(values)
    too_small = (magnitudes < 2.0**-ORDINARY_EXPONENT) & (magnitudes > 0)
    too_large = (magnitudes > 2.0**ORDINARY_EXPONENT) & (magnitudes < math.inf)
    return not bool((too_small | too_large).any())


def standardised(x: Array, frame: Frame) -> Scaled:
    xp = namespace(x)
    shift, offset, gain = (each[:, None, :, None, None] for each in frame[:3])
    if frame.exponent is not None:
        x = xp.ldexp(x, -frame.exponent[:, None, :, None, None])
    distance = x - shift - offset
    # A saved mean is not rescaled, and the distance from a huge one may overflow.
    overflowed = xp.isinf(distance)
    fraction, exponent = Scaled.of(xp.where(overflowed, x / 2 - shift / 2, distance))
    return Scaled(fraction, exponent + overflowed).times(gain)


def scale_and_shift(h: Scaled, weight: Array, bias: Array | None) -> Array:
    """`h * weight + bias`. The product may overflow where the sum fits."""
    product = h.times(weight[:, :, None])
    if bias is None:
        return product.at()
    total = product.at() + bias[:, :, None]
    xp = namespace(total)
    return xp.where(xp.isinf(total), (product.at(1) + bias[:, :, None] / 2) * 2, total)
