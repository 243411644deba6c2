"""Tensors that live only as long as a job."""

import shutil
import tempfile
from contextlib import ExitStack

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_bytes
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.memory import empty_tensor
from tensorop_cli.tensors.tensor import Tensor


class Scratch(ExitStack):
    """Hands out memory until `memory` bytes are taken, then nameless temporary files."""

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.memory_left = memory

    def tensor(self, dtype: DType, shape: Shape) -> Tensor:
        """A dense tensor whose values are not yet set."""
        layout = Layout.dense(dtype, shape)
        if layout.nbytes <= self.memory_left:
            self.memory_left -= layout.nbytes
            return empty_tensor(dtype, shape)
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
        if layout.nbytes > free:
            raise MachineError(
                f"a temporary file of {format_bytes(layout.nbytes)} is needed, "
                f"and {folder} has {format_bytes(free)} free",
                "Set TMPDIR to a folder with more room.",
            )
        file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.truncate(layout.nbytes)
        return Tensor(FileStorage(file.fileno(), "a temporary file"), layout)
