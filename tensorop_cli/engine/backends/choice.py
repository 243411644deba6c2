"""The backend that the settings ask for. It is never replaced by another."""

from tensorop_cli.engine.backends.host import HostBackend
from tensorop_cli.engine.backends.interface import Backend
from tensorop_cli.engine.settings import Settings


def open_backend(settings: Settings, in_memory: bool = False) -> Backend:
    """`in_memory`: the tensors are held on the device, not streamed through it."""
    if settings.backend == "numpy":
        return HostBackend(settings.kernel)
    from tensorop_cli.engine.backends.gpu import GpuBackend

    return GpuBackend(settings.kernel, settings.device or 0, in_memory)
