"""Telling finite results that became infinite from those that were so already."""

from collections.abc import Iterable

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT64, DType


def overflow_warnings(
    results: Array, dtype: DType, sources: Iterable[tuple[Array, DType]]
) -> tuple[str, ...]:
    """One, if the results hold more infinities than the arrays that they come from."""
    count = _infinities(results, dtype)
    if not count or count <= sum(_infinities(*each) for each in sources):
        return ()
    return (overflow_warning(dtype),)


def overflow_warning(dtype: DType) -> str:
    advice = "" if dtype == FLOAT64 else "; a wider --out-dtype would hold it"
    limit = f"{dtype}, which ends at {dtype.bits.largest:.5g}"
    return f"a finite result overflowed {limit}, and became infinite{advice}"


def may_overflow(source: DType, target: DType) -> bool:
    largest = source.bits.largest if source.is_float else 256.0**source.itemsize
    return target.is_float and largest > target.bits.largest


def _infinities(values: Array, dtype: DType) -> int:
    if not dtype.is_float or dtype.bits.specials != "ieee" or not values.size:
        return 0
    width = 8 * dtype.itemsize
    sign, infinity = 1 << width - 1, (1 << dtype.bits.exponent_bits) - 1 << dtype.bits.mantissa_bits
    signed, unsigned = values.view(f"int{width}"), values.view(f"uint{width}")
    # Two maxima find either sign, with no array in between.
    if int(signed.max()) < infinity and int(unsigned.max()) < sign + infinity:
        return 0
    return int(((signed & sign - 1) == infinity).sum())
