"""The normalisations, forward and backward: one reduction on different axes."""

import math
from collections.abc import Mapping

import numpy as np

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from tensorop_cli.core.scaled import Scaled, is_ordinary
from tensorop_cli.engine.work import Arrays, Operand, Pass, State, Tile, Work
from tensorop_cli.ops.normalise.kernels.extremes import standardised
from tensorop_cli.ops.normalise.kernels.interface import (
    AffineGradients,
    Frame,
    GradientSums,
    Moments,
    NormaliseKernel,
    RowFormula,
    SkipTiles,
    StatisticsOut,
)
from tensorop_cli.ops.normalise.kernels.partials import (
    frame_of,
    merge_gradient_sums,
    merge_moments,
    statistics_of,
)
from tensorop_cli.ops.normalise.recipe import Recipe

NormaliseTile = Tile[NormaliseKernel]
_KERNELS = f"{__package__}.kernels"
_LIKE_X = ("x", "y", "dy", "dx", *SkipTiles._fields)
_ARRAY_TILE_ELEMENTS = 1 << 16


class Normalisation:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.units = recipe, recipe.units
        self.how = RowFormula(recipe.eps, recipe.centred)
        self.dtypes = {**recipe.inputs, **recipe.outputs}
        self.statistics = tuple(name for name in ("mean", "rstd") if name in self.dtypes)

    def work(self) -> Work:
        raise NotImplementedError

    def _inputs(self, dtype: DType) -> dict[str, Operand]:
        domain, affine = self.units.domain, self.recipe.affine
        return {
            name: Operand(domain, dtype)
            if name in _LIKE_X
            else Operand(affine.get(name, self.units.unit_shape(domain)), FLOAT64)
            for name in self.recipe.inputs
        }

    def _work(
        self,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        fused: Pass,
        *split: Pass,
    ) -> Work:
        units = self.units
        work = Work(units.domain, units.reduced, inputs, outputs, fused, split, _KERNELS)
        # Only array code has room for a weight that must be spread over a whole tile.
        if self.recipe.weighs_rows or not is_ordinary(np.array(self.recipe.weight_offset)):
            return work._replace(compiled=False, tile_elements=_ARRAY_TILE_ELEMENTS)
        return work

    def _tile_dtype(self) -> DType:
        """Kernels take one dtype. Any mixture is widened on reading and rounded on writing."""
        first, *others = (dtype for name, dtype in self.dtypes.items() if name in _LIKE_X)
        # Kernels sum only as precisely as their tile's dtype needs.
        others += [dtype for dtype in self.recipe.outputs.values() if dtype == FLOAT64]
        return first if first in FLOATS and all(other == first for other in others) else FLOAT64

    def _five_axes(self, tile: Array) -> Array:
        return tile.reshape(self.units.five_axes(tile.shape))

    def _per_channel(self, arrays: Arrays, name: str) -> Array | None:
        if name not in arrays:
            return None
        values, shape = arrays[name], self.units.channel_shape(arrays["x"].shape)
        if values.shape != shape:
            xp = namespace(values)
            values = xp.ascontiguousarray(xp.broadcast_to(values, shape))
        return values.reshape(self.units.five_axes(shape)[2:4])

    def _weight(self, arrays: Arrays) -> Array | None:
        weight, offset = self._per_channel(arrays, "weight"), self.recipe.weight_offset
        return weight + offset if weight is not None and offset else weight

    def _skip(self, arrays: Arrays) -> SkipTiles:
        return SkipTiles(
            **{n: self._five_axes(arrays[n]) for n in SkipTiles._fields if n in arrays}
        )

    @property
    def _addends(self) -> tuple[str, ...]:
        return ("x", "residual") if "residual" in self.dtypes else ("x",)

    def _per_unit(self, arrays: Arrays, name: str) -> Array | None:
        if name not in arrays:
            return None
        return arrays[name].reshape(self.units.five_axes(arrays[name].shape)[0:3:2])

    def _measure(self, tile: NormaliseTile) -> Moments:
        x = self._five_axes(tile.arrays["x"])
        return tile.kernel.moments(x, self.how.centred, self._skip(tile.arrays))


class Forward(Normalisation):
    def work(self) -> Work:
        domain, dtype = self.units.domain, self._tile_dtype()
        statistic = Operand(
            self.units.unit_shape(domain),
            FLOAT64 if dtype == FLOAT64 else FLOAT32,
            when_empty=math.nan,
        )
        inputs = self._inputs(dtype)
        full = {name: inputs["x"] for name in self.recipe.outputs if name in _LIKE_X}
        outputs = full | dict.fromkeys(self.statistics, statistic)
        return self._work(
            inputs,
            outputs,
            Pass(tuple(inputs), tuple(outputs), self._normalise),
            Pass(self._addends, (), self._measure, merge_moments, self._conclude),
            Pass(tuple(inputs), tuple(full), self._normalise),
        )

    def _normalise(self, tile: NormaliseTile) -> None:
        _, arrays, known, kernel = tile
        mean, spread = self._per_unit(arrays, "mean"), self._per_unit(arrays, "rstd")
        kernel.normalise(
            self.how,
            self._five_axes(arrays["x"]),
            self._weight(arrays),
            self._per_channel(arrays, "bias"),
            known[0] if known else None,
            self._five_axes(arrays["y"]),
            StatisticsOut(mean, None, spread)
            if self.recipe.rstd_holds_variance
            else StatisticsOut(mean, spread),
            self._skip(arrays),
        )

    def _conclude(self, moments: Moments) -> tuple[Frame, Arrays]:
        frame = frame_of(moments, self.how.eps)
        mean, rstd, variance = statistics_of(moments, frame)
        found = {"mean": mean, "rstd": variance if self.recipe.rstd_holds_variance else rstd}
        return frame, {name: found[name] for name in self.statistics}


class Backward(Normalisation):
    def work(self) -> Work:
        inputs, gradients = self._inputs(self._tile_dtype()), self._gradients()
        reads = tuple(inputs)
        summing = tuple(name for name in reads if name != "dsum")
        measure = Pass(self._addends, (), self._measure, merge_moments, self._conclude_frame)
        return self._work(
            inputs,
            {"dx": inputs["x"]} | gradients,
            Pass(reads, ("dx", *gradients), self._backward),
            *(() if self.statistics else (measure,)),
            Pass(summing, tuple(gradients), self._sum, merge_gradient_sums),
            Pass(reads, ("dx",), self._backward),
        )

    def _gradients(self) -> dict[str, Operand]:
        wide = self._tile_dtype() == FLOAT64
        return {
            name: Operand(self.recipe.affine["weight"], FLOAT64, summed=True, wide=wide)
            for name in ("dweight", "dbias")
            if name in self.dtypes
        }

    def _conclude_frame(self, moments: Moments) -> tuple[Frame, Arrays]:
        return frame_of(moments, self.how.eps), {}

    def _sum(self, tile: NormaliseTile) -> GradientSums:
        _, arrays, known, kernel = tile
        frame, affine = self._frame(arrays, known), self._affine_gradients(arrays)
        assert frame is not None, "saved, or found by the pass before"
        x, dy = self._five_axes(arrays["x"]), self._five_axes(arrays["dy"])
        sums = kernel.gradient_sums(x, dy, self._weight(arrays), frame, affine, self._skip(arrays))
        self._finish_shares(tile, frame, affine)
        return sums

    def _backward(self, tile: NormaliseTile) -> None:
        _, arrays, known, kernel = tile
        frame, affine = self._frame(arrays, known), self._affine_gradients(arrays)
        kernel.backward(
            self.how,
            self._five_axes(arrays["x"]),
            self._five_axes(arrays["dy"]),
            self._weight(arrays),
            frame,
            known[-1] if known else None,
            self._five_axes(arrays["dx"]),
            affine,
            self._skip(arrays),
        )
        self._finish_shares(tile, frame, affine)

    def _frame(self, arrays: Arrays, known: tuple[State, ...]) -> Frame | None:
        mean, spread = self._per_unit(arrays, "mean"), self._per_unit(arrays, "rstd")
        if spread is None:
            return known[0] if known else None
        xp = namespace(spread)
        zeros = xp.zeros_like(spread)
        gain = 1 / xp.sqrt(spread + self.how.eps) if self.recipe.rstd_holds_variance else spread
        return Frame(zeros if mean is None else mean, zeros, gain)

    def _affine_gradients(self, arrays: Arrays) -> AffineGradients:
        return AffineGradients(*(self._per_channel(arrays, name) for name in ("dweight", "dbias")))

    def _finish_shares(
        self, tile: NormaliseTile, frame: Frame | None, affine: AffineGradients
    ) -> None:
        arrays = tile.arrays
        x, dy = arrays["x"], arrays["dy"]
        may_be_extreme = "dweight" in arrays and tile.kernel.rescales
        if not may_be_extreme or all(is_ordinary(arrays[n]) for n in ("dy", *self._addends)):
            self._sum_over_shared_weights(arrays, affine)
            return
        # This tile's share may lie outside float64's range although the whole sum does not.
        frame = frame or frame_of(self._measure(tile), self.how.eps)
        h = standardised(self._five_axes(x), self._skip(arrays).residual, frame)
        products = Scaled._make(each.reshape(x.shape) for each in h).times(dy)
        shared = tuple(axis for axis, size in enumerate(arrays["dweight"].shape) if size == 1)
        arrays["dweight"] = products.summed(shared)
        if "dbias" in arrays:
            arrays["dbias"] = Scaled.of(dy).summed(shared)

    def _sum_over_shared_weights(self, arrays: Arrays, affine: AffineGradients) -> None:
        """Where channels share a broadcast weight, its gradient is the sum of theirs."""
        shape = self.units.channel_shape(arrays["x"].shape)
        for name, gradient in zip(("dweight", "dbias"), affine, strict=True):
            if gradient is not None and arrays[name].shape != shape:
                shared = tuple(axis for axis, size in enumerate(arrays[name].shape) if size == 1)
                arrays[name] = gradient.reshape(shape).sum(axis=shared, keepdims=True)
