"""Normalize: one pass over whole rows, or one to take their norms and one to divide."""

import math
from typing import NamedTuple, Protocol

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.scaled import ORDINARY_EXPONENT, is_ordinary
from tensorop_cli.engine.work import Arrays, Operand, Pass, Tile, Work
from tensorop_cli.ops.pnorm.kernels.sums import PowerKernel, PowerSums, norm_of
from tensorop_cli.ops.pnorm.passes import PNorm


class Divisors(NamedTuple):
    """For each row, in C order: `y = x / first / second`, since the norm itself may not fit."""

    first: Array
    second: Array
    exponent: int | None = None
    """0 where the reciprocal of `first` may not fit either, so that only array code will do."""


class NormalizeKernel(PowerKernel, Protocol):
    """A result is in `out`, or in an array that is returned in its place."""

    def whole(self, op: "Normalize", x: Array, out: Array) -> Array: ...

    def divide(self, axes: Shape, x: Array, out: Array, divisors: Divisors) -> Array: ...


class Normalize(NamedTuple):
    norm: PNorm
    eps: float
    keeps_zeros: bool
    """A row whose norm is 0 becomes zeros, even with no eps."""

    def work(self, shape: Shape, dtype: DType) -> Work:
        axes, operand = self.norm.axes, Operand(shape, dtype, any_strides=True)
        ordinary_eps = abs(math.frexp(self.eps)[1]) < ORDINARY_EXPONENT
        return Work(
            shape,
            axes,
            {"x": operand},
            {"y": operand},
            fused=Pass(("x",), ("y",), self._whole),
            split=(
                Pass(("x",), (), self.norm.gather, self.norm.merge, self._conclude),
                Pass(("x",), ("y",), self._divide),
            ),
            kernels=f"{__package__}.kernels",
            compiled=ordinary_eps and axes[-1] - axes[0] < len(axes),
        )

    def in_two_steps(self, kernel: NormalizeKernel, x: Array, out: Array) -> Array:
        divisors = self._divisors(self.norm.sums_of(kernel, x))
        return kernel.divide(self.norm.axes, x, out, divisors)

    def _divisors(self, sums: PowerSums) -> Divisors:
        xp, norm = namespace(sums.total), norm_of(sums, self.norm.p)
        first, second = norm, xp.ones_like(norm)
        if sums.scale is not None:
            is_plain = (sums.scale > 0) & (sums.scale < math.inf)
            first, second = sums.scale, xp.where(is_plain, sums.total ** (1 / self.norm.p), 1.0)
        first = xp.where(norm < self.eps, self.eps, first)
        if self.keeps_zeros:
            first = xp.where(first == 0, math.inf, first)
        return Divisors(first, xp.where(norm < self.eps, 1.0, second))

    def _conclude(self, sums: PowerSums) -> tuple[Divisors, Arrays]:
        divisors = self._divisors(sums)
        return divisors._replace(exponent=None if is_ordinary(divisors.first) else 0), {}

    def _whole(self, tile: Tile[NormalizeKernel]) -> None:
        tile.arrays["y"] = tile.kernel.whole(self, tile.arrays["x"], tile.arrays["y"])

    def _divide(self, tile: Tile[NormalizeKernel]) -> None:
        arrays = tile.arrays
        arrays["y"] = tile.kernel.divide(self.norm.axes, arrays["x"], arrays["y"], *tile.known)
