"""The normalisations on the CUDA kernels. They run on the current stream."""

from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.native.cuda import launches
from tensorop_cli.native.cuda.device import CudaDevice, on_pack_boundaries
from tensorop_cli.native.cuda.launches import Launch
from tensorop_cli.native.cuda.programs import variant_name
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.ops.normalise.kernels.interface import (
    NO_SKIP,
    AffineGradients,
    Frame,
    GradientSums,
    Moments,
    RowFormula,
    SkipTiles,
    StatisticsOut,
    frame_arrays,
    unit_size,
)

_ANY = RowFormula(0.0, True)


class CudaNormalise:
    dtypes = TYPE_CODES
    rescales = False

    def __init__(self, device: CudaDevice, dtype: DType) -> None:
        self._launcher, self._limits, self._dtype = device.launcher, device.launcher.limits, dtype
        self._empty, self._reduced = device.empty, device.reduced

    def moments(self, x: Array, centred: bool, skip: SkipTiles = NO_SKIP) -> Moments:
        shift, offset, m2, _ = self._measured(RowFormula(0.0, centred), x, StatisticsOut(), skip)
        return Moments(unit_size(x), shift, offset, m2)

    def normalise(
        self,
        how: RowFormula,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: StatisticsOut,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        arrays = {"x": x, "weight": weight, "bias": bias, "out": y, **skip._asdict()}
        if frame is None and (fused := self._fused(x, skip, backward=False)):
            self._run(fused, how, arrays | statistics._asdict())
            return
        arrays |= frame_arrays(frame or self._frame(how, x, statistics, skip))
        self._run(self._split(x, skip, backward=False), how, arrays)

    def gradient_sums(
        self,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> GradientSums:
        launch = self._split(x, SkipTiles(skip.residual), backward=True)
        partials = self._empty(2 * x.shape[0] * x.shape[2], launch.numbers["pieces"], 1)
        arrays = {"x": x, "dy": dy, "weight": weight, "partials": partials, **frame_arrays(frame)}
        arrays["residual"] = skip.residual
        self._run_summing(launch, _ANY, arrays, affine)
        g, gh = self._reduced("Signed", partials, FLOAT64).reshape(2, x.shape[0], x.shape[2])
        return GradientSums(unit_size(x), g, gh)

    def backward(
        self,
        how: RowFormula,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        arrays = {"x": x, "dy": dy, "weight": weight, "out": dx, **skip._asdict()}
        if sums is None and (fused := self._fused(x, skip, backward=True)):
            self._run_summing(fused, how, arrays | frame_arrays(frame), affine)
            return
        frame = frame or self._frame(how, x, StatisticsOut(), skip)
        sums = sums or self.gradient_sums(x, dy, weight, frame, affine, skip)
        arrays |= frame_arrays(frame) | {"sum_g": sums.g, "sum_gh": sums.gh}
        self._run(self._split(x, skip, backward=True), how, arrays, sums.elements)

    def _fused(self, x: Array, skip: SkipTiles, backward: bool) -> Launch | None:
        return launches.fused_launch(x.shape, x.itemsize, backward, self._limits, _read_of(skip))

    def _split(self, x: Array, skip: SkipTiles, backward: bool) -> Launch:
        return launches.split_launch(x.shape, x.itemsize, backward, self._limits, _read_of(skip))

    def _frame(
        self, how: RowFormula, x: Array, statistics: StatisticsOut, skip: SkipTiles
    ) -> Frame:
        shift, offset, _, gain = self._measured(how, x, statistics, skip)
        return Frame(shift, offset, gain)

    def _measured(
        self, how: RowFormula, x: Array, statistics: StatisticsOut, skip: SkipTiles
    ) -> Array:
        """Each unit's shift, offset, m2 and gain. Writes `statistics`."""
        launch = self._split(x, SkipTiles(skip.residual), backward=False)
        units, pieces = x.shape[0] * x.shape[2], launch.numbers["pieces"]
        partials, merged = self._empty(units, pieces, 4), self._empty(4, x.shape[0], x.shape[2])
        self._run(launch, how, {"x": x, "residual": skip.residual, "partials": partials})
        name, grid, numbers, _ = launches.merge_launch(units, pieces)
        arrays = {"partials": partials, "merged": merged, **statistics._asdict()}
        self._launcher.launch(name, grid, numbers | _constants(how, x), **arrays)
        return merged

    def _run(
        self,
        launch: Launch,
        how: RowFormula,
        arrays: dict[str, Array | None],
        elements: int | None = None,
    ) -> None:
        assert all(each is None or each.flags.c_contiguous for each in arrays.values())
        x: Array = arrays["x"]
        numbers = launch.numbers | _constants(how, x, elements)
        if not on_pack_boundaries(*map(arrays.get, ("x", "dy", "out", *SkipTiles._fields))):
            numbers["aligned"] = False
        self._launcher.launch(
            variant_name(launch.kernel, self._dtype), launch.grid, numbers, **arrays
        )

    def _run_summing(
        self,
        launch: Launch,
        how: RowFormula,
        arrays: dict[str, Array | None],
        affine: AffineGradients,
    ) -> None:
        """Runs a backward kernel, then adds up its blocks' shares of the weight's gradients."""
        wanted = {f"d{name}": each for name, each in affine._asdict().items() if each is not None}
        shares = {name: self._empty(1, launch.parts, each.size) for name, each in wanted.items()}
        self._run(launch, how, arrays | shares)
        for name, target in wanted.items():
            self._reduced("Signed", shares[name], FLOAT64, target=target)


def _constants(how: RowFormula, x: Array, elements: int | None = None) -> dict[str, Any]:
    share = 1 / (elements or unit_size(x))
    wide = x.itemsize == FLOAT64.itemsize
    return {"centred": how.centred, "wide_statistics": wide, "eps": how.eps, "share": share}


def _read_of(skip: SkipTiles) -> int:
    return (skip.residual is not None) + (skip.dsum is not None)


KERNEL = CudaNormalise
