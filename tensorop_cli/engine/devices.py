"""The backend that the settings ask for. It is never replaced by another."""

from tensorop_cli.core.errors import MachineError
from tensorop_cli.engine.backend import Backend
from tensorop_cli.engine.host import HostBackend
from tensorop_cli.engine.settings import Settings


def open_backend(settings: Settings) -> Backend:
    if settings.backend == "cupy":
        raise MachineError("the cupy backend is not part of this build")
    return HostBackend(settings.kernel)
