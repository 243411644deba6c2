"""Finding CuPy, a driver and a GPU, or saying which of them is missing."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.text import format_list

_INSTALL = (
    "Install it: pip install 'tensorop-cli[cuda12]'. [cuda13] needs both a driver for CUDA 13 and "
    "a GPU of compute capability 7.5 or more, which a V100, P100 or GTX 10 card is not."
)
_OLDEST_CUPY = 14
_OLDEST_GPU_OF_CUDA_13 = 7, 5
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
        major, _ = cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError):
        raise MachineError("CuPy cannot find NVRTC, which compiles its kernels", _INSTALL) from None
    if major >= 13:
        gpu = cupy.cuda.runtime.getDeviceProperties(device or 0)
        if (gpu["major"], gpu["minor"]) < _OLDEST_GPU_OF_CUDA_13:
            raise MachineError(
                f"CUDA {major} cannot compile for GPU {device or 0}, whose compute capability is "
                f"{gpu['major']}.{gpu['minor']}",
                "Use CUDA 12: pip uninstall cupy-cuda13x; pip install 'tensorop-cli[cuda12]'",
            )
    return cupy


def list_gpus(device: int | None = None) -> list[Gpu]:
    """All of them, once `device` is known to be usable."""
    runtime = usable_cupy(device).cuda.runtime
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
