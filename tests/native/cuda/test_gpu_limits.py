"""What differs on a GPU: its CUDA version, the order of CuPy's sums, and no overflow flag."""

import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
import standin_cupy

import tensorop_cli


def test_cuda_13_sends_the_owner_of_an_older_gpu_to_cuda12(standin, cli):
    np.save("x.npy", np.ones(3))
    properties = standin.cuda.runtime.getDeviceProperties
    standin.cuda.nvrtc.getVersion = lambda: (13, 0)
    assert cli("norm", "x.npy", "--backend", "cupy").code == 0
    standin.cuda.runtime.getDeviceProperties = lambda n: properties(n) | {"major": 7, "minor": 0}
    for words in (["norm", "x.npy"], ["backends"]):
        done = cli(*words, "--backend", "cupy")
        assert (done.code, "tensorop-cli[cuda12]" in done.stderr) == (3, True)


def test_only_the_cuda_extras_bring_cupy():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert [name for name in extras if "cupy" in "".join(extras[name])] == ["cuda12", "cuda13"]


def test_the_array_kernel_does_not_rely_on_a_pairwise_sum(standin, monkeypatch):
    def from_left_to_right(values, axis=None):
        return np.cumsum(values, axis).take(-1, axis)

    monkeypatch.setattr(standin_cupy.ndarray, "sum", standin_cupy._on_gpu(from_left_to_right))
    x, options = np.full((1, 100_001), 0.1), {"backend": "cupy", "kernel": "array"}
    x[0, ::2] = 0.3
    total = math.fsum(x[0])
    assert tensorop_cli.norm(x, p=1, **options)[0, 0] == pytest.approx(total, rel=1e-15, abs=0)
    rstd = tensorop_cli.rmsnorm(x, eps=0, **options).rstd[0]
    assert rstd == pytest.approx((math.fsum(x[0] ** 2) / x.size) ** -0.5, rel=1e-15, abs=0)


@pytest.mark.parametrize("kernel", ["cuda", "array"])
@pytest.mark.parametrize("line", ["norm x.npy --p 1", "layernorm x.npy --weight w.npy"])
def test_an_overflow_gives_a_warning(cupy, cli, kernel, line):
    np.save("x.npy", np.arange(512, dtype="f2"))
    np.save("w.npy", np.full(512, 6e4, "f2"))
    words = [*line.split(), "--backend", "cupy", "--kernel", kernel, "-fo", "y.npy"]
    assert "overflowed float16" in cli(*words).stderr
    assert "overflowed" not in cli(*words, "--out-dtype", "f32").stderr
