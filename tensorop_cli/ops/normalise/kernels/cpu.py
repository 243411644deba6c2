"""The normalisations on the compiled core."""

from ctypes import Structure, c_double, c_int64, c_void_p

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.native.cpu.device import CpuDevice, address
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

SCRATCH_ROWS = 9
SINGLES_ROWS = 5

_SIZES = "dtype samples pixels groups channels plane centred streaming elements"
_ARRAYS = (
    "x dy residual dsum weight bias shift offset m2 gain sum_g sum_gh out sum mean rstd variance "
    "dweight dbias scratch singles"
)


class _Tile(Structure):
    """Mirrors `Tile` in src/units.h."""

    _fields_ = (
        *((name, c_int64) for name in _SIZES.split()),
        ("eps", c_double),
        *((name, c_void_p) for name in _ARRAYS.split()),
    )


class CpuNormalise:
    dtypes = TYPE_CODES
    rescales = False

    def __init__(self, device: CpuDevice, dtype: DType) -> None:
        self.device, self._code = device, TYPE_CODES[dtype]

    def moments(self, x: Array, centred: bool, skip: SkipTiles = NO_SKIP) -> Moments:
        shift, offset, m2 = self._per_unit(x, 3)
        arrays = {"residual": skip.residual, "shift": shift, "offset": offset, "m2": m2}
        self._run("moments", RowFormula(0.0, centred), x, **arrays)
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
        arrays = frame_arrays(frame) | statistics._asdict() | skip._asdict()
        self._run("normalise", how, x, weight=weight, bias=bias, out=y, **arrays)

    def gradient_sums(
        self,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> GradientSums:
        g, gh = self._per_unit(x, 2)
        arrays = frame_arrays(frame) | _zeroed(affine) | {"sum_g": g, "sum_gh": gh} | skip._asdict()
        self._run("gradient_sums", RowFormula(0.0, True), x, dy=dy, weight=weight, **arrays)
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
        arrays = frame_arrays(frame) | {"dy": dy, "weight": weight, "out": dx} | skip._asdict()
        if sums is None:
            self._run("backward", how, x, **arrays, **_zeroed(affine))
        else:
            self._run("backward", how, x, sums.elements, **arrays, sum_g=sums.g, sum_gh=sums.gh)

    def _per_unit(self, x: Array, count: int) -> list[Array]:
        return [self.device.empty((x.shape[0], x.shape[2]), FLOAT64) for _ in range(count)]

    def _run(
        self, name: str, how: RowFormula, x: Array, elements: int = 0, /, **arrays: Array | None
    ) -> None:
        given = {name: array for name, array in arrays.items() if array is not None}
        if x.shape[1] == 1 and given.keys().isdisjoint(("weight", "bias", "residual")):
            # With nothing to tell channels apart, a unit is one plane and needs no scratch.
            x = x.reshape(*x.shape[:3], 1, -1)
        _, pixels, groups, channels, _ = x.shape
        if pixels > 1 or "dweight" in given or "dbias" in given:
            rows = SCRATCH_ROWS if pixels > 1 else 4
            given["scratch"] = self.device.empty((rows, groups, channels), FLOAT64)
            given["scratch"].fill(0.0)
        if x.itemsize == 2:
            given["singles"] = self.device.empty((SINGLES_ROWS, groups, channels), FLOAT32)
        tile = _Tile(
            self._code,
            *x.shape,
            how.centred,
            self.device.streaming,
            elements or unit_size(x),
            how.eps,
            address(x),
            **{name: address(array) for name, array in given.items()},
        )
        self.device.call(name, tile)


def _zeroed(affine: AffineGradients) -> dict[str, Array]:
    for gradient in affine:
        if gradient is not None:
            gradient.fill(0.0)
    return {"dweight": affine.weight, "dbias": affine.bias}


KERNEL = CpuNormalise
