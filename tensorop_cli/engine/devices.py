"""The backend that the settings ask for. It is never replaced by another."""

from tensorop_cli.core.errors import MachineError
from tensorop_cli.engine.backend import Backend
from tensorop_cli.engine.gpu_support import usable_cupy
from tensorop_cli.engine.host import HostBackend
from tensorop_cli.engine.settings import Settings


def open_backend(settings: Settings, in_memory: bool = False) -> Backend:
    """`in_memory`: the tensors are held on the device, not streamed through it."""
    if settings.backend == "numpy":
        return HostBackend(settings.kernel)
    usable_cupy(settings.device)
    raise MachineError("the cupy backend is not part of this build")
