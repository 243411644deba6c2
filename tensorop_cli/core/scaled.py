"""Float64 arithmetic that loses neither range nor the last bits, in NumPy or CuPy alike."""

import math
from typing import NamedTuple

from tensorop_cli.core.arrays import Array, namespace

ORDINARY_EXPONENT = 200
"""Compiled kernels take finite non-zero magnitudes from 2^-200 to 2^200, and never rescale.

Sums of products of three such values stay well inside float64's range. Only float64 data can lie
outside, and such a tile goes to the array kernels.
"""

_SERIAL_TERMS = 8

NO_EXPONENT = -(2**20)
"""Stands for the exponent of 0, below every real one."""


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
        return Scaled(pairwise_sum(terms.reshape(common.size, -1)).reshape(common.shape), common)


def pairwise_sum(terms: Array) -> Array:
    """Along the last axis, which is contiguous. The error grows as the logarithm of its length."""
    if namespace(terms).__name__ != "numpy":
        # CuPy's own sum gives each thread a long run to add from left to right.
        while (count := terms.shape[-1]) > _SERIAL_TERMS:
            half = count // 2
            folded = terms[..., :half] + terms[..., half : 2 * half]
            if count % 2:
                folded[..., :1] = folded[..., :1] + terms[..., -1:]
            terms = folded
    return terms.sum(axis=-1)


def is_ordinary(values: Array) -> bool:
    """Whether every finite non-zero magnitude is in the range that needs no rescaling."""
    magnitudes = abs(values)
    too_small = (magnitudes < 2.0**-ORDINARY_EXPONENT) & (magnitudes > 0)
    too_large = (magnitudes > 2.0**ORDINARY_EXPONENT) & (magnitudes < math.inf)
    return not bool((too_small | too_large).any())


def scaled(values: Array, exponent: Array | None, sign: int = 1) -> Array:
    """`values * 2^(sign * exponent)`."""
    return values if exponent is None else namespace(values).ldexp(values, sign * exponent)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost; 0 where the sum is not finite."""
    xp = namespace(a)
    total = a + b
    b_part = total - a
    return total, xp.where(xp.isfinite(total), (a - (total - b_part)) + (b - b_part), 0.0)
