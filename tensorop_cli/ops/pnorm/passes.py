"""Reductions to one value a line: p-norms, and what frameworks put in their place."""

from math import isinf, prod
from typing import NamedTuple

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64, DType, result_float
from tensorop_cli.core.layout import Shape
from tensorop_cli.engine.work import Arrays, Operand, Pass, Tile, Work
from tensorop_cli.ops.pnorm.kernels.sums import PowerKernel, PowerSums, merge_power_sums, norm_of


class PNorm(NamedTuple):
    axes: tuple[int, ...]
    p: float
    signed: bool = False
    """An infinite p takes the extreme value, not the extreme magnitude."""
    count_from: float | None = None
    """With p = 0, counts the values that are at least this, not the non-zeros."""

    def work(self, shape: Shape, dtype: DType, result: DType) -> Work:
        # Kernels raise to a general power only as precisely as their input's dtype needs.
        general = self.p not in (0, 1, 2) and not isinf(self.p)
        if general and dtype.is_float and result.itemsize > dtype.itemsize:
            dtype = result
        domain = shape or (1,)
        one_a_line = tuple(1 if axis in self.axes else size for axis, size in enumerate(domain))
        return Work(
            domain,
            self.axes if shape else (0,),
            {"x": Operand(domain, result_float(dtype), any_strides=True)},
            {"y": Operand(one_a_line, FLOAT64)},
            fused=Pass(("x",), ("y",), self._whole),
            split=(Pass(("x",), (), self.gather, self.merge, self._conclude),),
            kernels=f"{__package__}.kernels",
            compiled=not self.signed and self.count_from is None,
        )

    def _whole(self, tile: Tile[PowerKernel]) -> None:
        tile.arrays["y"] = norm_of(self.gather(tile), self.p)

    def gather(self, tile: Tile[PowerKernel]) -> PowerSums:
        return self.sums_of(tile.kernel, tile.arrays["x"])

    def sums_of(self, kernel: PowerKernel, tile: Array) -> PowerSums:
        sums = self.sums(kernel, self._in_three_axes(tile))
        # Flat, since tiles that merge may part the kept axes differently into before and after.
        return PowerSums._make(None if each is None else each.reshape(-1) for each in sums)

    def sums(self, kernel: PowerKernel, x: Array) -> PowerSums:
        if self.signed:
            return PowerSums(x.max(axis=1) if self.p > 0 else x.min(axis=1))
        if self.count_from is not None:
            return PowerSums((x >= self.count_from).sum(axis=1).astype("float64"))
        return kernel.power_sums(x, self.p)

    def merge(self, a: PowerSums, b: PowerSums) -> PowerSums:
        return merge_power_sums(a, b, self.p)

    def _conclude(self, sums: PowerSums) -> tuple[None, Arrays]:
        return None, {"y": norm_of(sums, self.p)}

    def _in_three_axes(self, tile: Array) -> Array:
        """(before, reduced, after), moving the reduced axes last if kept ones lie among them."""
        moving = [axis for axis in self.axes if tile.shape[axis] > 1] or [tile.ndim]
        length = prod(tile.shape[axis] for axis in self.axes)
        if prod(tile.shape[moving[0] : moving[-1] + 1]) == length:
            return tile.reshape(prod(tile.shape[: moving[0]]), length, -1)
        order = [*(axis for axis in range(tile.ndim) if axis not in self.axes), *self.axes]
        return namespace(tile).ascontiguousarray(tile.transpose(order)).reshape(-1, length, 1)
