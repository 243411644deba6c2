"""The bytes behind an input: a file, or a pipe that can be read only once."""

import io
import os
import stat
import sys
from contextlib import ExitStack, suppress
from typing import BinaryIO

from tensorop_cli.core.errors import InputError

STDIN = "-"


class Source(ExitStack):
    """`size` is None for a pipe, and 0 for a folder. Only on stdin can `start` be past byte 0."""

    def __init__(self, path: str, is_folder: bool = False) -> None:
        super().__init__()
        self.path = path
        self.name = "standard input" if path == STDIN else path
        self.is_folder = is_folder
        self._file = io.BytesIO() if is_folder else self._open()
        self.descriptor, self.start = -1, 0
        self.size = 0 if is_folder else None
        with suppress(io.UnsupportedOperation):  # Python code may replace stdin with a buffer.
            self.descriptor = self._file.fileno()
            if stat.S_ISREG((status := os.fstat(self.descriptor)).st_mode):
                self.start = self._file.tell()
                self.size = status.st_size - self.start
        self._head = b""
        self._streamed = 0

    def peek(self, position: int, count: int) -> bytes:
        """Up to `count` bytes of a header. `stream` gives those of a pipe again."""
        if self.size is not None:
            return os.pread(self.descriptor, count, self.start + position)
        while (missing := position + count - len(self._head)) > 0:
            more = self._file.read(missing)
            if not more:
                break
            self._head += more
        return self._head[position : position + count]

    def stream(self, count: int) -> bytes:
        """A pipe's next bytes, from its first on; none at its end."""
        block = self._head[self._streamed : self._streamed + count]
        self._streamed += len(block)
        return block or self._file.read(count)

    def _open(self) -> BinaryIO:
        if self.path == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("nothing is piped to standard input", "Pipe an NPY file in.")
            return sys.stdin.buffer
        try:
            return self.enter_context(open(self.path, "rb", buffering=0))
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
