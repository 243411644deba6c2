"""The normalisations in plain array code, for NumPy and CuPy alike. All its arrays are float64.

Only this kernel rescales, so it takes every float64 value. Inside, a tile is held as (samples,
groups, pixels, channels, plane): a unit is then one contiguous run, which NumPy sums pairwise.
"""

from typing import NamedTuple

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.scaled import (
    NO_EXPONENT,
    ORDINARY_EXPONENT,
    is_ordinary,
    pairwise_sum,
    scaled,
    two_sum,
)
from tensorop_cli.native.device import Device
from tensorop_cli.ops.normalise.kernels.extremes import distances, scale_and_shift, standardised
from tensorop_cli.ops.normalise.kernels.interface import (
    NO_SKIP,
    AffineGradients,
    Frame,
    GradientSums,
    Moments,
    RowFormula,
    SkipTiles,
    StatisticsOut,
)
from tensorop_cli.ops.normalise.kernels.partials import frame_of, statistics_of

_SWAP_PIXELS_AND_GROUPS = (0, 2, 1, 3, 4)
# Brings both ends of float64's range to where squares, and their sums, fit.
_RESCALE_EXPONENT = 600


class _Addends(NamedTuple):
    """What is normalised, held by unit."""

    x: Array
    residual: Array | None

    @classmethod
    def of(cls, x: Array, skip: SkipTiles) -> "_Addends":
        return cls(_by_unit(x), None if skip.residual is None else _by_unit(skip.residual))

    def minus(self, centre: Array, exponent: Array | None) -> Array:
        return distances(
            *self, None if exponent is None else _per_unit(exponent), _per_unit(centre)
        )


class ArrayNormalise:
    def __init__(self, device: Device, dtype: DType) -> None:
        self.rescales = dtype == FLOAT64

    def moments(self, x: Array, centred: bool, skip: SkipTiles = NO_SKIP) -> Moments:
        return _moments(_Addends.of(x, skip), centred, self.rescales)

    def normalise(
        self,
        how: RowFormula,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: StatisticsOut,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        values = _Addends.of(x, skip)
        if skip.sum is not None:
            skip.sum[...] = x + skip.residual
        if frame is None:
            moments = _moments(values, how.centred, self.rescales)
            frame = frame_of(moments, how.eps)
            for target, statistic in zip(statistics, statistics_of(moments, frame), strict=True):
                if target is not None:
                    target[...] = statistic
        risky = (weight, *(values if self.rescales else ()))
        if weight is not None and not all(each is None or is_ordinary(each) for each in risky):
            y[...] = scale_and_shift(standardised(x, skip.residual, frame), weight, bias)
            return
        result = _affine(_standardised(values, frame), weight, bias)
        y[...] = result.transpose(_SWAP_PIXELS_AND_GROUPS)

    def gradient_sums(
        self,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> GradientSums:
        h, upstream = _standardised(_Addends.of(x, skip), frame), _by_unit(dy)
        _sum_affine_gradients(upstream, h, affine)
        return _gradient_sums(*_weighted(upstream, weight), h)

    def backward(
        self,
        how: RowFormula,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        xp = namespace(x)
        values, upstream = _Addends.of(x, skip), _by_unit(dy)
        if frame is None:
            frame = frame_of(_moments(values, how.centred, self.rescales), how.eps)
        h = _standardised(values, frame)
        g, exponent = _weighted(upstream, weight)
        if sums is None:
            _sum_affine_gradients(upstream, h, affine)
            sums = _gradient_sums(g, exponent, h)
        elif exponent is not None or sums.exponent is not None:
            g, sums = _on_one_scale(g, exponent, sums)
        if how.centred:
            g -= _per_unit(sums.g / sums.elements)
        g -= h * _per_unit(sums.gh / sums.elements)
        fraction, power = xp.frexp(frame.gain)
        power += (0 if sums.exponent is None else sums.exponent) - (
            0 if frame.exponent is None else frame.exponent
        )
        g *= _per_unit(fraction)
        dx[...] = xp.ldexp(g, _per_unit(power)).transpose(_SWAP_PIXELS_AND_GROUPS)
        if skip.dsum is not None:
            dx += skip.dsum


def _by_unit(tile: Array) -> Array:
    return namespace(tile).ascontiguousarray(tile.transpose(_SWAP_PIXELS_AND_GROUPS))


def _runs(values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)


def _per_unit(values: Array) -> Array:
    return values[:, :, None, None, None]


def _per_channel(values: Array) -> Array:
    return values[None, :, None, :, None]


def _moments(values: _Addends, centred: bool, may_be_extreme: bool) -> Moments:
    xp = namespace(values.x)
    runs = _runs(values.x if values.residual is None else values.x + values.residual)
    elements, zeros, exponent = runs.shape[-1], xp.zeros(runs.shape[:2]), None
    if may_be_extreme:
        largest = xp.abs(runs).max(axis=-1)
        huge = largest > 2.0**ORDINARY_EXPONENT
        tiny = (largest < 2.0**-ORDINARY_EXPONENT) & (largest > 0)
        if (huge | tiny).any():
            exponent = (huge.astype("int32") - tiny.astype("int32")) * _RESCALE_EXPONENT
            runs = _runs(values.minus(zeros, exponent))
    if not centred:
        return Moments(elements, zeros, zeros, pairwise_sum(runs * runs), exponent)
    guess = pairwise_sum(runs) / elements
    if values.residual is not None:
        # A residual far below x's last place shows only in distances from the nearest mean.
        nearer = guess + pairwise_sum(runs - guess[..., None]) / elements
        guess = xp.where(xp.isfinite(guess), nearer, guess)
    deviations = _runs(values.minus(guess, exponent))
    correction = pairwise_sum(deviations) / elements
    deviations -= correction[..., None]
    deviations *= deviations
    shift, offset = two_sum(guess, xp.where(xp.isfinite(guess), correction, 0.0))
    return Moments(elements, shift, offset, pairwise_sum(deviations), exponent)


def _standardised(values: _Addends, frame: Frame) -> Array:
    xp, gain = namespace(values.x), _per_unit(frame.gain)
    h = values.minus(frame.shift, frame.exponent)
    h -= _per_unit(frame.offset)
    h *= gain
    may_overflow = values.residual is not None or not is_ordinary(frame.shift)
    if frame.exponent is None and may_overflow and xp.isinf(h).any():
        # A saved mean is not rescaled, and the distance from a huge one may overflow.
        halved = distances(*values, 1, _per_unit(frame.shift) / 2)
        h = xp.where(xp.isinf(h), halved * gain * 2, h)
    return h


def _affine(h: Array, weight: Array | None, bias: Array | None) -> Array:
    if weight is not None:
        h *= _per_channel(weight)
    if bias is not None:
        h += _per_channel(bias)
    return h


def _weighted(dy: Array, weight: Array | None) -> tuple[Array, Array | None]:
    """`dy * weight / 2^exponent` in a new array, and the exponent of each unit."""
    xp = namespace(dy)
    if is_ordinary(dy) and (weight is None or is_ordinary(weight)):
        return dy * (1.0 if weight is None else _per_channel(weight)), None
    fraction, power = xp.frexp(dy)
    if weight is not None:
        weight_fraction, weight_power = xp.frexp(_per_channel(weight))
        fraction, power = fraction * weight_fraction, power + weight_power
    exponent = _runs(xp.where(fraction != 0, power, NO_EXPONENT)).max(axis=-1).astype("int32")
    return xp.ldexp(fraction, power - _per_unit(exponent)), exponent


def _gradient_sums(g: Array, exponent: Array | None, h: Array) -> GradientSums:
    runs = _runs(g)
    return GradientSums(runs.shape[-1], pairwise_sum(runs), pairwise_sum(_runs(g * h)), exponent)


def _on_one_scale(
    g: Array, exponent: Array | None, sums: GradientSums
) -> tuple[Array, GradientSums]:
    """A tile's g and its whole unit's sums, both at the larger of their two exponents."""
    xp = namespace(g)
    zeros = xp.zeros(sums.g.shape, "int32")
    own = zeros if exponent is None else exponent
    theirs = zeros if sums.exponent is None else sums.exponent
    common = xp.maximum(
        xp.where(_runs(g != 0).any(axis=-1), own, NO_EXPONENT),
        xp.where((sums.g != 0) | (sums.gh != 0), theirs, NO_EXPONENT),
    ).astype("int32")
    step = theirs - common
    rescaled = GradientSums(sums.elements, scaled(sums.g, step), scaled(sums.gh, step), common)
    return xp.ldexp(g, _per_unit(own - common)), rescaled


def _sum_affine_gradients(dy: Array, h: Array, affine: AffineGradients) -> None:
    if affine.weight is not None:
        affine.weight[...] = _sum_by_channel(dy * h)
    if affine.bias is not None:
        affine.bias[...] = _sum_by_channel(dy)


def _sum_by_channel(terms: Array) -> Array:
    by_channel = namespace(terms).ascontiguousarray(terms.transpose(1, 3, 0, 2, 4))
    return pairwise_sum(_runs(by_channel))


KERNEL = ArrayNormalise
