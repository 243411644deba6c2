"""One build of the compiled core. ctypes releases the GIL while its functions run."""

from ctypes import Structure, addressof, c_int, c_void_p

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.scaled import ORDINARY_EXPONENT
from tensorop_cli.native.aligned import aligned_empty, start_of
from tensorop_cli.native.cpu.library import function
from tensorop_cli.native.cpu.steps import Conversion, Range
from tensorop_cli.native.device import TYPE_CODES, Device


class CpuDevice(Device):
    """`streaming` writes results past the cache, which pays when they will not be read soon.

    Kernels call and allocate only through it, so that their work can be recorded.
    """

    kind = "cpu"

    def __init__(self, build: str, streaming: bool = False) -> None:
        self.name = build
        self.streaming = streaming

    def call(self, name: str, arguments: Structure) -> None:
        function(self.name, name, None, c_void_p)(addressof(arguments))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return aligned_empty(shape, dtype.carrier)

    def is_ordinary(self, values: Array) -> bool:
        arguments = ordinary_range(values)
        return bool(function(self.name, "is_ordinary", c_int, c_void_p)(addressof(arguments)))

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        if dtype not in TYPE_CODES or target_dtype not in TYPE_CODES:
            super().convert(source, dtype, target, target_dtype)
            return
        codes = TYPE_CODES[dtype], TYPE_CODES[target_dtype]
        places = address(source), address(target), self.overflow_flag(target_dtype)
        self.call("convert", Conversion(*codes, source.size, *places))

    def overflow_flag(self, dtype: DType) -> int | None:
        """Where a conversion to it notes an overflow. Workers search the results instead."""
        return None


def ordinary_range(values: Array) -> Range:
    return Range(values.size, 2.0**ORDINARY_EXPONENT, address(values))


def address(array: Array | None) -> int | None:
    if array is None:
        return None
    assert array.flags.c_contiguous, "kernels take dense tiles"
    return start_of(array)
