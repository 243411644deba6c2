"""To and from float64 in NumPy or CuPy alike, with uint16 standing for bfloat16."""

import numpy as np

from tensorop_cli.kernels.interface import Array
from tensorop_cli.kernels.partials import namespace

_BELOW_FLOAT32 = (1 << 29) - 1
_BFLOAT16_NAN = 0x7FC0


def widened(values: Array) -> Array:
    """A new C-contiguous float64 array of the same values."""
    if not _on_host(values) and values.dtype in ("float32", "uint16"):
        wide = namespace(values).empty(values.shape, "float64")
        _convert_on_gpu(values, wide)
        return wide
    if values.dtype == "uint16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64", order="C")


def round_into(target: Array, values: Array) -> None:
    """Round float64 values, once, to the nearest of the target's dtype. On a GPU it is dense."""
    if not _on_host(values):
        _convert_on_gpu(values, target)
        return
    if target.dtype.itemsize > 2:
        target[...] = values
        return
    # Cut to float32's precision, with the last bit set if anything was lost. Rounding that again
    # gives what rounding the float64 value directly would.
    bits = np.ascontiguousarray(values).view("uint64")
    low = np.uint64(_BELOW_FLOAT32)
    single = ((bits | ((bits & low) + low)) & ~low).view("float64").astype("float32")
    single = single.reshape(values.shape)
    if target.dtype == "float16":
        target[...] = single
        return
    bits = single.view("uint32")
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    target[...] = np.where(np.isnan(single), _BFLOAT16_NAN, nearest)


def _on_host(values: Array) -> bool:
    return namespace(values) is np


def _convert_on_gpu(source: Array, target: Array) -> None:
    """CuPy's own casts flush float32's subnormal values to zero."""
    from tensorop_cli.kernels.cuda.conversion import convert
    from tensorop_cli.kernels.cuda.programs import launcher_for

    convert(launcher_for(namespace(source), source.device.id), source, target)
