"""To and from float64 in NumPy or CuPy alike, with uint16 standing for bfloat16."""

from tensorop_cli.kernels.interface import Array
from tensorop_cli.kernels.partials import namespace

_BELOW_FLOAT32 = (1 << 29) - 1
_BFLOAT16_NAN = 0x7FC0


def widened(values: Array) -> Array:
    """A new C-contiguous float64 array of the same values."""
    if values.dtype == "uint16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64", order="C")


def round_into(target: Array, values: Array) -> None:
    """Round float64 values, once, to the nearest of the target's dtype."""
    if target.dtype.itemsize > 2:
        target[...] = values
        return
    xp = namespace(values)
    # Cut to float32's precision, with the last bit set if anything was lost. Rounding that again
    # gives what rounding the float64 value directly would.
    bits = xp.ascontiguousarray(values).view("uint64")
    low = xp.uint64(_BELOW_FLOAT32)
    single = ((bits | ((bits & low) + low)) & ~low).view("float64").astype("float32")
    single = single.reshape(values.shape)
    if target.dtype == "float16":
        target[...] = single
        return
    bits = single.view("uint32")
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    target[...] = xp.where(xp.isnan(single), _BFLOAT16_NAN, nearest)
