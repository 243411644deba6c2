"""Faulty norms and softmaxes, of the kinds that public bug reports describe.

They import nothing of the product. Their true causes are model-labelled.
"""

from typing import NamedTuple

import numpy as np
from device_kernels import F16, F32

EPS = np.float32(1e-5)


class Reported(NamedTuple):
    op: str
    ids: list
    """Those that are true of it. Any other name is wrong."""
    make: object
    """From a function that draws an input, the op's keywords and the kernel's float32 output."""


KERNELS = {}


def fault(op, ids):
    def add(make):
        KERNELS[make.__name__] = Reported(op, ids.split(), make)

    return add


def drawing(rng, dtype):
    """Inputs are float32 values that the dtype holds. Each row has its own mean and spread."""

    def draw(*shape, mean=0.3, spread=1.0):
        lines = (*shape[:-1], 1)
        values = rng.normal(rng.normal(0, 0.3, lines), rng.uniform(0.5, 2, lines), shape)
        return (mean + spread * values).astype(dtype).astype(F32)

    return draw


def total(values):
    return values.sum(-1, keepdims=True)


def mean(values):
    return values.mean(-1, keepdims=True)


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / total(terms)


@fault("layernorm", "unknown")
def welford_merge_without_the_gap_between_means(draw):
    x = draw(24, 256)
    variance = mean(x.reshape(24, 32, 8).var(-1))
    return {"x": x}, (x - mean(x)) / np.sqrt(variance + EPS)


@fault("layernorm", "partial-sum tail-unwritten")
def sums_in_vectors_of_four_without_the_remainder(draw):
    x = draw(24, 103)
    centre = total(x[:, :100]) / 103
    return {"x": x}, (x - centre) / np.sqrt(total((x - centre)[:, :100] ** 2) / 103 + EPS)


@fault("layernorm", "wrong-function")
def the_mean_absolute_deviation(draw):
    x = draw(24, 256)
    return {"x": x}, (x - mean(x)) / np.sqrt(mean(np.abs(x - mean(x))) + EPS)


@fault("layernorm", "unbiased-variance eps-outside-sqrt")
def torch_std_plus_eps(draw):
    x = draw(24, 32, mean=0, spread=0.01)
    return {"x": x}, (x - mean(x)) / (x.std(-1, ddof=1, keepdims=True) + EPS)


@fault("layernorm", "step-skipped wrong-function")
def one_pass_variance_with_the_mean_not_squared(draw):
    x = draw(24, 256, spread=2)
    return {"x": x}, (x - mean(x)) / np.sqrt(mean(x * x) - mean(x) + EPS)


@fault("rmsnorm", "wrong-function eps-value")
def eps_as_a_floor(draw):
    x = draw(24, 256, mean=0, spread=0.003)
    return {"x": x}, x / np.sqrt(np.maximum(mean(x * x), EPS))


@fault("rmsnorm", "eps-value steps-reordered")
def eps_added_before_the_division(draw):
    x = draw(24, 256, mean=0, spread=0.003)
    return {"x": x}, x / np.sqrt((total(x * x) + EPS) / 256)


@fault("rmsnorm", "wrong-count step-skipped")
def one_over_n_in_integers(draw):
    x = draw(24, 256)
    return {"x": x}, x / np.sqrt(total(x * x) * (1 // 256) + EPS)


@fault("rmsnorm", "half-accumulation rounded-early")
def squares_that_underflow_float16(draw):
    x = draw(24, 256, mean=0, spread=1e-4)
    return {"x": x, "eps": 1e-12}, x / np.sqrt(mean((x * x).astype(F16).astype(F32)) + 1e-12)


@fault("groupnorm", "weight-misplaced")
def a_weight_for_each_group(draw):
    x, weight = draw(3, 12, 40), draw(12, mean=1, spread=0.3)
    rows = x.reshape(3, 4, -1)
    h = (rows - mean(rows)) / np.sqrt(rows.var(-1, keepdims=True) + EPS)
    return {"x": x, "weight": weight, "groups": 4}, (h * weight[:4, None]).reshape(x.shape)


@fault("batchnorm", "step-skipped")
def the_running_variance_as_a_deviation(draw):
    x, centre, variance = draw(4, 12, 40), draw(12), np.abs(draw(12, mean=4))
    given = {"x": x, "running_mean": centre, "running_var": variance}
    return given, (x - centre[:, None]) / (variance[:, None] + EPS)


@fault("layernorm-backward", "gradient-term wrong-count")
def a_gradient_for_the_unbiased_variance(draw):
    x, dy = draw(24, 16), draw(24, 16)
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + EPS)
    h = (x - mean(x)) * rstd
    return {"x": x, "dy": dy}, (dy - mean(dy) - h * total(dy * h) / 15) * rstd


@fault("rmsnorm-backward", "padding-counted wrong-count")
def a_gradient_divided_by_the_block_size(draw):
    x, dy = draw(24, 96), draw(24, 96)
    rstd = 1 / np.sqrt(mean(x * x) + EPS)
    return {"x": x, "dy": dy}, (dy - x * rstd * total(dy * x * rstd) / 128) * rstd


@fault("softmax", "max-not-subtracted padding-counted")
def a_maximum_that_starts_at_zero(draw):
    x = draw(24, 256) + np.float32([[-128], [0], [128]] * 8)
    terms = np.exp(x - np.maximum(x.max(-1, keepdims=True), 0))
    return {"x": x}, terms / total(terms)


@fault("softmax", "partial-sum max-not-subtracted not-finite")
def the_maximum_of_the_first_warp(draw):
    x = draw(24, 256)
    x[::3, 100] = 120
    terms = np.exp(x - x[:, :32].max(-1, keepdims=True))
    return {"x": x}, terms / total(terms)


@fault("softmax", "wrong-temperature step-skipped")
def the_scale_left_out_of_the_sum(draw):
    x = draw(24, 256)
    shifted = x - x.max(-1, keepdims=True)
    return {"x": x, "scale": 0.125}, np.exp(shifted * 0.125) / total(np.exp(shifted))


@fault("softmax-backward", "gradient-term")
def only_the_jacobian_s_diagonal(draw):
    y, dy = softmax(draw(24, 64)).astype(F16).astype(F32), draw(24, 64)
    return {"x": y, "dy": dy}, dy * y * (1 - y)


@fault("normalize", "wrong-constant wrong-function")
def p_ignored(draw):
    x = draw(24, 256)
    return {"x": x, "p": 1}, x / np.sqrt(total(x * x))
