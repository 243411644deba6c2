"""Calling the compiled kernels that measure lines and rewrite them, those of src/bands.h."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

from tensorop_cli.core.arrays import Array, dense
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.native.aligned import start_of
from tensorop_cli.native.cpu.device import CpuDevice, address
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.native.lines import Lines

_SIZES = ("before", "length", "after", "block_stride", "row_stride")


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("dtype", *_SIZES, "streaming", "variant", "given")),
        ("number", c_double),
        *((name, c_void_p) for name in ("x", "dy", "out", "first", "second", "scratch")),
        ("scratch_size", c_int64),
    )


class BandKernel:
    dtypes = TYPE_CODES

    def __init__(self, device: CpuDevice, dtype: DType) -> None:
        self.device, self.dtype = device, dtype

    def doubles(self, count: int) -> Array:
        return self.device.empty((count,), FLOAT64)

    def call(
        self,
        name: str,
        lines: Lines,
        variant: int,
        number: float,
        per_line: tuple[Array, ...] = (),
        scratch: Array | None = None,
    ) -> None:
        """`per_line` is read if there is an output to write, and is filled if there is none."""
        given = bool(per_line) and lines.out is not None
        x, dy, *_ = (*map(start_of, lines.inputs), None)
        out = None if lines.out is None else start_of(lines.out)
        per_line = tuple(map(dense, per_line))
        first, second, *_ = (*map(address, per_line), None, None)
        job = _Job(
            *(TYPE_CODES[self.dtype], *lines.sizes, lines.block_stride, lines.row_stride),
            *(self.device.streaming, variant, given, number, x, dy, out, first, second),
            *(address(scratch), 0 if scratch is None else scratch.size),
        )
        self.device.call(name, job)
