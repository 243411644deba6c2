"""What every op should return, and the accuracy promise as an assertion.

Shares no code with the product. It computes in long double: 64 bits of precision against the
43 that the promise asks for, and exponents up to 1e4932, so that no product of float64 values
leaves the range. `oracle_exact.py` checks it with rational arithmetic.

    check("layernorm", x, {"weight": w}, layernorm(x, weight=w))
"""

import math
from typing import NamedTuple
from unittest import SkipTest

import ml_dtypes
import numpy as np

WIDE = np.longdouble
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
FLOATS = (*HALVES, np.dtype(np.float32), np.dtype(np.float64))


class Expected(NamedTuple):
    """One output, before rounding."""

    value: np.ndarray
    dtype: np.dtype
    rms: WIDE
    """Of the output; for a mean or a gradient, of the terms that are summed."""
    slack: np.ndarray | float = 0.0
    """The error allowed in the float32 statistics of half-precision input."""
    tainted: np.ndarray | bool = False
    """Elements that depend on a NaN or an infinity, and so have no exact value."""


def widen(array):
    if np.finfo(WIDE).nmant < 63:
        raise SkipTest("the oracle needs a long double of 80 bits or more")
    array = np.asarray(array)
    # C order keeps NumPy's sums along the last axis pairwise.
    return (array.astype(np.float32) if array.dtype in HALVES else array).astype(WIDE, order="C")


def root_mean_square(*arrays):
    values = np.concatenate([np.ravel(array) for array in arrays])
    values = values[np.isfinite(values)]
    return np.sqrt(np.square(values).sum() / max(values.size, 1))


# The promise


def ulp(magnitude, dtype):
    """The spacing of `dtype` at this magnitude."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(magnitude, WIDE(float(info.smallest_normal))))
    return np.ldexp(WIDE(1), exponent - 1 - info.nmant)


def tolerance(want):
    """The error that the promise allows in each element."""
    magnitude = np.where(np.isfinite(want.value), np.abs(want.value), 0)
    if want.dtype == np.float64:
        # Below 5e-311 neighbouring float64 values are more than 1e-13 apart: allow one step.
        return np.maximum(1e-13 * np.maximum(magnitude, want.rms), WIDE(5e-324))
    return np.fmax(ulp(np.maximum(magnitude, want.rms / 1024), want.dtype), want.slack)


def assert_accurate(got, want, name="output"):
    """Assert that `got` has the expected dtype and shape, and keeps the accuracy promise."""
    got = np.asarray(got)
    assert got.dtype == want.dtype, f"{name} is {got.dtype}, not {want.dtype}"
    assert got.shape == want.value.shape, f"{name} has shape {got.shape}, not {want.value.shape}"
    with np.errstate(all="ignore"):
        got, value = widen(got), want.value
        # Infinity is the neighbour of the largest number, and stands for all that lies beyond.
        beyond = np.ldexp(WIDE(1), ml_dtypes.finfo(want.dtype).maxexp)
        clipped = np.clip(value, -beyond, beyond)
        error = np.abs(np.clip(got, -beyond, beyond) - clipped)
        allowed = tolerance(want._replace(value=clipped))
        good = np.where(np.isfinite(value), error <= allowed, got == value)
        good |= np.isnan(got) & (np.isnan(value) | want.tainted)
        good |= np.isinf(got) & np.isnan(value) & want.tainted
        if good.all():
            return
        excess = np.where(good, 0, np.nan_to_num(error / allowed, nan=np.inf) + 1)
    at = np.unravel_index(np.argmax(excess), got.shape)
    raise AssertionError(
        f"{name}: {np.count_nonzero(~good)} of {got.size} elements break the promise; "
        f"{list(map(int, at))} is {got[at]!s} for {value[at]!s}, "
        f"{float(excess[at] - 1):.3g} times the allowed error"
    )


def assert_outputs(result, expected):
    """Assert the promise for all that a product function returned."""
    outputs = result._asdict() if isinstance(result, tuple) else {"y": result}
    present = [name for name, output in outputs.items() if output is not None]
    assert present == list(expected), f"the outputs are {present}, not {list(expected)}"
    for name, want in expected.items():
        assert_accurate(outputs[name], want, name)


def check(op, x, keywords, result):
    assert_outputs(result, expect(op, x, **keywords))


# The ops


def expect(op, x, out_dtype=None, **keywords):
    """The outputs of the product function named `op`, by name, the main one first."""
    x = np.asarray(x)
    dtype = np.dtype(out_dtype or (x.dtype if x.dtype in FLOATS else np.float64))
    with np.errstate(all="ignore"):
        if op == "norm":
            y = p_norm(x, **keywords)
            outputs = {"y": Expected(y, dtype, root_mean_square(y))}
        else:
            outputs = _normalise_with_taint(op, x, dtype, keywords)
    return outputs


def p_norm(x, p=2, dim=-1, keepdims=True):
    axes = range(x.ndim) if isinstance(dim, str) else sorted(np.atleast_1d(dim) % x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in kept]
    width = math.prod(x.shape[axis] for axis in axes)
    rows = np.abs(widen(x.transpose(*kept, *axes))).reshape(math.prod(shape), width)
    if p == 0:
        y = (rows != 0).sum(-1).astype(WIDE)
    else:
        y = rows.max(-1, initial=0) if p > 0 else rows.min(-1)
        if math.isfinite(p):
            # The extreme term decides alone when it is zero, infinite or NaN.
            total = ((rows / y[:, None]) ** WIDE(p)).sum(-1)
            y = np.where(np.isfinite(y) & (y > 0), y * total ** (1 / WIDE(p)), y)
    if keepdims:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return y.reshape(shape)


class _Trailing:
    """Layernorm's and rmsnorm's view of a tensor: one row for each leading index."""

    def __init__(self, shape, axis=-1, normalized_shape=None):
        if normalized_shape is not None:
            axis = len(shape) - len(normalized_shape)
        self.shape = shape
        self.statistics_shape, self.weight_shape = shape[:axis], shape[axis:]

    def to_rows(self, array):
        return array.reshape(math.prod(self.statistics_shape), math.prod(self.weight_shape))

    def from_rows(self, rows):
        return rows.reshape(self.shape)

    def spread(self, weight):
        return self.to_rows(np.broadcast_to(weight, self.shape))

    def sum_per_weight(self, rows):
        return np.ascontiguousarray(rows.T).sum(-1).reshape(self.weight_shape)


class _Grouped:
    """Groupnorm's view of a tensor: one row for each group of each sample."""

    def __init__(self, shape, groups=1, format="nchw"):
        self.channel_axis = 1 if format == "nchw" else len(shape) - 1
        others = [size for axis, size in enumerate(shape) if axis not in (0, self.channel_axis)]
        self.nchw = (shape[0], shape[self.channel_axis], *others)
        self.cube = (*self.nchw[:2], math.prod(others))
        self.statistics_shape = (shape[0], groups)
        self.rows = (shape[0] * groups, math.prod(self.cube[1:]) // groups)

    def to_rows(self, array):
        return np.ascontiguousarray(np.moveaxis(array, self.channel_axis, 1)).reshape(self.rows)

    def from_rows(self, rows):
        return np.moveaxis(rows.reshape(self.nchw), 1, self.channel_axis)

    def spread(self, weight):
        return np.broadcast_to(weight[:, None], self.cube).reshape(self.rows)

    def sum_per_weight(self, rows):
        samples, channels, places = self.cube
        by_channel = np.ascontiguousarray(rows.reshape(self.cube).transpose(1, 0, 2))
        return by_channel.reshape(channels, samples * places).sum(-1)


class _Batched(_Grouped):
    """Batchnorm's view of a tensor: one row for each channel."""

    def __init__(self, shape, format="nchw"):
        super().__init__(shape, format=format)
        self.statistics_shape = self.nchw[1:2]
        self.rows = (self.cube[1], self.cube[0] * self.cube[2])

    def to_rows(self, array):
        return np.ascontiguousarray(np.moveaxis(array, self.channel_axis, 0)).reshape(self.rows)

    def from_rows(self, rows):
        samples, channels, *others = self.nchw
        return np.moveaxis(rows.reshape(channels, samples, *others), 0, self.channel_axis)

    def spread(self, weight):
        return weight[:, None]

    def sum_per_weight(self, rows):
        return rows.sum(-1)


def _view(op, shape, geometry):
    if op.startswith("instancenorm"):
        channels = shape[1 if geometry.get("format", "nchw") == "nchw" else -1]
        return _Grouped(shape, channels, **geometry)
    kind = {"groupnorm": _Grouped, "batchnorm": _Batched}.get(op.removesuffix("_backward"))
    return (kind or _Trailing)(shape, **geometry)


def _float_of(array):
    return array.dtype if array.dtype in FLOATS else np.dtype(np.float64)


def _row_mean(rows):
    return rows.sum(-1, keepdims=True) / WIDE(rows.shape[-1])


def _normalise(
    op,
    x,
    dtype,
    weight=None,
    bias=None,
    dy=None,
    mean=None,
    rstd=None,
    eps=1e-5,
    residual=None,
    dsum=None,
    weight_offset=0,
    running_mean=None,
    running_var=None,
    training=False,
    momentum=0.1,
    **geometry,
):
    view = _view(op, x.shape, geometry)
    centred = not op.startswith("rmsnorm")
    rows = deviation = view.to_rows(widen(x))
    lost = 0
    if residual is not None:
        # The sum is held in two parts, since even a long double may round it.
        other = view.to_rows(widen(residual))
        larger, smaller = (
            np.where(abs(rows) > abs(other), *pair) for pair in [(rows, other), (other, rows)]
        )
        rows = deviation = larger + smaller
        lost = np.where(np.isfinite(rows), smaller - (rows - larger), 0)
    frozen = running_mean is not None and not training
    if frozen and rstd is None:
        mean, rstd = widen(running_mean), 1 / np.sqrt(widen(running_var) + WIDE(eps))
    if mean is not None:
        deviation = rows - widen(mean).reshape(-1, 1) + lost
    elif centred:
        # The second step removes the rounding error of the first, however large the mean.
        rough = _row_mean(rows)
        if residual is not None:
            rough = np.where(np.isfinite(rough), rough + _row_mean(rows - rough), rough)
        rest = _row_mean(rows - rough + lost)
        mean, deviation = rough + rest, (rows - rough + lost) - rest
    if rstd is None:
        rstd = 1 / np.sqrt(_row_mean(deviation**2) + WIDE(eps))
    rstd = widen(rstd).reshape(-1, 1)
    h = deviation * rstd
    gain = 1 if weight is None else view.spread(widen(weight) + WIDE(weight_offset))

    if op.endswith("_backward"):
        dy = view.to_rows(widen(dy))
        g = dy * gain
        terms = [g] if frozen else [g, -h * _row_mean(g * h)]
        if centred and not frozen:
            terms.append(np.broadcast_to(-_row_mean(g), g.shape))
        added = [] if dsum is None else [view.to_rows(widen(dsum))]
        scale = root_mean_square(*(rstd * term for term in terms), *added)
        outputs = {"dx": Expected(view.from_rows(sum(added, rstd * sum(terms))), dtype, scale)}
        if weight is not None:
            summed = {"dweight": dy * h, "dbias": dy} if centred else {"dweight": dy * h}
            for name, parts in summed.items():
                total = view.sum_per_weight(parts)
                outputs[name] = Expected(total, weight.dtype, root_mean_square(parts))
        return outputs

    y = h * gain + (0 if bias is None else view.spread(widen(bias)))
    outputs = {"y": Expected(view.from_rows(y), dtype, root_mean_square(y))}

    has_slack = x.dtype in HALVES and dtype != np.float64

    def statistic(value, terms, row_scale):
        return Expected(
            value.reshape(view.statistics_shape),
            np.dtype(np.float64 if dtype == np.float64 else np.float32),
            root_mean_square(terms),
            1e-6 * row_scale.reshape(view.statistics_shape) if has_slack else 0.0,
        )

    if centred:
        outputs["mean"] = statistic(mean, mean if frozen else rows, np.sqrt(_row_mean(rows**2)))
    outputs["rstd"] = statistic(rstd, rstd, rstd)
    if residual is not None:
        outputs["sum"] = Expected(view.from_rows(rows), _float_of(x), WIDE(0))
    if running_mean is not None and training:
        variance = (deviation**2).sum(-1) / (rows.shape[-1] - 1)
        for name, old, new, terms in [
            ("running_mean", running_mean, mean[:, 0], rows),
            ("running_var", running_var, variance, variance),
        ]:
            kept, taken = (1 - WIDE(momentum)) * widen(old), WIDE(momentum)
            scale = root_mean_square(kept) + root_mean_square(taken * terms)
            outputs[name] = Expected(kept + taken * new, _float_of(old), scale)
    return outputs


def _normalise_with_taint(op, x, dtype, keywords):
    outputs = _normalise(op, x, dtype, **keywords)
    spoilt = {
        name: np.where(np.isfinite(array), array, np.array(np.nan, array.dtype))
        for name, array in {"x": x, **keywords}.items()
        if isinstance(array, np.ndarray) and not np.isfinite(array).all()
    }
    if not spoilt:
        return outputs
    # NaN reaches every element that depends on it, which infinity need not do.
    reached = _normalise(op, dtype=dtype, **{"x": x, **keywords, **spoilt})
    return {
        name: output._replace(tainted=np.isnan(reached[name].value))
        for name, output in outputs.items()
    }


def strided_values(storage, shape, strides, offset=0):
    """The tensor that a layout reads from 1-D storage: the definition of every layout op."""
    index = np.full(shape, offset, np.int64)
    for position, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        index += position * stride
    return storage[index]
