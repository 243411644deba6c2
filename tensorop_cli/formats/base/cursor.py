"""Reading a header whose lengths cannot be trusted."""

from tensorop_cli.core.errors import InputError
from tensorop_cli.formats.base.container import CUT_SHORT_HINT
from tensorop_cli.formats.base.source import Source

_BUFFER_BYTES = 4096
_MAX_TEXT_BYTES = 1 << 16


class Cursor:
    """A file object over part of a source. No read asks for more memory than the part has bytes."""

    def __init__(self, source: Source, start: int = 0, end: int | None = None) -> None:
        self._source, self.position = source, start
        self.end = min(source.size or 0, end) if end is not None else source.size or 0
        self._buffer, self._buffer_start = b"", start

    def read(self, count: int) -> bytes:
        """Fewer at the end."""
        count = min(count, self.end - self.position)
        if count <= 0:
            return b""
        offset = self.position - self._buffer_start
        if offset < 0 or offset + count > len(self._buffer):
            self._buffer = self._source.peek(self.position, max(count, _BUFFER_BYTES))
            self._buffer_start, offset = self.position, 0
        self.position += count
        return self._buffer[offset : offset + count]

    def readline(self) -> bytes:
        start = self.position
        line, newline, _ = self.read(_BUFFER_BYTES).partition(b"\n")
        self.position = start + len(line + newline)
        return line + newline

    def take(self, count: int) -> bytes:
        """Exactly so many."""
        self._require(count)
        return self.read(count)

    def text(self, count: int) -> str:
        if count > _MAX_TEXT_BYTES:
            raise InputError(f"{self._source.name} is damaged: it has a name of {count:,} bytes")
        return self.take(count).decode("utf-8", "surrogateescape")

    def skip(self, count: int) -> None:
        self._require(count)
        self.position += count

    def seekable(self) -> bool:
        return False

    def _require(self, count: int) -> None:
        if not 0 <= count <= self.end - self.position:
            raise InputError(
                f"{self._source.name} is truncated or damaged: it needs {count:,} bytes at byte "
                f"{self.position:,}, and has {max(0, self.end - self.position):,}",
                CUT_SHORT_HINT,
            )
