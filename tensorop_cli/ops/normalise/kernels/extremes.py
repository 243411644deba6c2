"""Products of float64 values so large or small that only their mantissas may be multiplied.

Tiles are (samples, pixels, groups, channels, plane), in NumPy or CuPy alike.
"""

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.scaled import Scaled, scaled, two_sum
from tensorop_cli.ops.normalise.kernels.interface import Frame


def distances(
    x: Array, residual: Array | None, exponent: Array | int | None, centre: Array
) -> Array:
    """`(x + residual) / 2^exponent - centre` in a new array, for any tiles that broadcast."""
    if residual is None:
        return scaled(x, exponent, -1) - centre
    xp = namespace(x)
    parts = two_sum(x, residual)
    if exponent is not None:
        # Addends that cancel must be added before they are scaled, and those that overflow after.
        late = two_sum(scaled(x, exponent, -1), scaled(residual, exponent, -1))
        high, low = (
            xp.where(xp.isinf(parts[0]), after, scaled(before, exponent, -1))
            for before, after in zip(parts, late, strict=True)
        )
        parts = high, low
    return (parts[0] - centre) + parts[1]


def standardised(x: Array, residual: Array | None, frame: Frame) -> Scaled:
    xp = namespace(x)
    shift, offset, gain, power = (
        None if each is None else each[:, None, :, None, None] for each in frame
    )
    distance = distances(x, residual, power, shift) - offset
    # A saved mean is not rescaled, and the distance from a huge one may overflow.
    overflowed = xp.isinf(distance)
    halved = distances(x, residual, 1, frame.shift[:, None, :, None, None] / 2)
    fraction, exponent = Scaled.of(xp.where(overflowed, halved, distance))
    return Scaled(fraction, exponent + overflowed).times(gain)


def scale_and_shift(h: Scaled, weight: Array, bias: Array | None) -> Array:
    """`h * weight + bias`. The product may overflow where the sum fits."""
    product = h.times(weight[:, :, None])
    if bias is None:
        return product.at()
    total = product.at() + bias[:, :, None]
    xp = namespace(total)
    return xp.where(xp.isinf(total), (product.at(1) + bias[:, :, None] / 2) * 2, total)
