"""The accuracy promise on the CUDA kernels, with the cases that the CPU kernels pass."""

import math
from itertools import groupby

import numpy as np
import oracle
import pytest
from accuracy_cases import BACKWARD, CASES, FORWARD, QUICK, Case
from accuracy_values import DTYPES
from cuda_support import call_on_gpu, check_on_gpu, to_gpu, to_host
from hypothesis import given, settings
from hypothesis import strategies as st
from standin_device import Machine

import tensorop_cli
from tensorop_cli.native.cuda import programs
from tensorop_cli.native.cuda.launches import GpuLimits

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning",
    "error::UserWarning",
    "ignore:.*integers past 2",
    "ignore:a finite result overflowed",
)

# A GPU so small that small tensors take the paths of large ones.
CRAMPED = GpuLimits(multiprocessors=1, shared_bytes=1280)


def in_groups(cases):
    def group(case):
        return f"{case.family}-{case.op}"

    grouped = {name: list(members) for name, members in groupby(sorted(cases, key=group), group)}
    return pytest.mark.parametrize("cases", grouped.values(), ids=grouped)


def in_a_few_tiles(case):
    return {"memory": max(4096, 48 * case.size)}


@pytest.fixture
def limit(cupy, monkeypatch):
    return lambda limits: monkeypatch.setattr(programs.launcher_for(cupy, 0), "limits", limits)


@in_groups(CASES)
def test_every_case(cupy, cases):
    for case in cases:
        check_on_gpu(cupy, case)


@in_groups(case for case in CASES if "group" in case.op and case.size < 1000 and case.x != "normal")
def test_hard_values_in_units_too_large_for_the_chip(cupy, limit, cases):
    limit(CRAMPED._replace(shared_bytes=384))
    for case in cases:
        check_on_gpu(cupy, case)


@in_groups(case for case in QUICK if case.family in ("residual", "channels"))
def test_residuals_and_batches_in_units_too_large_for_the_chip(cupy, limit, cases):
    limit(CRAMPED._replace(shared_bytes=384))
    for case in cases:
        check_on_gpu(cupy, case)


def test_array_kernel(cupy):
    for case in QUICK:
        check_on_gpu(cupy, case, {"kernel": "array"})


def test_units_split_between_tiles(cupy):
    for case in QUICK[::12]:
        check_on_gpu(cupy, case, in_a_few_tiles(case))


@pytest.mark.gpu
@in_groups(CASES)
def test_every_case_on_the_array_kernel_and_in_tiles(real_gpu, cases):
    for case in cases:
        check_on_gpu(real_gpu, case, {"kernel": "array"}, in_a_few_tiles(case))


@st.composite
def any_case(draw):
    op = draw(st.sampled_from([*FORWARD[::2], *BACKWARD[::2], "groupnorm_backward", "norm"]))
    size = st.sampled_from([1, 2, 3, 4, 7, 8, 16, 24, 33, 80])
    if op == "norm":
        shape = (
            draw(st.integers(1, 3)),
            draw(st.sampled_from([1, 9, 70, 2500])),
            draw(size) // 3 + 1,
        )
        flags = {"dim": 1, "p": draw(st.sampled_from([2, 3, -math.inf, 2.5]))}
    elif "group" in op:
        groups = draw(st.sampled_from([1, 2, 5, 12]))
        shape = (draw(st.integers(1, 3)), groups * draw(size), draw(size))
        flags = {"groups": groups, "format": draw(st.sampled_from(["nchw", "nhwc"]))}
    else:
        shape, flags = (draw(size), draw(size) * draw(st.integers(1, 9))), {}
    return Case("any", op, draw(st.sampled_from(list(DTYPES))), shape, flags, x="ramp")


@settings(max_examples=150)
@given(any_case().filter(lambda case: case.size < 12_000), st.sampled_from([1280, 4352, 65536]))
def test_any_shape_on_any_size_of_chip(limit, cupy, case, shared_bytes):
    limit(CRAMPED._replace(shared_bytes=shared_bytes))
    check_on_gpu(cupy, case)


@pytest.mark.parametrize("width", [4096, 8192, 8193])
@pytest.mark.parametrize("op", ["layernorm", "layernorm_backward"])
def test_rows_at_the_limit_of_the_registers(cupy, limit, op, width):
    limit(programs.launcher_for(cupy, 0).limits._replace(multiprocessors=1))
    check_on_gpu(cupy, Case("limit", op, "f32", (3, width), {}, x="outlier-first"))


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("op", "shape", "flags"),
    [
        ("layernorm_backward", (3, 64), {}),
        ("groupnorm", (2, 4, 16), {"groups": 2}),
        ("norm", (5, 64), {"dim": 0}),
        ("norm", (5, 64), {}),
    ],
)
def test_dense_view_that_starts_off_a_16_byte_boundary(cupy, dtype, op, shape, flags):
    values = np.random.default_rng(0).normal(size=1 + math.prod(shape)).astype(dtype)
    x, on_gpu = values[1:].reshape(shape), to_gpu(cupy, values)[1:].reshape(shape)
    backward = op in BACKWARD
    result = getattr(tensorop_cli, op)(on_gpu, **flags, **({"dy": on_gpu} if backward else {}))
    oracle.check(op, x, flags | ({"dy": x} if backward else {}), to_host(result))


@pytest.mark.parametrize(("out_dtype", "step"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_out_dtype_rounds_once(cupy, out_dtype, step):
    # Just off a tie: by way of float32 these would land on it, and go to the even side.
    near_ties = np.array([[1 + step / 2 + 2.0**-40], [1 + 3 * step / 2 - 2.0**-40]])
    y = call_on_gpu(cupy, "norm", near_ties, p=1, out_dtype=out_dtype)
    assert y.dtype == out_dtype
    assert (y.astype(np.float64) == 1 + step).all()


@pytest.mark.parametrize(
    ("op", "shape", "flags", "kernel"),
    [
        ("layernorm", (2, 8192), {}, "normalise_rows"),
        ("rmsnorm", (1, 20_000), {}, "normalise_boxes"),
        ("layernorm_backward", (2, 4096), {}, "backward_rows"),
        ("rmsnorm_backward", (2, 8192), {}, "backward_wide_rows"),
        ("groupnorm", (1, 20, 1024), {"groups": 2}, "normalise_boxes"),
        ("groupnorm_backward", (1, 32, 256), {"groups": 4, "format": "nhwc"}, "backward_boxes"),
        ("norm", (64, 64), {}, "Square_rows"),
    ],
)
def test_what_fits_on_chip_takes_one_launch(standin, op, shape, flags, kernel):
    check_on_gpu(standin, Case("fused", op, "f16", shape, flags))
    assert [each.kind for each in Machine.log if each.kind.endswith("_f16")] == [f"{kernel}_f16"]


@pytest.mark.parametrize(
    ("op", "shape", "inputs", "kernels"),
    [
        ("rmsnorm", (2, 4096), {"residual": "normal"}, ["normalise"]),
        ("layernorm_backward", (2, 4096), {"residual": "normal", "dsum": "normal"}, ["backward"]),
        ("batchnorm", (3, 4, 64), {"running": "f32"}, ["normalise"]),
        ("batchnorm", (3, 4, 64), {}, ["normalise", "normalise"]),
        ("batchnorm_backward", (3, 4, 64), {"saved": "true"}, ["backward", "backward"]),
    ],
)
def test_residuals_and_batches_run_on_the_kernels(standin, op, shape, inputs, kernels):
    check_on_gpu(standin, Case("fused", op, "f16", shape, {}, **inputs))
    launched = [each.kind for each in Machine.log if each.kind.endswith("_f16")]
    assert launched == [f"{each}_boxes_f16" for each in kernels]
