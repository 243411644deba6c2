"""Binary floating-point formats: their range, and conversions worked out from their fields."""

import math
from typing import Literal, NamedTuple

from tensorop_cli.core.arrays import Array, namespace


class FloatFormat(NamedTuple):
    """A sign bit, then the exponent, then the mantissa."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz"] = "ieee"
    """Only `ieee` has infinities. The NaN of `fn` is all ones, and that of `fnuz` replaces -0."""

    @property
    def digits(self) -> int:
        """The bits of the significand, with the hidden one."""
        return self.mantissa_bits + 1

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits

    @property
    def min_exponent(self) -> int:
        return 1 - self.bias

    @property
    def smallest(self) -> float:
        """The least positive value, which is also the step between subnormal ones."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self._largest_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / 2**self.mantissa_bits, exponent - self.bias)

    def decode(self, codes: Array) -> Array:
        """The float64 values of these unsigned integers."""
        xp = namespace(codes)
        if self._is_start_of_float32:
            return (codes.astype("uint32") << self._bits_dropped).view("float32").astype("float64")
        magnitude = codes.astype("int32") & (self._sign_bit - 1)
        binade = xp.maximum((magnitude >> self.mantissa_bits) - 1, 0)
        values = xp.ldexp((magnitude - (binade << self.mantissa_bits)) * self.smallest, binade)
        values = xp.where(magnitude > self._largest_code, math.nan, values)
        if self.specials == "ieee":
            values = xp.where(magnitude == self._largest_code + 1, math.inf, values)
        values = xp.where(codes >= self._sign_bit, -values, values)
        return xp.where(codes == self._nan_code, math.nan, values)

    def encode(self, values: Array) -> Array:
        """The codes nearest to float64 values. What is too large becomes infinite, or else NaN."""
        xp = namespace(values)
        if self._is_start_of_float32:
            single, dropped = to_odd_float32(values), self._bits_dropped
            # Float32's subnormals have too few bits to keep what was lost.
            if (small := xp.abs(single) < 2.0**self.min_exponent).any():
                single[small] = xp.rint(values[small] / self.smallest) * self.smallest
            bits = single.view("uint32")
            nearest = (bits + ((1 << dropped - 1) - 1 + ((bits >> dropped) & 1))) >> dropped
            return xp.where(xp.isnan(single), self._nan_code, nearest)
        size = xp.minimum(xp.abs(values), 2 * self.largest)
        binade = xp.frexp(xp.maximum(size, 2.0**self.min_exponent))[1] - 1 - self.min_exponent
        codes = xp.rint(xp.ldexp(size / self.smallest, -binade)) + (binade << self.mantissa_bits)
        too_large = self._largest_code + 1 if self.specials == "ieee" else self._nan_code
        codes = xp.where(codes > self._largest_code, too_large, codes)
        codes = xp.where(xp.isnan(values), self._nan_code, codes).astype("uint32")
        negative = xp.signbit(values) & ((codes != 0) | (self.specials != "fnuz"))
        return xp.where(negative, codes | self._sign_bit, codes)

    @property
    def _sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def _largest_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "fnuz": 0}[self.specials]
        return self._sign_bit - 1 - reserved

    @property
    def _nan_code(self) -> int:
        if self.specials == "ieee":
            return self._largest_code + 1 + (1 << self.mantissa_bits - 1)
        return self._largest_code + 1

    @property
    def _is_start_of_float32(self) -> bool:
        """Such a format converts by shifts, which is several times faster."""
        return (self.exponent_bits, self.bias, self.specials) == (8, 127, "ieee")

    @property
    def _bits_dropped(self) -> int:
        return 23 - self.mantissa_bits


def to_odd_float32(values: Array) -> Array:
    """Float64 values cut to float32, with the last bit set if anything was lost.

    Rounding that to a narrower format gives what rounding the float64 value directly would.
    """
    xp = namespace(values)
    bits, low = xp.ascontiguousarray(values).view("uint64"), xp.uint64((1 << 29) - 1)
    cut = (bits | ((bits & low) + low)) & ~low
    return cut.view("float64").astype("float32").reshape(values.shape)
