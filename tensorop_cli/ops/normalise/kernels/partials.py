"""Merging and finishing the per-unit results of kernels, in NumPy or CuPy alike."""

import math

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.scaled import NO_EXPONENT, scaled, two_sum
from tensorop_cli.ops.normalise.kernels.interface import Frame, GradientSums, Moments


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
    # It stays halved, since the sum of x and a residual may not fit.
    exponent = xp.where((variance == 0) & (moments.exponent > 0), 1, moments.exponent)
    shift, offset = (scaled(each, moments.exponent - exponent) for each in moments[1:3])
    floor = xp.ldexp(xp.full_like(variance, math.sqrt(eps)), -exponent)
    return Frame(shift, offset, 1 / xp.hypot(xp.sqrt(variance), floor), exponent)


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
