"""The p-norms in plain array code, for NumPy and CuPy alike."""

import math

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.scaled import is_ordinary, pairwise_sum
from tensorop_cli.native.device import Device
from tensorop_cli.ops.pnorm.kernels.sums import PowerSums, relative_power


class ArrayPowers:
    def __init__(self, device: Device, dtype: DType) -> None:
        self._may_be_extreme = dtype == FLOAT64

    def power_sums(self, x: Array, p: float) -> PowerSums:
        xp = namespace(x)
        magnitudes = xp.abs(xp.ascontiguousarray(x.transpose(0, 2, 1)))
        if p == 0:
            return PowerSums((magnitudes != 0).sum(axis=-1).astype("float64"))
        if p in (1, 2) and (not self._may_be_extreme or is_ordinary(magnitudes)):
            return PowerSums(pairwise_sum(magnitudes if p == 1 else magnitudes * magnitudes))
        extreme = magnitudes.max(axis=-1) if p > 0 else magnitudes.min(axis=-1)
        if math.isinf(p):
            return PowerSums(extreme)
        return PowerSums(pairwise_sum(relative_power(magnitudes, extreme[..., None], p)), extreme)


KERNEL = ArrayPowers
