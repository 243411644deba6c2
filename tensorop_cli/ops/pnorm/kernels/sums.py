"""What a p-norm's kernels give, and how it is merged and finished, in NumPy or CuPy alike."""

import math
from typing import NamedTuple, Protocol

from tensorop_cli.core.arrays import Array, namespace


class PowerSums(NamedTuple):
    """For each (before, after), `total = sum(abs(x / scale)^p)`. A scale of None is 1.

    For p = 0 the total is the count of non-zeros, and for an infinite p the extreme magnitude.
    Where the scale is 0, infinite or NaN, it is the norm.
    """

    total: Array
    scale: Array | None = None


class PowerKernel(Protocol):
    def power_sums(self, x: Array, p: float) -> PowerSums:
        """Along the middle axis of (before, reduced, after). x may be strided."""


def relative_power(magnitudes: Array, scale: Array, p: float) -> Array:
    """`(magnitudes / scale)^p`, where the ratio itself might not fit. 0 and infinity give 0."""
    xp = namespace(magnitudes)
    fraction, exponent = xp.frexp(magnitudes)
    scale_fraction, scale_exponent = xp.frexp(scale)
    logarithm = xp.log2(fraction / scale_fraction) + (exponent - scale_exponent)
    return xp.where(_is_plain(magnitudes), xp.exp2(xp.minimum(p * logarithm, 0.0)), 0.0)


def merge_power_sums(a: PowerSums, b: PowerSums, p: float) -> PowerSums:
    xp = namespace(a.total)
    extreme = xp.maximum if p > 0 else xp.minimum
    if math.isinf(p):
        return PowerSums(extreme(a.total, b.total))
    if a.scale is None and b.scale is None:
        return PowerSums(a.total + b.total)
    a, b = (
        PowerSums(xp.ones_like(part.total), norm_of(part, p)) if part.scale is None else part
        for part in (a, b)
    )
    scale = extreme(a.scale, b.scale)
    total = a.total * relative_power(a.scale, scale, p)
    return PowerSums(total + b.total * relative_power(b.scale, scale, p), scale)


def norm_of(sums: PowerSums, p: float) -> Array:
    xp = namespace(sums.total)
    if sums.scale is None:
        return xp.sqrt(sums.total) if p == 2 else sums.total
    root = sums.total ** (1 / p)
    norm = sums.scale * root
    if abs(p) < 1 / 8:
        # The root alone may leave float64's range although the norm does not.
        fourth = sums.total ** (0.25 / p)
        stepwise = sums.scale * fourth * fourth * fourth * fourth
        norm = xp.where((root > 1e-300) & (root < 1e300), norm, stepwise)
    return xp.where(_is_plain(sums.scale), norm, sums.scale)


def _is_plain(magnitudes: Array) -> Array:
    return (magnitudes > 0) & (magnitudes < math.inf)
