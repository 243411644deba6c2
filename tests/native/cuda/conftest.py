"""A test that takes `cupy` runs twice: on the stand-in, and, marked `gpu`, on a real GPU."""

import sys

import pytest
import standin_cupy
from cuda_harness import Harness, product_source
from standin_device import Machine

from tensorop_cli.core.errors import MachineError
from tensorop_cli.engine.backends.gpu_support import usable_cupy
from tensorop_cli.native.cuda import programs


@pytest.fixture(scope="session")
def build_folder(request, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the harness needs Linux and GCC")
    cache = getattr(request.config, "cache", None)
    return cache.mkdir("cuda-harness") if cache else tmp_path_factory.mktemp("cuda-harness")


@pytest.fixture(scope="session")
def harness(build_folder):
    return Harness(product_source(), map(programs.ENTRY.format, programs.VARIANTS), build_folder)


@pytest.fixture
def standin(harness, monkeypatch):
    """`cupy` is the stand-in for this test, with the limits of an H100."""
    Machine.reset(harness)
    module = standin_cupy.new_module()
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", standin_cupy.special_module())
    yield module
    programs.launcher_for.cache_clear()


@pytest.fixture(scope="session")
def real_gpu():
    try:
        return usable_cupy()
    except MachineError as error:
        pytest.skip(error.message)


@pytest.fixture(params=["standin", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def cupy(request):
    return request.getfixturevalue(request.param)
