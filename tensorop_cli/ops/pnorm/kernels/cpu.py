"""The p-norms on the compiled core."""

import math
from ctypes import Structure, c_double, c_int64, c_void_p

from tensorop_cli.core.arrays import Array, dense
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.native.aligned import start_of
from tensorop_cli.native.cpu.device import CpuDevice, address
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.ops.pnorm.kernels.sums import PowerSums

_SIZES = ("dtype", "before", "reduced", "after", "block_stride", "row_stride")


class _Job(Structure):
    """Mirrors `PowersJob` in src/norms.h."""

    _fields_ = (
        *((name, c_int64) for name in _SIZES),
        ("p", c_double),
        *((name, c_void_p) for name in ("x", "totals", "scales")),
    )


class CpuPowers:
    dtypes = TYPE_CODES

    def __init__(self, device: CpuDevice, dtype: DType) -> None:
        self._device, self._code = device, TYPE_CODES[dtype]

    def power_sums(self, x: Array, p: float) -> PowerSums:
        device, lines = self._device, (x.shape[0], x.shape[2])
        total = device.empty(lines, FLOAT64)
        scale = None if p in (0, 1, 2) or math.isinf(p) else device.empty(lines, FLOAT64)
        if x.strides[1 if x.shape[2] == 1 else 2] != x.itemsize:
            x = dense(x)
        sizes = (*x.shape, x.strides[0] // x.itemsize, x.strides[1] // x.itemsize)
        job = _Job(self._code, *sizes, p, start_of(x), address(total), address(scale))
        device.call("power_sums", job)
        return PowerSums(total, scale)


KERNEL = CpuPowers
