"""The kernels in plain array code, for NumPy and CuPy alike.

They are the fallback beside each compiled kernel, and the only ones that rescale, so they take
every float64 value. Inside, a tile is held as (samples, groups, pixels, channels, plane): a unit
is then one contiguous run, which is the only kind that NumPy sums pairwise.
"""

import math

from tensorop_cli.core.dtypes import DType
from tensorop_cli.kernels.extremes import is_ordinary, scale_and_shift, standardised
from tensorop_cli.kernels.interface import (
    ORDINARY_EXPONENT,
    AffineGradients,
    Array,
    Frame,
    GradientSums,
    Moments,
    Normalisation,
    PowerSums,
    Statistics,
)
from tensorop_cli.kernels.partials import (
    NO_EXPONENT,
    frame_of,
    namespace,
    relative_power,
    scaled,
    statistics_of,
    two_sum,
)
from tensorop_cli.kernels.rounding import round_into, widened

_SWAP_PIXELS_AND_GROUPS = (0, 2, 1, 3, 4)
# Brings both ends of float64's range to where squares, and their sums, fit.
_RESCALE_EXPONENT = 600


class ArrayKernels:
    name = "array"

    def takes(self, values: Array) -> bool:
        return True

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        round_into(target, widened(source) if dtype.is_float else source.astype("float64"))

    def moments(self, x: Array, centred: bool) -> Moments:
        return _moments(_by_unit(x), centred, x.dtype == "float64")

    def normalise(
        self,
        how: Normalisation,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: Statistics,
    ) -> None:
        values = _by_unit(x)
        if frame is None:
            moments = _moments(values, how.centred, x.dtype == "float64")
            frame = frame_of(moments, how.eps)
            for target, statistic in zip(statistics, statistics_of(moments, frame), strict=True):
                if target is not None:
                    round_into(target, statistic)
        if weight is not None and not (is_ordinary(weight) and _is_ordinary_tile(x)):
            round_into(y, scale_and_shift(standardised(widened(x), frame), weight, bias))
            return
        result = _affine(_standardised(values, frame), weight, bias)
        round_into(y, result.transpose(_SWAP_PIXELS_AND_GROUPS))

    def gradient_sums(
        self, x: Array, dy: Array, weight: Array | None, frame: Frame, affine: AffineGradients
    ) -> GradientSums:
        h, upstream = _standardised(_by_unit(x), frame), _by_unit(dy)
        _sum_affine_gradients(upstream, h, affine)
        return _gradient_sums(*_weighted(upstream, weight), h)

    def backward(
        self,
        how: Normalisation,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
    ) -> None:
        xp = namespace(x)
        values, upstream = _by_unit(x), _by_unit(dy)
        if frame is None:
            frame = frame_of(_moments(values, how.centred, x.dtype == "float64"), how.eps)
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
        round_into(dx, xp.ldexp(g, _per_unit(power)).transpose(_SWAP_PIXELS_AND_GROUPS))

    def power_sums(self, x: Array, p: float) -> PowerSums:
        xp = namespace(x)
        magnitudes = xp.abs(widened(x.transpose(0, 2, 1)))
        if p == 0:
            return PowerSums((magnitudes != 0).sum(axis=-1).astype("float64"))
        if p in (1, 2) and (x.dtype != "float64" or is_ordinary(magnitudes)):
            return PowerSums((magnitudes if p == 1 else magnitudes * magnitudes).sum(axis=-1))
        extreme = magnitudes.max(axis=-1) if p > 0 else magnitudes.min(axis=-1)
        if math.isinf(p):
            return PowerSums(extreme)
        return PowerSums(relative_power(magnitudes, extreme[..., None], p).sum(axis=-1), extreme)


def _is_ordinary_tile(tile: Array) -> bool:
    return tile.dtype != "float64" or is_ordinary(tile)


def _by_unit(tile: Array) -> Array:
    return widened(tile.transpose(_SWAP_PIXELS_AND_GROUPS))


def _runs(values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)


def _per_unit(values: Array) -> Array:
    return values[:, :, None, None, None]


def _per_channel(values: Array) -> Array:
    return values[None, :, None, :, None]


def _moments(values: Array, centred: bool, may_be_extreme: bool) -> Moments:
    xp = namespace(values)
    runs, exponent = _runs(values), None
    elements = runs.shape[-1]
    if may_be_extreme:
        largest = xp.abs(runs).max(axis=-1)
        huge = largest > 2.0**ORDINARY_EXPONENT
        tiny = (largest < 2.0**-ORDINARY_EXPONENT) & (largest > 0)
        if (huge | tiny).any():
            exponent = (huge.astype("int32") - tiny.astype("int32")) * _RESCALE_EXPONENT
            runs = xp.ldexp(runs, -exponent[..., None])
    if not centred:
        zeros = xp.zeros(runs.shape[:2])
        return Moments(elements, zeros, zeros, (runs * runs).sum(axis=-1), exponent)
    guess = runs.sum(axis=-1) / elements
    distances = runs - guess[..., None]
    correction = distances.sum(axis=-1) / elements
    distances -= correction[..., None]
    distances *= distances
    shift, offset = two_sum(guess, xp.where(xp.isfinite(guess), correction, 0.0))
    return Moments(elements, shift, offset, distances.sum(axis=-1), exponent)


def _standardised(values: Array, frame: Frame) -> Array:
    xp = namespace(values)
    if frame.exponent is not None:
        values = xp.ldexp(values, -_per_unit(frame.exponent))
    shift, gain = _per_unit(frame.shift), _per_unit(frame.gain)
    h = values - shift
    h -= _per_unit(frame.offset)
    h *= gain
    if not is_ordinary(frame.shift):
        # A saved mean is not rescaled, and the distance from a huge one may overflow.
        h = xp.where(xp.isinf(h), (values / 2 - shift / 2) * gain * 2, h)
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
    return GradientSums(runs.shape[-1], runs.sum(axis=-1), _runs(g * h).sum(axis=-1), exponent)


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
    return _runs(by_channel).sum(axis=-1)
