"""Outputs that hold one tensor, as NPY or raw: a file, or a pipe."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.store.deferred import BLOCK_BYTES
from tensorop_cli.store.flat import FileStorage, write_error
from tensorop_cli.store.formats.npy import bfloat16_warnings, make_header
from tensorop_cli.store.output import Output, write_bytes
from tensorop_cli.store.staging import Staging
from tensorop_cli.store.targets import STDOUT, Target
from tensorop_cli.store.tensor import Tensor


class SingleOutput(Output):
    takes_turns = False

    def check_tensors(self) -> list[str]:
        ((target, layout),) = self.layouts.items()
        return _reading_advice(target, layout)

    def check_existing(self) -> None:
        if os.path.exists(self.path):
            self.refuse_replacing(next(iter(self.layouts)))

    def create(self, target: Target, chunk_hint: Shape | None, staging: Staging) -> Tensor:
        self.finished, descriptor = self.new_file(staging)
        return _begin(descriptor, self.name, target, self.layouts[target])

    def unpack(self, staging: Staging) -> None:
        self.finished = self.parcels[0].staged

    def confirm(self) -> None:
        self.check_existing()

    def publish(self) -> None:
        if not self.options.force:
            try:
                # Unlike a rename, this cannot replace what a rival has just written.
                os.link(self.finished, self.path)
                return
            except OSError:  # Or the file system has no hard links.
                self.check_existing()
        super().publish()


class StreamOutput(ExitStack):
    """Tiles finish in any order, and a failed job must send nothing: so it waits in a file."""

    def __init__(self, path: str, layouts: Mapping[Target, Layout]) -> None:
        import tempfile

        super().__init__()
        self.path = path
        self.folder = tempfile.gettempdir()
        self.target, self.layout = next(iter(layouts.items()))
        self._name = "standard output" if path == STDOUT else path

    def check(self) -> list[str]:
        if self.target.key is not None:
            raise InputError(
                f"{self.path} is a pipe or a device, and {self.target.format} needs a file",
                "Only NPY and raw values can be streamed.",
            )
        if self.path == STDOUT and sys.stdout.isatty():
            raise InputError(
                "standard output is a terminal, and NPY is binary",
                "Pipe it to a command, or name a file with -o.",
            )
        return _reading_advice(self.target, self.layout)

    def create(self) -> Tensor:
        import tempfile

        self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        name = f"a temporary file in {self.folder}"
        return _begin(self._file.fileno(), name, self.target, self.layout)

    def send(self) -> None:
        to_stdout = self.path == STDOUT
        self._file.seek(0)
        try:
            with nullcontext(sys.stdout.buffer) if to_stdout else open(self.path, "wb") as stream:
                while block := self._file.read(BLOCK_BYTES):
                    stream.write(block)
                stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise write_error(self._name, error) from None


def _begin(descriptor: int, name: str, target: Target, layout: Layout) -> Tensor:
    header = make_header(layout) if target.format == "NPY" else b""
    write_bytes(descriptor, header, 0)
    return Tensor(FileStorage(descriptor, name, len(header)), layout)


def _reading_advice(target: Target, layout: Layout) -> list[str]:
    if target.format == "NPY":
        return bfloat16_warnings(target.ref, layout)
    shape = ",".join(map(str, layout.shape)) or "()"
    return [
        "a raw dump records neither dtype nor shape: read it back as "
        f"{target.ref}@{layout.dtype.short}:{shape}"
    ]
