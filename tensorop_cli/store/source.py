"""The bytes behind an input: a file, or a pipe that can be read only once."""

import os
import stat
from contextlib import ExitStack

from tensorop_cli.core.errors import InputError

STDIN = "-"


class Source(ExitStack):
    """`size` is None for a pipe. A file's bytes begin at `start`, which is 0 but on stdin."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.name = "standard input" if path == STDIN else path
        try:
            self.descriptor = os.dup(0) if path == STDIN else os.open(path, os.O_RDONLY)
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        if os.isatty(self.descriptor):
            os.close(self.descriptor)
            raise InputError(f"{self.name} is a terminal", "Pipe an NPY file in, or name a file.")
        self.callback(os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        seekable = stat.S_ISREG(status.st_mode)
        self.start = os.lseek(self.descriptor, 0, os.SEEK_CUR) if seekable else 0
        self.size = status.st_size - self.start if seekable else None
        self._head = b""
        self._streamed = 0

    def peek(self, position: int, count: int) -> bytes:
        """Up to `count` bytes of a header. What a pipe gave is kept for `stream`."""
        if self.size is not None:
            return os.pread(self.descriptor, count, self.start + position)
        while (missing := position + count - len(self._head)) > 0:
            more = os.read(self.descriptor, missing)
            if not more:
                break
            self._head += more
        return self._head[position : position + count]

    def stream(self, count: int) -> bytes:
        """A pipe's next bytes, from its first on; none at its end."""
        block = self._head[self._streamed : self._streamed + count]
        self._streamed += len(block)
        return block or os.read(self.descriptor, count)
