"""Indices past 2^32. The harness runs the last blocks, in memory that is otherwise untouched."""

import math

import numpy as np
import oracle
import pytest
import softmax_oracle
from cuda_support import to_host
from hypothesis import given
from hypothesis import strategies as st
from standin_device import Machine

import tensorop_cli
from tensorop_cli.native.cuda import launches, programs

TURING, HOPPER = launches.GpuLimits(40, 64 << 10), launches.GpuLimits(132, 227 << 10)


@pytest.fixture
def roomy(cupy, monkeypatch):
    if hasattr(cupy.RawKernel, "blocks_run"):
        # With a block for every row, the last blocks are the ones that take the last rows.
        Machine.multiprocessors = 1 << 30
        monkeypatch.setattr(cupy.RawKernel, "blocks_run", 2)
    elif cupy.cuda.Device(0).mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    monkeypatch.setattr("tensorop_cli.engine.backends.gpu._RESIDENT_TILE_BYTES", 1 << 40)
    return cupy


@pytest.mark.parametrize(
    ("op", "sample", "flags"),
    [
        ("layernorm", (4096,), {}),
        ("layernorm_backward", (4096,), {}),
        ("groupnorm", (4, 1024), {"groups": 2}),
        ("groupnorm", (512, 8), {"groups": 2, "format": "nhwc"}),
    ],
)
def test_last_sample_of_over_four_billion_elements(roomy, op, sample, flags):
    last = np.random.default_rng(0).normal(size=(1, *sample)).astype(np.float16)
    x = roomy.empty((2**32 // last.size + 2, *sample), "float16")
    x[-1:].set(last)
    backward = op.endswith("backward")
    main, *_ = getattr(tensorop_cli, op)(x, **flags, **({"dy": x} if backward else {}))
    want, *_ = oracle.expect(op, last, **flags, **({"dy": last} if backward else {})).values()
    oracle.assert_accurate(to_host(main[-1:]), want)


@pytest.mark.parametrize("op", ["softmax", "softmax_backward"])
def test_softmax_of_the_last_of_over_four_billion_elements(roomy, op):
    last = np.random.default_rng(0).normal(size=(1, 4096)).astype(np.float16)
    x = roomy.empty((2**32 // last.size + 2, last.size), "float16")
    x[-1:].set(last)
    backward = op.endswith("backward")
    got = getattr(tensorop_cli, op)(x, **({"dy": x} if backward else {}))
    want = softmax_oracle.expect(op, last, **({"dy": last} if backward else {}))
    oracle.assert_accurate(to_host(got[-1:]), want)


@pytest.mark.parametrize("dim", [0, 1])
def test_norm_of_rows_over_four_billion_elements_apart(roomy, dim):
    values = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float16)
    x = roomy.empty((2, 2**32 + 8), "float16")[:, :40]
    for row in range(2):
        x[row].set(values[row])
    oracle.check("norm", values, {"dim": dim}, to_host(tensorop_cli.norm(x, dim=dim)))


SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.integers(1, 2**33))


@given(
    st.tuples(SIZES, SIZES, SIZES, SIZES).filter(lambda sizes: math.prod(sizes) < 2**35),
    st.sampled_from([2, 4, 8]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([TURING, HOPPER]),
)
def test_every_launch_is_one_that_cuda_accepts(sizes, itemsize, channels_last, backward, limits):
    samples, groups, channels, positions = sizes
    pixels, plane = (positions, 1) if channels_last else (1, positions)
    arguments = (samples, pixels, groups, channels, plane), itemsize, backward, limits
    lines = launches.lines_launch((samples * groups, channels, positions), itemsize, limits)
    most = {programs.VARIANTS["Square_rows_f32"].bounds[0]: [lines]}
    most[launches.ROW_THREADS] = [
        launches.fused_launch(*arguments),
        launches.split_launch(*arguments),
    ]
    for threads, found in most.items():
        for launch in filter(None, found):
            assert 0 < launch.grid.blocks < 2**31
            assert 0 < launch.grid.threads <= threads and launch.grid.threads % 32 == 0
            assert launch.grid.shared_bytes <= limits.shared_bytes
