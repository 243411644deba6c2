"""The compiled kernels behind the common interface. ctypes releases the GIL while they run."""

import math
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import FLOATS, DType
from tensorop_cli.kernels.aligned import aligned_empty
from tensorop_cli.kernels.array import ArrayKernels
from tensorop_cli.kernels.cpu import library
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

SCRATCH_ROWS = 7
SINGLES_ROWS = 5

_TYPE_CODES = {np.dtype(dtype.carrier): code for code, dtype in enumerate(FLOATS)}
_SIZES = "dtype samples pixels groups channels plane centred streaming elements"
_ARRAYS = (
    "x dy weight bias shift offset m2 gain sum_g sum_gh out mean rstd variance "
    "dweight dbias scratch singles"
)


class _Tile(Structure):
    """Mirrors `Tile` in src/units.h."""

    _fields_ = (
        *((name, c_int64) for name in _SIZES.split()),
        ("eps", c_double),
        *((name, c_void_p) for name in _ARRAYS.split()),
    )


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "moments": (None, [POINTER(_Tile)]),
    "normalise": (None, [POINTER(_Tile)]),
    "gradient_sums": (None, [POINTER(_Tile)]),
    "backward": (None, [POINTER(_Tile)]),
    "power_sums": (None, [c_int64, c_void_p, *[c_int64] * 5, c_double, c_void_p, c_void_p]),
    "convert": (None, [c_int64, c_void_p, c_int64, c_void_p, c_int64]),
    "is_ordinary": (c_int, [c_void_p, c_int64, c_double]),
}


class CpuKernels:
    """`streaming` writes results past the cache, which pays when they will not be read soon."""

    def __init__(self, build: str, streaming: bool = False) -> None:
        self.name = build
        self.streaming = streaming
        self._functions = _functions_of(build)

    def takes(self, values: Array) -> bool:
        limit = 2.0**ORDINARY_EXPONENT
        return bool(self._functions["is_ordinary"](_address(values), values.size, limit))

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        if not dtype.is_float:
            ArrayKernels().convert(source, dtype, target, target_dtype)
            return
        self._functions["convert"](
            _TYPE_CODES[source.dtype],
            _address(source),
            _TYPE_CODES[target.dtype],
            _address(target),
            source.size,
        )

    def moments(self, x: Array, centred: bool) -> Moments:
        shift, offset, m2 = np.empty((3, x.shape[0], x.shape[2]))
        self._run("moments", Normalisation(0.0, centred), x, shift=shift, offset=offset, m2=m2)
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
        arrays = _frame_arrays(frame) | statistics._asdict()
        self._run("normalise", how, x, weight=weight, bias=bias, out=y, **arrays)

    def gradient_sums(
        self, x: Array, dy: Array, weight: Array | None, frame: Frame, affine: AffineGradients
    ) -> GradientSums:
        g, gh = np.empty((2, x.shape[0], x.shape[2]))
        arrays = _frame_arrays(frame) | _zeroed(affine) | {"sum_g": g, "sum_gh": gh}
        self._run("gradient_sums", Normalisation(0.0, True), x, dy=dy, weight=weight, **arrays)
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
        arrays = _frame_arrays(frame) | {"dy": dy, "weight": weight, "out": dx}
        if sums is None:
            self._run("backward", how, x, **arrays, **_zeroed(affine))
        else:
            self._run("backward", how, x, sums.elements, **arrays, sum_g=sums.g, sum_gh=sums.gh)

    def power_sums(self, x: Array, p: float) -> PowerSums:
        total = np.empty((x.shape[0], x.shape[2]))
        scale = None if p in (0, 1, 2) or math.isinf(p) else np.empty_like(total)
        if x.strides[1 if x.shape[2] == 1 else 2] != x.itemsize:
            x = np.ascontiguousarray(x)
        sizes = (*x.shape, x.strides[0] // x.itemsize, x.strides[1] // x.itemsize)
        self._functions["power_sums"](
            _TYPE_CODES[x.dtype], x.ctypes.data, *sizes, p, _address(total), _address(scale)
        )
        return PowerSums(total, scale)

    def _run(
        self, name: str, how: Normalisation, x: Array, elements: int = 0, /, **arrays: Array | None
    ) -> None:
        given = {name: array for name, array in arrays.items() if array is not None}
        if x.shape[1] == 1 and given.keys().isdisjoint(("weight", "bias", "dweight", "dbias")):
            # With nothing to tell channels apart, a unit is one plane and needs no scratch.
            x = x.reshape(*x.shape[:3], 1, -1)
        _, pixels, groups, channels, _ = x.shape
        if pixels > 1 or "dweight" in given or "dbias" in given:
            rows = SCRATCH_ROWS if pixels > 1 else 4
            given["scratch"] = aligned_empty((rows, groups, channels), "float64")
            given["scratch"].fill(0.0)
        if x.itemsize == 2:
            given["singles"] = aligned_empty((SINGLES_ROWS, groups, channels), "float32")
        tile = _Tile(
            _TYPE_CODES[x.dtype],
            *x.shape,
            how.centred,
            self.streaming,
            elements or _unit_size(x),
            how.eps,
            _address(x),
            **{name: _address(array) for name, array in given.items()},
        )
        self._functions[name](tile)


@cache
def _functions_of(build: str) -> dict[str, Any]:
    functions = {name: getattr(library.load(build), f"tensorop_{name}") for name in _SIGNATURES}
    for name, function in functions.items():
        function.restype, function.argtypes = _SIGNATURES[name]
    return functions


def _address(array: Array | None) -> int | None:
    if array is None:
        return None
    assert array.flags.c_contiguous, "kernels take dense tiles"
    return int(array.ctypes.data)


def _unit_size(x: Array) -> int:
    return int(x.shape[1] * x.shape[3] * x.shape[4])


def _frame_arrays(frame: Frame | None) -> dict[str, Array]:
    if frame is None:
        return {}
    return {"shift": frame.shift, "offset": frame.offset, "gain": frame.gain}


def _zeroed(affine: AffineGradients) -> dict[str, Array]:
    for gradient in affine:
        if gradient is not None:
            gradient.fill(0.0)
    return {"dweight": affine.weight, "dbias": affine.bias}
