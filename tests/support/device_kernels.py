"""Kernels as a device might have them, sound or with one fault.

They import nothing of the product, and work as real kernels do: in float32, with a choice of
summation orders and formulas, and with the result rounded to the dtype. Several orders here are
ones that the diagnosis does not simulate.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))


def left_to_right(terms):
    return np.add.accumulate(terms, axis=-1, dtype=terms.dtype)[..., -1:]


def right_to_left(terms):
    return left_to_right(terms[..., ::-1])


def in_rows_of(terms, length):
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % length)]
    return np.pad(terms, padding).reshape(*terms.shape[:-1], -1, length)


def as_a_tree(terms):
    while terms.shape[-1] > 1:
        pairs = in_rows_of(terms, 2)
        terms = pairs[..., 0] + pairs[..., 1]
    return terms


def by_a_warp(terms):
    return as_a_tree(left_to_right(in_rows_of(terms, 32).swapaxes(-1, -2))[..., 0])


def by_three_lanes(terms):
    return left_to_right(left_to_right(in_rows_of(terms, 3).swapaxes(-1, -2))[..., 0])


def in_blocks(terms):
    return left_to_right(left_to_right(in_rows_of(terms, 48))[..., 0])


ORDERS = (left_to_right, right_to_left, as_a_tree, by_a_warp, by_three_lanes, in_blocks)
# To cast early is to do so before the weight, as Llama does, or to save statistics in the dtype.
FORMS = ("plain", "scale and shift", "cast early")


class Kernel(NamedTuple):
    """`fault` is the id of a cause, and `detail` chooses among the ways to have it."""

    add: object = left_to_right
    form: str = "plain"
    fault: str | None = None
    detail: int = 0

    def pick(self, *ways):
        return ways[self.detail % len(ways)]

    def has(self, fault):
        return self.fault == fault


def run(kernel, op, tensors, flags):
    """The op's outputs by name. `flags` may hold eps, groups, format and p."""
    with np.errstate(all="ignore"):
        outputs = (_norm if op == "norm" else _normalise)(kernel, op, tensors, flags)
    main = next(iter(outputs))
    return outputs | {main: _dumped(kernel, outputs[main])}


def _working(dtype):
    return F64 if dtype == F64 else F32


def _half(kernel, dtype):
    return dtype if dtype in (F16, BF16) else kernel.pick(F16, F16, BF16)


def _grouping(kernel, op, shape, flags):
    """Functions that lay a tensor out as the rows that the kernel reduces, and back."""
    if not op.startswith("group"):
        if not kernel.has("wrong-axis"):
            return (lambda t: t), (lambda t: t)
        if kernel.detail % 2 and len(shape) > 2:
            return (lambda t: t.reshape(*shape[:-2], -1)), (lambda t: t.reshape(shape))
        return (lambda t: t.swapaxes(-1, -2)), (lambda t: t.swapaxes(-1, -2))
    groups, last = flags["groups"], flags.get("format") == "nhwc"
    channels = shape[-1 if last else 1]
    if kernel.has("wrong-groups"):
        groups = kernel.pick(
            *(n for n in range(1, channels + 1) if channels % n == 0 and n != groups),
            *[1] * (channels == 1),
        )
    if last == kernel.has("wrong-format"):
        return (lambda t: t.reshape(shape[0], groups, -1)), (lambda t: t.reshape(shape))
    split = (shape[0], groups, -1, channels // groups)
    return (
        lambda t: t.reshape(shape[0], -1, *split[1::2]).swapaxes(1, 2).reshape(*split[:3]),
        lambda t: t.reshape(split).swapaxes(1, 2).reshape(shape),
    )


def _per_element(kernel, op, values, shape, flags):
    """A weight or bias, repeated for every element that the kernel uses it for."""
    if not op.startswith("group"):
        return np.broadcast_to(values, shape)
    pixels = np.prod(shape[1:]) // len(values)
    if (flags.get("format") == "nhwc") == kernel.has("wrong-format"):
        return np.tile(np.repeat(values, pixels), shape[0]).reshape(shape)
    return np.tile(values, shape[0] * pixels).reshape(shape)


def _statistics(kernel, x, dtype, centred, eps):
    work, add, n = x.dtype.type, kernel.add, x.shape[-1]

    def total(terms):
        if kernel.has("half-accumulation"):
            terms = terms.astype(_half(kernel, dtype))
        return add(terms).astype(work)

    masked = False
    if kernel.has("padding-counted"):
        block = kernel.pick(16, 64, 1 << (n - 1).bit_length(), 256, 8)
        x = in_rows_of(x, block).reshape(*x.shape[:-1], -1)
        masked = centred and kernel.detail % 3 == 0
    count = work(n if masked else x.shape[-1])
    mean = total(x) / count if centred else np.zeros_like(x[..., :1])
    if kernel.has("one-pass-variance"):
        variance = total(x * x) / count - mean * mean
        if dtype in (F16, BF16) and kernel.detail % 3 == 0:
            variance = ((total(x * x) / count).astype(dtype) - mean.astype(dtype) ** 2).astype(work)
        variance = np.maximum(variance, 0) if kernel.detail % 2 else variance
    elif kernel.has("half-overflow"):
        squares = np.square((x - mean).astype(F16))
        variance = add(squares.astype(kernel.pick(work, F16))).astype(work) / count
    else:
        variance = total(np.square(x - mean)) / (count - kernel.has("unbiased-variance"))
    if kernel.has("eps-value"):
        eps = kernel.pick(
            *(e for e in (1e-3, 1e-6, 1e-12, 1e-4, 1e-5, 0.0, 1e-2, 3e-4) if e != eps)
        )
    if kernel.has("eps-outside-sqrt"):
        return mean, variance, 1 / (np.sqrt(variance) + work(eps))
    return mean, variance, 1 / np.sqrt(variance + work(eps))


def _normalise(kernel, op, tensors, flags):
    dtype, shape = tensors["x"].dtype, tensors["x"].shape
    work, has_mean = _working(dtype), not op.startswith("rms")
    centred = has_mean and not kernel.has("mean-not-subtracted")
    to_rows, back = _grouping(kernel, op, shape, flags)
    x = to_rows(tensors["x"].astype(work))
    weight, bias = (
        to_rows(_per_element(kernel, op, tensors[name].astype(work), shape, flags))
        if name in tensors and not kernel.has(f"{name}-ignored")
        else work.type(neutral)
        for name, neutral in (("weight", 1), ("bias", 0))
    )
    weight = weight + kernel.has("one-plus-weight")
    mean, variance, rstd = _statistics(kernel, x, dtype, centred, flags.get("eps", 1e-5))
    if "rstd" in tensors:
        mean = tensors["mean"].astype(work)[..., None] if centred else mean
        rstd = tensors["rstd"].astype(work)[..., None]
        rstd = 1 / np.sqrt(rstd + work.type(1e-5)) if kernel.has("rstd-is-variance") else rstd
    elif "dy" in tensors and kernel.form == "cast early":
        mean, rstd = (each.astype(dtype).astype(work) for each in (mean, rstd))
    h = (x - mean) * rstd
    if "dy" in tensors:
        dy, n = to_rows(tensors["dy"].astype(work)), work.type(x.shape[-1])
        g = dy * weight
        dx = (g - (kernel.add(g) / n if centred else 0) - h * (kernel.add(g * h) / n)) * rstd
        sums = {"dweight": back(dy * h)} | ({"dbias": back(dy)} if has_mean else {})
        axis = 1 if op.startswith("group") and flags.get("format") != "nhwc" else -1
        outputs = {"dx": back(dx).astype(dtype)}
        for name, terms in sums.items() if "weight" in tensors else ():
            terms = np.moveaxis(terms, axis, 0).reshape(shape[axis], -1)
            terms = terms.astype(_half(kernel, dtype)) if kernel.has("half-accumulation") else terms
            outputs[name] = kernel.add(terms)[:, 0].astype(dtype)
        return outputs
    if kernel.form == "scale and shift":
        y = x * (rstd * weight) + (bias - mean * (rstd * weight))
    elif kernel.form == "cast early":
        y = h.astype(dtype) * np.asarray(weight).astype(dtype) + np.asarray(bias).astype(dtype)
    else:
        y = h * weight + bias
    outputs = {"y": back(y).astype(dtype)} | ({"mean": mean[..., 0]} if has_mean else {})
    return outputs | {"rstd": (variance if kernel.has("rstd-is-variance") else rstd)[..., 0]}


def _norm(kernel, op, tensors, flags):
    dtype, p = tensors["x"].dtype, flags["p"]
    work = _working(dtype).type
    x = tensors["x"].astype(work)
    x = x.swapaxes(-1, -2) if kernel.has("wrong-axis") else x
    if np.isinf(p):
        values = x if kernel.has("signed-extreme") else np.abs(x)
        y = (np.max if p > 0 else np.min)(values, axis=-1, keepdims=True)
    else:
        terms = np.abs(x) ** work(p)
        if kernel.has("half-overflow"):
            terms = terms.astype(F16).astype(kernel.pick(work, F16))
        if kernel.has("half-accumulation"):
            terms = terms.astype(_half(kernel, dtype))
        y = kernel.add(terms).astype(work) ** work(1 / p)
    return {"y": (y.swapaxes(-1, -2) if kernel.has("wrong-axis") else y).astype(dtype)}


def _dumped(kernel, y):
    y = y.copy()
    if kernel.has("tail-unwritten"):
        stale = np.random.default_rng(kernel.detail).normal(size=y.shape).astype(y.dtype)
        buffer = kernel.pick(np.zeros_like(y), np.full_like(y, np.nan), stale, np.full_like(y, -7))
        lines, before = y.reshape(-1, y.shape[-1]), buffer.reshape(-1, y.shape[-1])
        if y.shape[-1] > 1 and kernel.detail % 3:
            left = y.shape[-1] % 8 or y.shape[-1] // 8 if y.shape[-1] >= 8 else 1
            lines[:, -left:] = before[:, -left:]
        else:
            left = len(lines) % 4 or len(lines) // 4
            lines[-left:] = before[-left:]
    if kernel.has("transposed"):
        other = np.ascontiguousarray(y.swapaxes(-1, -2) if kernel.detail % 2 else y.T)
        return other.reshape(y.shape) if kernel.detail % 3 else other
    if kernel.has("wrong-dtype") and y.dtype in (F16, BF16):
        return y.view(BF16 if y.dtype == F16 else F16)
    return y
