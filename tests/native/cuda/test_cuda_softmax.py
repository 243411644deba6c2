"""Softmax on the CUDA kernels, and normalize on CuPy's array code, with the CPU's cases."""

from functools import partial

import pytest
from cuda_support import call_on_gpu
from softmax_accuracy_cases import CASES, OPS, Case, grouped
from standin_device import Machine

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::UserWarning", "ignore:a finite result overflowed"
)

SHORT = [case for case in CASES if case.size < 50_000]
# Normalize runs the CPU's array code, so a sample of its cases will do.
GROUPS = grouped(case for at, case in enumerate(SHORT) if case.op != "normalize" or at % 5 == 0)


@pytest.mark.parametrize("cases", GROUPS.values(), ids=GROUPS)
def test_every_case_but_the_longest(cupy, cases):
    for number, case in enumerate(cases):
        in_turn = [{"kernel": "array"}, {"memory": max(4096, 48 * case.size)}] * (number % 17 == 0)
        case.check(partial(call_on_gpu, cupy), {}, *in_turn)


@pytest.mark.parametrize("op", OPS[:4])
@pytest.mark.parametrize(("shape", "dim"), [((3, 17_000), 1), ((300, 5), 0)])
def test_a_few_long_lines_are_cut_into_slices(standin, op, shape, dim):
    for dtype, kind in (("f32", "masked"), ("f64", "confident")):
        Case("slices", op, dtype, shape, {"dim": dim}, kind).check(
            partial(call_on_gpu, standin), {}
        )
    assert sum(each.kind.startswith("softmax") for each in Machine.log) >= 2


@pytest.mark.parametrize("op", OPS[:4])
def test_other_lines_take_one_launch(standin, op):
    Case("fused", op, "f16", (9, 3000), {}).check(partial(call_on_gpu, standin), {})
    assert sum(each.kind.endswith("_f16") for each in Machine.log) == 1
