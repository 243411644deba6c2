"""The p-norms on the CUDA kernels."""

import math

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.native.cuda.device import CudaDevice
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.ops.pnorm.kernels.sums import PowerSums

_WHOLE_POWERS = (0, 1, 2, 3, 4)


class CudaPowers:
    dtypes = TYPE_CODES

    def __init__(self, device: CudaDevice, dtype: DType) -> None:
        self._reduced, self._cupy, self._dtype = device.reduced, device.launcher.cupy, dtype

    def power_sums(self, x: Array, p: float) -> PowerSums:
        if x.strides[1 if x.shape[2] == 1 else 2] != x.itemsize:
            x = self._cupy.ascontiguousarray(x)
        if p in _WHOLE_POWERS:
            total = self._reduced("Square" if p == 2 else "WholePower", x, self._dtype, p)
            # Only powers up to 2 may go without a scale. A norm is its own, with a total of 1.
            return (
                PowerSums(total)
                if p <= 2
                else PowerSums(self._cupy.ones_like(total), total ** (1 / p))
            )
        extreme = self._reduced("Extreme", x, self._dtype, p)
        if math.isinf(p):
            return PowerSums(extreme)
        return PowerSums(self._reduced("RelativePower", x, self._dtype, p, scale=extreme), extreme)


KERNEL = CudaPowers
