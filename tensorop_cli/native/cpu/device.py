"""One build of the compiled core. ctypes releases the GIL while its functions run."""

from ctypes import c_double, c_int, c_int64, c_void_p

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.scaled import ORDINARY_EXPONENT
from tensorop_cli.native.aligned import start_of
from tensorop_cli.native.cpu.library import function
from tensorop_cli.native.device import TYPE_CODES, Device


class CpuDevice(Device):
    """`streaming` writes results past the cache, which pays when they will not be read soon."""

    kind = "cpu"

    def __init__(self, build: str, streaming: bool = False) -> None:
        self.name = build
        self.streaming = streaming

    def is_ordinary(self, values: Array) -> bool:
        test = function(self.name, "is_ordinary", c_int, c_void_p, c_int64, c_double)
        return bool(test(address(values), values.size, 2.0**ORDINARY_EXPONENT))

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        if dtype not in TYPE_CODES or target_dtype not in TYPE_CODES:
            super().convert(source, dtype, target, target_dtype)
            return
        function(self.name, "convert", None, c_int64, c_void_p, c_int64, c_void_p, c_int64)(
            TYPE_CODES[dtype],
            address(source),
            TYPE_CODES[target_dtype],
            address(target),
            source.size,
        )


def address(array: Array | None) -> int | None:
    if array is None:
        return None
    assert array.flags.c_contiguous, "kernels take dense tiles"
    return start_of(array)
