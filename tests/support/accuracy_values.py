"""The kinds of values that the accuracy cases are made of."""

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}


def draw(kind, rng, count, width, dtype):
    """`count` rows of `width` values of this kind and dtype."""
    shape = (count, width)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        lowest = limits.max - 8 if kind == "offset" else limits.min
        return rng.integers(lowest, limits.max, shape, dtype, endpoint=True)
    return _floats(kind, rng, shape, ml_dtypes.finfo(dtype)).astype(dtype)


def _floats(kind, rng, shape, info):
    largest, step = float(info.max), float(info.eps)
    values = rng.normal(0.5, 2, shape)
    signs = rng.choice([-1.0, 1.0], shape)
    few = rng.integers(-4, 5, shape)
    match kind:
        case "normal":
            pass
        case "offset":  # A large mean, and a spread of a few ULPs: 1e15 +- 1 in float64.
            values = (0.3 / step) * (1 + step * few)
        case "offset-huge":
            values = 0.9 * largest * (1 + step * few) * signs[:, :1]
        case "outlier-first":  # Defeats a shift by the first element.
            values[:, 0] = 10 / step
        case "offset-after-zero":
            values = (0.3 / step) * (1 + step * few)
            values[:, 0] = 0
        case "constant":  # The sum of a row is inexact; one row is all zeros.
            values = np.broadcast_to(values[:, :1] * 100.1, shape).copy()
            values[-1] = 0
        case "constant-huge":
            values = np.broadcast_to(largest * signs[:, :1], shape)
        case "one-ulp":  # Constant, but for one element by one ULP.
            values = np.full(shape, 1.5)
            values[:, -1] += step
        case "huge":  # Sums and differences overflow, as well as squares.
            values = largest * rng.uniform(0.5, 1, shape) * signs
            values[:, 0] = largest
        case "large":  # Squares overflow; sums of a few hundred do not.
            values *= largest / 4096
        case "tiny":
            values *= float(info.smallest_normal) * 4
        case "subnormal":
            values = rng.integers(1, 100, shape) * signs * float(info.smallest_subnormal)
        case "any-exponent":
            exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 1, shape)
            values = np.ldexp(signs * rng.uniform(1, 1.9, shape), exponents)
        case "rows-differ":  # A scale shared between rows would ruin one of them.
            values[0::3] *= largest / 16
            values[1::3] *= float(info.smallest_normal) * 16
        case "tiny-then-large":  # The partial results of a split row differ in scale.
            values[:, : shape[1] // 2] *= float(info.smallest_normal) * 16
            values[:, shape[1] // 2 :] *= largest / 4096
        case "ramp":  # The partial results of a split row differ in mean.
            values += np.linspace(100, 5000, shape[1])
        case "sparse":
            values *= rng.random(shape) < 0.5
            values[-1] = 0
        case "nan" | "inf" | "-inf":  # In one row, between two good ones.
            values[1, rng.integers(shape[1])] = float(kind)
        case "both-infs":
            values[1, 0], values[1, -1] = np.inf, -np.inf
        case _:
            raise ValueError(kind)
    return values


def rearrange(array, storage):
    """The same values in differently arranged memory."""
    match storage:
        case "contiguous":
            return np.array(array, order="C")
        case "fortran":
            return np.array(array, order="F")
        case "reversed":
            return np.flip(np.flip(array).copy())
        case "stepped" | "padded":
            width = array.shape[-1]
            wider = np.full((*array.shape[:-1], 2 * width + 1), np.nan, array.dtype)
            view = wider[..., 1::2] if storage == "stepped" else wider[..., 1 : width + 1]
            view[...] = array
            return view
        case "unaligned":
            view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
            view[...] = array
            return view
        case "broadcast":  # The one that changes values: the first slice stands for all.
            return np.broadcast_to(array[:1], array.shape)
    raise ValueError(storage)
