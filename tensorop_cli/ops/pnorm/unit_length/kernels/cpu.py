"""Normalize on the compiled core."""

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.native.cpu.bands import BandKernel
from tensorop_cli.native.cpu.device import CpuDevice
from tensorop_cli.native.lines import Lines
from tensorop_cli.ops.pnorm.kernels.cpu import CpuPowers
from tensorop_cli.ops.pnorm.unit_length.passes import Divisors, Normalize


class CpuNormalize(CpuPowers):
    def __init__(self, device: CpuDevice, dtype: DType) -> None:
        super().__init__(device, dtype)
        self._bands = BandKernel(device, dtype)

    def whole(self, op: Normalize, x: Array, out: Array) -> Array:
        if op.norm.p not in (1, 2):
            return op.in_two_steps(self, x, out)
        lines = Lines.of([x], out, op.norm.axes)
        least = -1.0 if op.keeps_zeros and not op.eps else op.eps
        self._bands.call("normalize", lines, int(op.norm.p), least)
        return lines.out

    def divide(self, axes: Shape, x: Array, out: Array, divisors: Divisors) -> Array:
        lines = Lines.of([x], out, axes)
        self._bands.call("normalize", lines, 0, 0.0, divisors[:2])
        return lines.out


KERNEL = CpuNormalize
