"""As much of the GPU benchmark as runs without a GPU: that every library is given the same job."""

import numpy as np
import oracle
import pytest
from cuda_support import to_gpu, to_host
from standin_device import KERNEL_SECONDS

SMALL = {
    "norm": (2, 3, -1),
    "nchw": (-1, 64, 2, 3),
    "nhwc": (-1, 2, 3, 64),
}


@pytest.fixture
def benchmark(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    return __import__("gpu")


def small_cases(benchmark):
    """One of each op, format and p, with its arrays and its exact main output."""
    kinds = {(c.op, *c.flags.values()): c for c in benchmark.CASES if c.dtype == "f32"}
    for case in kinds.values():
        case = case._replace(sizes=SMALL.get(case.flags.get("format", case.op), (-1, 40)))
        arrays = benchmark.host_arrays(case, 4000)
        want, *_ = oracle.expect(case.op, **arrays, **case.flags).values()
        yield case, arrays, want.value.astype(np.float64).reshape(-1)


def assert_same_job(got, want):
    np.testing.assert_allclose(np.asarray(got).reshape(-1), want, rtol=1e-4, atol=1e-5)


def test_tensorop_and_the_plain_formulas(standin, benchmark):
    for case, arrays, want in small_cases(benchmark):
        on_gpu = {name: to_gpu(standin, array) for name, array in arrays.items()}
        assert_same_job(to_host(benchmark.peers.tensorop_call(case, on_gpu)()[0]), want)
        assert_same_job(benchmark.peers.cupy_call(case, arrays, np)()[0], want)


def test_pytorch(benchmark):
    torch = pytest.importorskip("torch")
    for case, arrays, want in small_cases(benchmark):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        assert_same_job(benchmark.peers.eager_call(case, tensors, torch)()[0], want)
        uncompiled = benchmark.peers.formula_call(case, tensors, torch, torch.Tensor.to)
        assert_same_job(uncompiled()[0], want)


def test_times_become_verdicts(standin, benchmark):
    x = standin.zeros(4)
    assert benchmark.seconds_of(lambda: x + x, standin) == pytest.approx(KERNEL_SECONDS)
    seconds = {"copy": 0.8, "tensorop": 1.0, "eager": 0.9, "compiled": 0.5, "CuPy": 4.0}
    found = benchmark.summary(benchmark.CASES[0], 10**9, seconds, [])
    assert benchmark.table_row(found).endswith("| 2 | 80% | 0.90x | 0.50x | 4.00x | eager, copy |")
