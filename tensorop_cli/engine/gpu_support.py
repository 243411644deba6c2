"""Finding CuPy, a driver and a GPU, or saying which of them is missing."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.text import format_list

_INSTALL = (
    "Install it: pip install 'tensorop-cli[cuda12]', or [cuda13] if nvidia-smi shows CUDA 13."
)
_OLDEST_CUPY = 14
# Values of cudaError_t.
_DRIVER_TOO_OLD, _NO_DEVICE = 35, 100


class Gpu(NamedTuple):
    device: int
    name: str
    compute_capability: str
    memory_bytes: int


def usable_cupy(device: int | None = None) -> ModuleType:
    """CuPy, once it is known to be able to compile kernels and run them on this device."""
    cupy = _import_cupy()
    count = _device_count(cupy)
    if device is not None and device >= count:
        raise MachineError(
            f"there is no GPU {device}", f"Use --device {format_list(range(count), 'or')}."
        )
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError):
        raise MachineError("CuPy cannot find NVRTC, which compiles its kernels", _INSTALL) from None
    return cupy


def list_gpus() -> list[Gpu]:
    runtime = usable_cupy().cuda.runtime
    found = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [
        Gpu(index, gpu["name"].decode(), f"{gpu['major']}.{gpu['minor']}", gpu["totalGlobalMem"])
        for index, gpu in enumerate(found)
    ]


def _import_cupy() -> ModuleType:
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            raise MachineError("CuPy is not installed", _INSTALL) from None
        # CuPy wraps the cause in a page of advice.
        raise MachineError(f"CuPy does not load: {error.__cause__ or error}", _INSTALL) from None
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise MachineError(f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}", _INSTALL)
    return cupy


def _device_count(cupy: ModuleType) -> int:
    runtime = cupy.cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            raise MachineError(
                "the NVIDIA driver finds no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            ) from None
        if error.status != _DRIVER_TOO_OLD:
            raise MachineError(f"CUDA does not start: {error}", "Check nvidia-smi.") from None
    if version := runtime.driverGetVersion():
        raise MachineError(
            f"the NVIDIA driver runs CUDA {version // 1000}.{version % 1000 // 10}, "
            "which is too old for this build of CuPy",
            "Update the driver, or install the build for that CUDA.",
        )
    raise MachineError(
        "no NVIDIA driver is installed",
        "Install the GPU's driver; in a container, pass the GPU in (docker run --gpus all).",
    )
