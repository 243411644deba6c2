"""The CUDA kernels behind the common interface. They run on the current stream."""

import math
from typing import Any

from tensorop_cli.core.dtypes import FLOAT64, FLOATS, DType
from tensorop_cli.kernels.cuda import launches
from tensorop_cli.kernels.cuda.conversion import FORMATS, convert
from tensorop_cli.kernels.cuda.launches import PACK_BYTES, Launch
from tensorop_cli.kernels.cuda.programs import Launcher, variant_name
from tensorop_cli.kernels.interface import (
    ORDINARY_EXPONENT,
    AffineGradients,
    Array,
    Frame,
    GradientSums,
    Moments,
    Normalisation,
    PowerSums,
    Statistics,
)

_ANY = Normalisation(0.0, True)
_WHOLE_POWERS = (0, 1, 2, 3, 4)


class CudaKernels:
    name = "cuda"

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._limits, self._cupy = launcher, launcher.limits, launcher.cupy

    def takes(self, values: Array) -> bool:
        flag = self._cupy.zeros(1, "int32")
        grid = launches.elements_grid(values.size, self._limits)
        numbers = {"count": values.size, "limit": 2.0**ORDINARY_EXPONENT}
        self._launcher.launch("flag_extremes", grid, numbers, source=values, target=flag)
        return not flag.get()[0]

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        convert(self._launcher, source if dtype.is_float else source.astype("float64"), target)

    def moments(self, x: Array, centred: bool) -> Moments:
        shift, offset, m2, _ = self._measured(Normalisation(0.0, centred), x, Statistics())
        return Moments(_unit_size(x), shift, offset, m2)

    def normalise(
        self,
        how: Normalisation,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: Statistics,
    ) -> None:
        arrays = {"x": x, "weight": weight, "bias": bias, "out": y}
        if frame is None and (fused := self._fused(x, backward=False)):
            self._run(fused, how, arrays | statistics._asdict())
            return
        arrays |= _frame_arrays(frame or self._frame(how, x, statistics))
        self._run(self._split(x, backward=False), how, arrays)

    def gradient_sums(
        self, x: Array, dy: Array, weight: Array | None, frame: Frame, affine: AffineGradients
    ) -> GradientSums:
        launch = self._split(x, backward=True)
        partials = self._empty(2 * x.shape[0] * x.shape[2], launch.numbers["pieces"], 1)
        arrays = {"x": x, "dy": dy, "weight": weight, "partials": partials, **_frame_arrays(frame)}
        self._run_summing(launch, _ANY, arrays, affine)
        g, gh = self._reduced("Signed", partials).reshape(2, x.shape[0], x.shape[2])
        return GradientSums(_unit_size(x), g, gh)

    def backward(
        self,
        how: Normalisation,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
    ) -> None:
        arrays = {"x": x, "dy": dy, "weight": weight, "out": dx}
        if sums is None and (fused := self._fused(x, backward=True)):
            self._run_summing(fused, how, arrays | _frame_arrays(frame), affine)
            return
        frame = frame or self._frame(how, x, Statistics())
        sums = sums or self.gradient_sums(x, dy, weight, frame, affine)
        arrays |= _frame_arrays(frame) | {"sum_g": sums.g, "sum_gh": sums.gh}
        self._run(self._split(x, backward=True), how, arrays, sums.elements)

    def power_sums(self, x: Array, p: float) -> PowerSums:
        if x.strides[1 if x.shape[2] == 1 else 2] != x.itemsize:
            x = self._cupy.ascontiguousarray(x)
        if p in _WHOLE_POWERS:
            total = self._reduced("Square" if p == 2 else "WholePower", x, p)
            # Only powers up to 2 may go without a scale. A norm is its own, with a total of 1.
            return (
                PowerSums(total)
                if p <= 2
                else PowerSums(self._cupy.ones_like(total), total ** (1 / p))
            )
        extreme = self._reduced("Extreme", x, p)
        if math.isinf(p):
            return PowerSums(extreme)
        return PowerSums(self._reduced("RelativePower", x, p, scale=extreme), extreme)

    def _fused(self, x: Array, backward: bool) -> Launch | None:
        return launches.fused_launch(x.shape, x.itemsize, backward, self._limits)

    def _split(self, x: Array, backward: bool) -> Launch:
        return launches.split_launch(x.shape, x.itemsize, backward, self._limits)

    def _frame(self, how: Normalisation, x: Array, statistics: Statistics) -> Frame:
        shift, offset, _, gain = self._measured(how, x, statistics)
        return Frame(shift, offset, gain)

    def _measured(self, how: Normalisation, x: Array, statistics: Statistics) -> Array:
        """Each unit's shift, offset, m2 and gain. Writes `statistics`."""
        launch = self._split(x, backward=False)
        units, pieces = x.shape[0] * x.shape[2], launch.numbers["pieces"]
        partials, merged = self._empty(units, pieces, 4), self._empty(4, x.shape[0], x.shape[2])
        self._run(launch, how, {"x": x, "partials": partials})
        name, grid, numbers, _ = launches.merge_launch(units, pieces)
        arrays = {"partials": partials, "merged": merged, **statistics._asdict()}
        self._launcher.launch(name, grid, numbers | _constants(how, x), **arrays)
        return merged

    def _run(
        self,
        launch: Launch,
        how: Normalisation,
        arrays: dict[str, Array | None],
        elements: int | None = None,
    ) -> None:
        assert all(each is None or each.flags.c_contiguous for each in arrays.values())
        x: Array = arrays["x"]
        numbers = launch.numbers | _constants(how, x, elements)
        if not _on_pack_boundaries(x, arrays.get("dy"), arrays.get("out")):
            numbers["aligned"] = False
        self._launcher.launch(
            variant_name(launch.kernel, _dtype(x)), launch.grid, numbers, **arrays
        )

    def _run_summing(
        self,
        launch: Launch,
        how: Normalisation,
        arrays: dict[str, Array | None],
        affine: AffineGradients,
    ) -> None:
        """Runs a backward kernel, then adds up its blocks' shares of the weight's gradients."""
        wanted = {f"d{name}": each for name, each in affine._asdict().items() if each is not None}
        shares = {name: self._empty(1, launch.parts, each.size) for name, each in wanted.items()}
        self._run(launch, how, arrays | shares)
        for name, target in wanted.items():
            self._reduced("Signed", shares[name], target=target)

    def _reduced(
        self,
        term: str,
        x: Array,
        p: float = 0.0,
        scale: Array | None = None,
        target: Array | None = None,
    ) -> Array:
        """(before, after), from (before, length, after). `term` names a struct of norms.cu."""
        before, _, after = x.shape
        walk, grid, sizes, _ = launches.lines_launch(x.shape, x.itemsize, self._limits)
        slices, strides = sizes["slices"], x.strides[:2]
        numbers = sizes | {"p": p}
        numbers["before_stride"], numbers["row_stride"] = (step // x.itemsize for step in strides)
        if not _on_pack_boundaries(x) or math.gcd(*strides) % PACK_BYTES:
            numbers["aligned"] = False
        out = target if slices == 1 and target is not None else self._empty(before * slices, after)
        name = variant_name(f"{term}_{walk}", _dtype(x))
        self._launcher.launch(name, grid, numbers, x=x, scale=scale, out=out)
        if slices == 1:
            return out
        finishing = "Extreme" if term == "Extreme" else "Signed"
        return self._reduced(finishing, out.reshape(before, slices, after), p, target=target)

    def _empty(self, *shape: int) -> Array:
        return self._cupy.empty(shape, FLOAT64.carrier)


def _constants(how: Normalisation, x: Array, elements: int | None = None) -> dict[str, Any]:
    share = 1 / (elements or _unit_size(x))
    wide = x.itemsize == FLOAT64.itemsize
    return {"centred": how.centred, "wide_statistics": wide, "eps": how.eps, "share": share}


def _dtype(x: Array) -> DType:
    return FLOATS[FORMATS[x.dtype]]


def _unit_size(x: Array) -> int:
    return int(x.shape[1] * x.shape[3] * x.shape[4])


def _on_pack_boundaries(*arrays: Array | None) -> bool:
    return not any(array.data.ptr % PACK_BYTES for array in arrays if array is not None)


def _frame_arrays(frame: Frame | None) -> dict[str, Array]:
    if frame is None:
        return {}
    return {"shift": frame.shift, "offset": frame.offset, "gain": frame.gain}
