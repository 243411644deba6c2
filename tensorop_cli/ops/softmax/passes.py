"""Softmax and its gradient: one pass over whole rows, or one to sum them and one to write."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.scaled import Scaled
from tensorop_cli.engine.work import Operand, Pass, Tile, Work
from tensorop_cli.ops.softmax.kernels.interface import (
    COMPILED_SCALES,
    ExpSums,
    Form,
    SoftmaxKernel,
    merged_sums,
)


class SoftmaxPasses(NamedTuple):
    form: Form

    def work(self, shape: Shape, dtype: DType) -> Work:
        summing = Pass(("x",), (), self._sum, self._merge)
        return _work(self.form, shape, dtype, summing, Pass(("x",), ("y",), self._write))

    def _sum(self, tile: Tile[SoftmaxKernel]) -> ExpSums:
        return tile.kernel.exp_sums(self.form, tile.arrays["x"])

    def _merge(self, a: ExpSums, b: ExpSums) -> ExpSums:
        tops, rests = (np.stack(pair, axis=-1) for pair in zip(a, b, strict=True))
        return merged_sums(tops, rests, abs(self.form.scale))

    def _write(self, tile: Tile[SoftmaxKernel]) -> None:
        arrays = tile.arrays
        arrays["y"] = tile.kernel.forward(self.form, arrays["x"], arrays["y"], *tile.known)


class GradientPasses(NamedTuple):
    """The operand x holds the forward op's y."""

    form: Form

    def work(self, shape: Shape, dtype: DType) -> Work:
        summing = Pass(("dy",) if self.form.log else ("x", "dy"), (), self._sum, _added)
        return _work(self.form, shape, dtype, summing, Pass(("x", "dy"), ("dx",), self._write))

    def _sum(self, tile: Tile[SoftmaxKernel]) -> Scaled:
        dy = tile.arrays["dy"]
        return tile.kernel.gradient_sums(self.form, tile.arrays.get("x", dy), dy)

    def _write(self, tile: Tile[SoftmaxKernel]) -> None:
        y, dy, dx = (tile.arrays[name] for name in ("x", "dy", "dx"))
        tile.arrays["dx"] = tile.kernel.backward(self.form, y, dy, dx, *tile.known)


def _work(form: Form, shape: Shape, dtype: DType, summing: Pass, writing: Pass) -> Work:
    operand = Operand(shape, dtype, any_strides=True)
    return Work(
        shape,
        (form.axis,),
        dict.fromkeys(writing.reads, operand),
        dict.fromkeys(writing.writes, operand),
        fused=writing,
        split=(summing, writing),
        kernels=f"{__package__}.kernels",
        compiled=COMPILED_SCALES[0] <= form.scale <= COMPILED_SCALES[1],
    )


def _added(a: Scaled, b: Scaled) -> Scaled:
    if a.exponent is None and b.exponent is None:
        return Scaled(a.values + b.values, None)
    a, b = (Scaled.of(each.values) if each.exponent is None else each for each in (a, b))
    common = np.maximum(a.magnitudes(), b.magnitudes())
    return Scaled(a.at(common) + b.at(common), common)
