"""The outputs of one call are evidence for one another."""

import device_kernels as device
import numpy as np
import pytest
from device_kernels import BF16, F32, Kernel
from trials import Problem, check


def problem_of(op, shape, channels, dtype, mean=0.0, **flags):
    rng = np.random.default_rng(8)
    tensors = {"x": rng.normal(mean, 1, shape), "dy": rng.normal(size=shape)}
    tensors["weight"] = rng.normal(1, 0.3, channels)
    return Problem(op, {name: each.astype(dtype) for name, each in tensors.items()}, flags)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("op", ["rmsnorm-backward", "layernorm-backward"])
def test_a_right_dx_rules_out_the_statistics(tmp_path, op, dtype):
    # Padding 768 to 1024 would make dweight 15% too large.
    problem = problem_of(op, (64, 768), 768, dtype)
    exact = problem.exact()
    outputs = {"dx": exact["dx"], "dweight": exact["dweight"] * (1024 / 768) ** 0.5}
    found = check(tmp_path, problem, {name: each.astype(dtype) for name, each in outputs.items()})
    assert found["dx"]["match"]
    (cause,) = found["dweight"]["causes"]
    assert cause["stage"] != "statistics" and "1.15" in cause["evidence"]


@pytest.mark.parametrize("mean", [100, 300, 1000])
def test_one_cause_explains_every_output(tmp_path, mean):
    problem = problem_of("groupnorm-backward", (4, 32, 16, 16), 32, F32, mean, groups=8)
    outputs = device.run(Kernel(device.by_a_warp, fault="one-pass-variance"), *problem)
    found = check(tmp_path, problem, outputs)
    named = {name: each["causes"][0]["id"] for name, each in found.items() if each["causes"]}
    assert "dx" in named and set(named.values()) == {"one-pass-variance"}


def test_evidence_names_the_default_of_the_op_in_use(tmp_path):
    x = np.random.default_rng(0).normal(0, 0.003, (8, 64)).astype(F32)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5))
    found = check(tmp_path, Problem("rmsnorm", {"x": x}, {}), {"y": y}, "--like=torch")
    (cause,) = found["y"]["causes"]
    assert cause["id"] == "eps-value" and "PyTorch's default" not in cause["evidence"]
