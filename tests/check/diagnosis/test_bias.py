"""Errors that pass one by one are tested together, and sound roundings are named."""

import numpy as np
import pytest
from device_kernels import BF16, F16, F32
from trials import Problem, check, random_problem


def problem_of(op, dtype, rows=64, width=512):
    rng = np.random.default_rng(5)
    tensors = {"x": rng.normal(0.3, 2, (rows, width)), "weight": rng.normal(1, 0.3, width)}
    if op.endswith("backward"):
        tensors["dy"] = rng.normal(size=(rows, width))
    return Problem(op, {name: each.astype(dtype) for name, each in tensors.items()}, {})


def verdict(folder, problem, name, values, *flags):
    return check(folder, problem, {name: values}, *flags)[name]


@pytest.mark.parametrize(
    ("op", "name", "dtype", "factor"),
    [
        ("rmsnorm", "y", BF16, 1.005),
        ("layernorm", "y", BF16, 0.995),
        ("layernorm", "y", F16, 1.0007),
        ("layernorm-backward", "dx", BF16, 1.005),
        ("layernorm-backward", "dweight", BF16, 1.1),
        ("layernorm-backward", "dweight", BF16, 1.01),
        ("layernorm-backward", "dbias", BF16, 0.99),
        ("rmsnorm-backward", "dweight", F16, 1.002),
    ],
)
def test_a_biased_output_does_not_pass(tmp_path, op, name, dtype, factor):
    problem = problem_of(op, dtype, rows=512, width=128)
    exact = problem.exact()[name]
    assert verdict(tmp_path, problem, name, exact.astype(dtype))["match"]
    found = verdict(tmp_path, problem, name, (exact * factor).astype(dtype))
    assert not found["match"] and found["causes"][0]["stage"]
    assert found["mismatches"] or found["bias"] == pytest.approx(factor - 1, rel=0.25)


def truncated(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(F32)


def half(values):
    return values.astype(BF16).astype(F32)


ORDERS = {
    "rounded once": lambda x, rstd, weight: x * rstd * weight,
    "as Llama does": lambda x, rstd, weight: half(x * rstd) * weight,
    "rstd rounded to bfloat16, then float32": lambda x, rstd, weight: x * half(rstd) * weight,
    "folded": lambda x, rstd, weight: x * half(rstd * weight),
    "truncated": lambda x, rstd, weight: truncated(x * rstd * weight),
}


@pytest.mark.parametrize("words", ORDERS)
def test_a_match_in_half_precision_names_its_roundings(tmp_path, words):
    problem = problem_of("rmsnorm", BF16)
    x, weight = (each.astype(F32) for each in problem.tensors.values())
    rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5))
    found = verdict(tmp_path, problem, "y", ORDERS[words](x, rstd, weight).astype(BF16))
    assert found["match"] and words in found["rounding"]


def test_no_order_is_claimed_for_other_roundings(tmp_path):
    problem = problem_of("rmsnorm", BF16)
    exact = problem.exact()["y"]
    noisy = exact * np.random.default_rng(0).uniform(1 - 2.0**-9, 1 + 2.0**-9, exact.shape)
    found = verdict(tmp_path, problem, "y", noisy.astype(BF16))
    assert found["match"] and found["rounding"] is None


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_widened_dump_is_diagnosed_as_half_precision(tmp_path, dtype):
    narrow = random_problem(np.random.default_rng(2), "layernorm", dtype, 256, affine=True)
    wide = narrow._replace(tensors={n: each.astype(F32) for n, each in narrow.tensors.items()})
    without_bias = narrow.exact()["y"] - narrow.tensors["bias"].astype(float)
    found = verdict(tmp_path, wide, "y", without_bias.astype(dtype).astype(F32))
    assert (found["causes"][0]["id"], found["widened_from"]) == ("bias-ignored", dtype.name)
