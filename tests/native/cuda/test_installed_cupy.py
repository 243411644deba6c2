"""The stand-in, and the backend's own calls, against the CuPy that is installed.

Without a driver, CuPy still shows its signatures, and builds and views arrays over any address.
"""

import inspect
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import standin_cupy

from tensorop_cli import broadcast, permute, reshape

pytestmark = pytest.mark.skipif(
    find_spec("cupy") is None, reason="needs the cuda12 or cuda13 extra"
)


@pytest.fixture
def real():
    import cupy

    return cupy


def offered(holder, path=()):
    """Each function and method of the stand-in that product code may call, by its path."""
    for name, value in vars(holder).items():
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if isinstance(value, SimpleNamespace | type):
            yield (*path, name), None
            yield from offered(value, (*path, name))
        elif name not in ("follows", "when_finished", "finish", "blocks_run"):
            yield (*path, name), value


def parameter_names(function):
    """Compiled functions have their signature only as the first line of their docstring."""
    try:
        return " ".join(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return function.__doc__.strip().split("\n\n")[0]


def test_the_stand_in_offers_nothing_that_cupy_lacks(real):
    compared = 0
    for path, own in offered(standin_cupy.new_module()):
        theirs = real
        for name in path[:-1] if path[-1] == "__init__" else path:
            theirs = getattr(theirs, name)
        if not inspect.isfunction(own) or own.__name__ == "<lambda>":
            continue
        # The array class, and a kernel's call, take their parameters through ** and list them.
        listed = path[-2:] in (("ndarray", "__init__"), ("RawKernel", "__call__"))
        names = re.findall(r"\w+", theirs.__doc__ if listed else parameter_names(theirs))
        parameters = inspect.signature(own).parameters.values()
        positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
        wanted = [name for name in positional if name != "self"]
        assert [name for name in dict.fromkeys(names) if name in wanted] == wanted, path
        assert set(keywords) <= set(names), path
        compared += 1
    assert compared > 15


def test_the_device_attributes_and_error_codes_are_cudas(real):
    runtime = real.cuda.runtime
    assert (
        runtime.cudaDevAttrMultiProcessorCount and runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin
    )
    assert "cudaErrorInsufficientDriver" in str(runtime.CUDARuntimeError(35))
    assert "cudaErrorNoDevice" in str(runtime.CUDARuntimeError(100))
    assert issubclass(real.cuda.memory.OutOfMemoryError, MemoryError)
    assert issubclass(real.cuda.driver.CUDADriverError, RuntimeError)
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_views_of_real_cupy_arrays_are_those_of_numpy(real, dtype):
    class Subclass(real.ndarray):
        pass

    host = np.zeros((4, 6, 8), dtype)
    memory = real.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, 0)
    whole = Subclass(host.shape, dtype, real.cuda.MemoryPointer(memory, 0))
    x, same = whole[::-1, 1:, ::2], host[::-1, 1:, ::2]
    for got, want in [
        (permute(x, dims=(2, 0, 1)), same.transpose(2, 0, 1)),
        (reshape(x, to=(4, 20)), same.reshape(4, 20)),
        (broadcast(x, to=(2, 4, 5, 4)), np.broadcast_to(same, (2, 4, 5, 4))),
    ]:
        assert type(got) is real.ndarray and (got.dtype, got.shape) == (want.dtype, want.shape)
        assert (got.data.ptr, got.strides) == (want.ctypes.data, want.strides)


def test_with_no_gpu_in_sight_the_command_says_so_and_others_never_load_cupy(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    script = (
        "import sys; from tensorop_cli.cli.main import run;"
        "import tensorop_cli; tensorop_cli.norm([1.0]); run(['norm', 'x.npy', '-q']);"
        "assert 'cupy' not in sys.modules;"
        "sys.exit(run(['norm', 'x.npy', '--backend', 'cupy', '-o', 'y.npy']))"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=hidden, capture_output=True, text=True
    )
    assert done.returncode == 3, done.stderr
    assert re.search("no NVIDIA driver is installed|finds no GPU", done.stderr)
    assert not (tmp_path / "y.npy").exists()
