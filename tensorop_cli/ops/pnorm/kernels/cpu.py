"""The p-norms on the compiled core."""

import math
from ctypes import c_double, c_int64, c_void_p

import numpy as np

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.native.cpu.device import CpuDevice, address
from tensorop_cli.native.cpu.library import function
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.ops.pnorm.kernels.sums import PowerSums

_ARGUMENTS = (c_int64, c_void_p, *[c_int64] * 5, c_double, c_void_p, c_void_p)


class CpuPowers:
    dtypes = TYPE_CODES

    def __init__(self, device: CpuDevice, dtype: DType) -> None:
        self._code = TYPE_CODES[dtype]
        self._sum = function(device.name, "power_sums", None, *_ARGUMENTS)

    def power_sums(self, x: Array, p: float) -> PowerSums:
        total = np.empty((x.shape[0], x.shape[2]))
        scale = None if p in (0, 1, 2) or math.isinf(p) else np.empty_like(total)
        if x.strides[1 if x.shape[2] == 1 else 2] != x.itemsize:
            x = np.ascontiguousarray(x)
        sizes = (*x.shape, x.strides[0] // x.itemsize, x.strides[1] // x.itemsize)
        self._sum(self._code, x.ctypes.data, *sizes, p, address(total), address(scale))
        return PowerSums(total, scale)


KERNEL = CpuPowers
