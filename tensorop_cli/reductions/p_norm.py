"""Reductions to one value a line: p-norms, and what frameworks put in their place."""

from math import isinf, prod
from typing import NamedTuple

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.kernels.interface import Array, Kernels, PowerSums
from tensorop_cli.kernels.partials import merge_power_sums, namespace, norm_of
from tensorop_cli.kernels.rounding import widened
from tensorop_cli.reductions.work import Arrays, Operand, Pass, State, Work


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
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(domain))
        return Work(
            domain,
            self.axes if shape else (0,),
            {"x": Operand(domain, dtype if dtype.is_float else FLOAT64, any_strides=True)},
            {"y": Operand(kept, FLOAT64)},
            fused=Pass(("x",), ("y",), self._whole),
            split=(Pass(("x",), (), self._gather, self._merge, self._conclude),),
            compiled=not self.signed and self.count_from is None,
        )

    def _whole(self, kernels: Kernels, arrays: Arrays, known: tuple[State, ...]) -> None:
        arrays["y"] = norm_of(self._gather(kernels, arrays, known), self.p)

    def _gather(self, kernels: Kernels, arrays: Arrays, known: tuple[State, ...]) -> PowerSums:
        sums = self._sums(kernels, self._in_three_axes(arrays["x"]))
        # Flat, since tiles that merge may part the kept axes differently into before and after.
        return PowerSums._make(None if each is None else each.reshape(-1) for each in sums)

    def _sums(self, kernels: Kernels, x: Array) -> PowerSums:
        if self.signed:
            return PowerSums(widened(x).max(axis=1) if self.p > 0 else widened(x).min(axis=1))
        if self.count_from is not None:
            return PowerSums((widened(x) >= self.count_from).sum(axis=1).astype("float64"))
        return kernels.power_sums(x, self.p)

    def _merge(self, a: PowerSums, b: PowerSums) -> PowerSums:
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
