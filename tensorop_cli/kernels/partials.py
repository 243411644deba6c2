"""Merging and finishing the per-unit results of kernels, in NumPy or CuPy alike."""

import math
import sys
from typing import Any

from tensorop_cli.kernels.interface import Array, Frame, GradientSums, Moments, PowerSums

NO_EXPONENT = -(2**20)
"""Stands for the exponent of 0, below every real one."""


def namespace(array: Array) -> Any:
    """`numpy` or `cupy`, whichever made the array."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def scaled(values: Array, exponent: Array | None, sign: int = 1) -> Array:
    """`values * 2^(sign * exponent)`."""
    return values if exponent is None else namespace(values).ldexp(values, sign * exponent)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost; 0 where the sum is not finite."""
    xp = namespace(a)
    total = a + b
    b_part = total - a
    return total, xp.where(xp.isfinite(total), (a - (total - b_part)) + (b - b_part), 0.0)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Chan's update, on a mean held in two parts."""
    xp = namespace(a.m2)
    exponent = None
    if a.exponent is not None or b.exponent is not None:
        exponent, a_step, b_step = _common_exponent(
            a.exponent, (a.shift != 0) | (a.m2 != 0), b.exponent, (b.shift != 0) | (b.m2 != 0)
        )
        a, b = _rescaled_moments(a, a_step), _rescaled_moments(b, b_step)
    elements = a.elements + b.elements
    distance = (b.shift - a.shift) + (b.offset - a.offset)
    shift, offset = two_sum(a.shift, a.offset + distance * (b.elements / elements))
    shift = xp.where(xp.isfinite(distance), shift, a.shift + b.shift)
    m2 = a.m2 + b.m2 + distance * distance * (a.elements * b.elements / elements)
    return Moments(elements, shift, offset, m2, exponent)


def frame_of(moments: Moments, eps: float) -> Frame:
    xp = namespace(moments.m2)
    variance = moments.m2 / moments.elements
    if moments.exponent is None:
        return Frame(moments.shift, moments.offset, 1 / xp.sqrt(variance + eps))
    # A huge constant unit has only eps for a spread, which scaling down would flush to zero.
    exponent = xp.where((variance == 0) & (moments.exponent > 0), 0, moments.exponent)
    shift = xp.ldexp(moments.shift, moments.exponent - exponent)
    floor = xp.ldexp(xp.full_like(variance, math.sqrt(eps)), -exponent)
    return Frame(shift, moments.offset, 1 / xp.hypot(xp.sqrt(variance), floor), exponent)


def statistics_of(moments: Moments, frame: Frame) -> tuple[Array, Array, Array]:
    """The mean, rstd and variance."""
    return (
        scaled(moments.shift, moments.exponent),
        scaled(frame.gain, frame.exponent, -1),
        scaled(moments.m2 / moments.elements, moments.exponent, 2),
    )


def merge_gradient_sums(a: GradientSums, b: GradientSums) -> GradientSums:
    elements = a.elements + b.elements
    if a.exponent is None and b.exponent is None:
        return GradientSums(elements, a.g + b.g, a.gh + b.gh)
    exponent, a_step, b_step = _common_exponent(
        a.exponent, (a.g != 0) | (a.gh != 0), b.exponent, (b.g != 0) | (b.gh != 0)
    )
    g = scaled(a.g, a_step) + scaled(b.g, b_step)
    return GradientSums(elements, g, scaled(a.gh, a_step) + scaled(b.gh, b_step), exponent)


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


def _common_exponent(
    a: Array | None, a_counts: Array, b: Array | None, b_counts: Array
) -> tuple[Array, Array, Array]:
    """The larger exponent, and each side's step to it. A side of zeros has no say."""
    xp = namespace(a_counts)
    a, b = (xp.zeros(a_counts.shape, "int32") if side is None else side for side in (a, b))
    common = xp.maximum(xp.where(a_counts, a, NO_EXPONENT), xp.where(b_counts, b, NO_EXPONENT))
    common = xp.where(common == NO_EXPONENT, 0, common).astype("int32")
    return common, a - common, b - common


def _rescaled_moments(moments: Moments, step: Array) -> Moments:
    shift, offset = scaled(moments.shift, step), scaled(moments.offset, step)
    return Moments(moments.elements, shift, offset, scaled(moments.m2, step, 2))
