"""Output to a pipe or a device."""

import sys
from contextlib import ExitStack, nullcontext

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.output import Output, SingleOutput, tensor_after
from tensorop_cli.formats.registry import WRITABLE
from tensorop_cli.store.targets import STDOUT
from tensorop_cli.tensors.deferred import BLOCK_BYTES
from tensorop_cli.tensors.flat import write_error
from tensorop_cli.tensors.tensor import Tensor


class StreamOutput(ExitStack):
    """Tiles finish in any order, and a failed job must send nothing: so all waits in a file."""

    def __init__(self, output: Output) -> None:
        import tempfile

        super().__init__()
        self._output, self.path = output, output.path
        self.folder = tempfile.gettempdir()
        self.layout = next(iter(output.layouts.values()))
        self._name = "standard output" if self.path == STDOUT else self.path

    def check(self) -> list[str]:
        format = self._output.format
        if not format.streams:
            able = format_list(each for each in WRITABLE if each.streams)
            raise InputError(
                f"{self.path} is a pipe or a device, and {format} needs a file",
                f"Only {able} values can be streamed.",
            )
        if self.path == STDOUT and sys.stdout.isatty():
            raise InputError(
                f"standard output is a terminal, and {format} is binary",
                "Pipe it to a command, or name a file with -o.",
            )
        return self._output.check_tensors()

    def create(self) -> Tensor:
        import tempfile

        self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        name = f"a temporary file in {self.folder}"
        assert isinstance(self._output, SingleOutput)
        return tensor_after(
            self._output.header(self.layout), self._file.fileno(), name, self.layout
        )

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
