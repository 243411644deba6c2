"""Layernorm, rmsnorm and groupnorm, forward and backward: one reduction on different axes."""

import math
from collections.abc import Mapping

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.units import Units
from tensorop_cli.kernels.extremes import Scaled, is_ordinary, standardised
from tensorop_cli.kernels.interface import (
    AffineGradients,
    Array,
    Frame,
    GradientSums,
    Kernels,
    Moments,
    Normalisation,
    Statistics,
)
from tensorop_cli.kernels.partials import (
    frame_of,
    merge_gradient_sums,
    merge_moments,
    namespace,
    statistics_of,
)
from tensorop_cli.reductions.work import Arrays, Operand, Pass, State, Work

Known = tuple[State, ...]


class _Normalisation:
    """`affine` has the shape in the domain of each weight or bias; `dtypes` that of each tensor."""

    def __init__(
        self,
        units: Units,
        eps: float,
        centred: bool,
        affine: Mapping[str, Shape],
        dtypes: Mapping[str, DType],
        rstd_holds_variance: bool,
    ) -> None:
        self.units = units
        self.how = Normalisation(eps, centred)
        self.affine = affine
        self.dtypes = dtypes
        self.rstd_holds_variance = rstd_holds_variance
        self.statistics = tuple(name for name in ("mean", "rstd") if name in dtypes)

    def _tile_dtype(self, *names: str) -> DType:
        """Kernels take one dtype. Any mixture is widened on reading and rounded on writing."""
        first, *others = (self.dtypes[name] for name in names)
        return first if first.is_float and all(other == first for other in others) else FLOAT64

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

    def _per_unit(self, arrays: Arrays, name: str) -> Array | None:
        if name not in arrays:
            return None
        return arrays[name].reshape(self.units.five_axes(arrays[name].shape)[0:3:2])

    def _measure(self, kernels: Kernels, arrays: Arrays, known: Known) -> Moments:
        return kernels.moments(self._five_axes(arrays["x"]), self.how.centred)


class Forward(_Normalisation):
    def work(self) -> Work:
        domain, dtype = self.units.domain, self._tile_dtype("x", "y")
        if any(self.dtypes[name] == FLOAT64 for name in self.statistics):
            dtype = FLOAT64
        statistic = Operand(
            self.units.unit_shape(domain),
            FLOAT64 if dtype == FLOAT64 else FLOAT32,
            when_empty=math.nan,
        )
        inputs = {"x": Operand(domain, dtype)}
        inputs |= {name: Operand(shape, FLOAT64) for name, shape in self.affine.items()}
        outputs = {"y": inputs["x"]} | dict.fromkeys(self.statistics, statistic)
        return Work(
            domain,
            self.units.reduced,
            inputs,
            outputs,
            fused=Pass(tuple(inputs), tuple(outputs), self._normalise),
            split=(
                Pass(("x",), (), self._measure, merge_moments, self._conclude),
                Pass(tuple(inputs), ("y",), self._normalise),
            ),
        )

    def _normalise(self, kernels: Kernels, arrays: Arrays, known: Known) -> None:
        mean, spread = self._per_unit(arrays, "mean"), self._per_unit(arrays, "rstd")
        kernels.normalise(
            self.how,
            self._five_axes(arrays["x"]),
            self._per_channel(arrays, "weight"),
            self._per_channel(arrays, "bias"),
            known[0] if known else None,
            self._five_axes(arrays["y"]),
            Statistics(mean, None, spread)
            if self.rstd_holds_variance
            else Statistics(mean, spread),
        )

    def _conclude(self, moments: Moments) -> tuple[Frame, Arrays]:
        frame = frame_of(moments, self.how.eps)
        mean, rstd, variance = statistics_of(moments, frame)
        found = {"mean": mean, "rstd": variance if self.rstd_holds_variance else rstd}
        return frame, {name: found[name] for name in self.statistics}


class Backward(_Normalisation):
    def work(self) -> Work:
        domain = self.units.domain
        # Kernels sum only as precisely as their tile's dtype needs.
        wide = self.dtypes.get("dweight") == FLOAT64
        full = Operand(domain, FLOAT64 if wide else self._tile_dtype("x", "dy", "dx"))
        inputs = {"x": full, "dy": full}
        inputs |= {name: Operand(shape, FLOAT64) for name, shape in self.affine.items()}
        inputs |= dict.fromkeys(self.statistics, Operand(self.units.unit_shape(domain), FLOAT64))
        gradients = {
            name: Operand(self.affine["weight"], FLOAT64, summed=True)
            for name in ("dweight", "dbias")
            if name in self.dtypes
        }
        reads = tuple(inputs)
        measure = Pass(("x",), (), self._measure, merge_moments, self._conclude_frame)
        return Work(
            domain,
            self.units.reduced,
            inputs,
            {"dx": full} | gradients,
            fused=Pass(reads, ("dx", *gradients), self._backward),
            split=(
                *(() if self.statistics else (measure,)),
                Pass(reads, tuple(gradients), self._sum, merge_gradient_sums, _conclude_sums),
                Pass(reads, ("dx",), self._backward),
            ),
        )

    def _conclude_frame(self, moments: Moments) -> tuple[Frame, Arrays]:
        return frame_of(moments, self.how.eps), {}

    def _sum(self, kernels: Kernels, arrays: Arrays, known: Known) -> GradientSums:
        frame, affine = self._frame(arrays, known), self._affine_gradients(arrays)
        assert frame is not None, "saved, or found by the pass before"
        x, dy = self._five_axes(arrays["x"]), self._five_axes(arrays["dy"])
        sums = kernels.gradient_sums(x, dy, self._per_channel(arrays, "weight"), frame, affine)
        self._finish_shares(kernels, arrays, frame, affine)
        return sums

    def _backward(self, kernels: Kernels, arrays: Arrays, known: Known) -> None:
        frame, affine = self._frame(arrays, known), self._affine_gradients(arrays)
        kernels.backward(
            self.how,
            self._five_axes(arrays["x"]),
            self._five_axes(arrays["dy"]),
            self._per_channel(arrays, "weight"),
            frame,
            known[-1] if known else None,
            self._five_axes(arrays["dx"]),
            affine,
        )
        self._finish_shares(kernels, arrays, frame, affine)

    def _frame(self, arrays: Arrays, known: Known) -> Frame | None:
        mean, spread = self._per_unit(arrays, "mean"), self._per_unit(arrays, "rstd")
        if spread is None:
            return known[0] if known else None
        xp = namespace(spread)
        zeros = xp.zeros_like(spread)
        gain = 1 / xp.sqrt(spread + self.how.eps) if self.rstd_holds_variance else spread
        return Frame(zeros if mean is None else mean, zeros, gain)

    def _affine_gradients(self, arrays: Arrays) -> AffineGradients:
        return AffineGradients(*(self._per_channel(arrays, name) for name in ("dweight", "dbias")))

    def _finish_shares(
        self, kernels: Kernels, arrays: Arrays, frame: Frame | None, affine: AffineGradients
    ) -> None:
        x, dy = arrays["x"], arrays["dy"]
        may_be_extreme = "dweight" in arrays and kernels.name == "array" and x.dtype == "float64"
        if not may_be_extreme or (is_ordinary(x) and is_ordinary(dy)):
            self._sum_over_shared_weights(arrays, affine)
            return
        # This tile's share may lie outside float64's range although the whole sum does not.
        frame = frame or frame_of(self._measure(kernels, arrays, ()), self.how.eps)
        h = standardised(self._five_axes(x), frame)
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


def _conclude_sums(sums: GradientSums) -> tuple[GradientSums, Arrays]:
    return sums, {}
