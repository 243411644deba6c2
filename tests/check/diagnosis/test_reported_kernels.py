"""Faults of the kinds that bug reports have get their true cause."""

import numpy as np
import pytest
from device_kernels import BF16, F32
from reported_kernels import KERNELS, drawing
from trials import Problem, check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_it_is_named(tmp_path, name, dtype):
    op, ids, make = KERNELS[name]
    given, got = make(drawing(np.random.default_rng(0), dtype))
    tensors = {n: each.astype(dtype) for n, each in given.items() if isinstance(each, np.ndarray)}
    problem = Problem(op, tensors, {n: each for n, each in given.items() if n not in tensors})
    output = "dx" if op.endswith("backward") else "y"
    first, *others = check(tmp_path, problem, {output: got.astype(dtype)})[output]["causes"]
    # In bfloat16, a tiny eps and an eps outside the root give the same values.
    tied = [each for each in others if each["tie"] and dtype == BF16]
    assert {each["id"] for each in (first, *tied)} & set(ids)
    assert first["stage"] not in (None, "coverage")
