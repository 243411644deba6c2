"""The fields of a protobuf message, by their places in the file, so that no value is loaded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.errors import InputError
from tensorop_cli.formats.base.cursor import Cursor
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.deferred import BLOCK_BYTES
from tensorop_cli.tensors.tensor import HostArray

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_MAX_VARINT_BYTES = 10


class Field(NamedTuple):
    """Its value lies from byte `start` to `end`. `integer` is that of a varint."""

    source: Source
    number: int
    wire: int
    start: int
    end: int
    integer: int = 0

    def fields(self) -> "Iterator[Field]":
        return fields(self.source, self.start, self.end)

    def text(self) -> str:
        return Cursor(self.source, self.start).text(self.end - self.start)

    def blocks(self) -> Iterator[bytes]:
        return blocks(self.source, self.start, self.end)

    def varints(self) -> Iterator[HostArray]:
        """The numbers of a packed field or of a single one, a block at a time, as uint64."""
        if self.wire == VARINT:
            yield np.array([self.integer % 2**64], np.uint64)
            return
        cursor = Cursor(self.source, self.start, self.end)
        while block := cursor.read(BLOCK_BYTES):
            data = np.frombuffer(block, np.uint8)
            ends = np.flatnonzero(data < 0x80) + 1
            lengths = np.diff(ends, prepend=0)
            if not ends.size or lengths.max() > _MAX_VARINT_BYTES:
                raise damaged(self.source, f"a number before byte {cursor.position:,} has no end")
            cursor.position -= len(block) - int(ends[-1])
            places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
            parts = (data[: ends[-1]] & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
            yield np.bitwise_or.reduceat(parts, ends - lengths)


def fields(source: Source, start: int, end: int) -> Iterator[Field]:
    cursor = Cursor(source, start, end)
    while cursor.position < end:
        number, wire = divmod(_varint(cursor, source), 8)
        if number == 0 or wire not in (VARINT, FIXED64, BYTES, FIXED32):
            raise damaged(source, f"byte {cursor.position - 1:,} starts no field")
        size = _varint(cursor, source) if wire == BYTES else {FIXED64: 8, FIXED32: 4}.get(wire, 0)
        first = cursor.position
        integer = _varint(cursor, source) if wire == VARINT else 0
        cursor.skip(size)
        yield Field(source, number, wire, first, cursor.position, integer)


def blocks(source: Source, start: int, end: int) -> Iterator[bytes]:
    cursor = Cursor(source, start, end)
    return iter(lambda: cursor.read(BLOCK_BYTES), b"")


def damaged(source: Source, fault: str) -> InputError:
    return InputError(f"{source.name} is damaged, or is not ONNX: {fault}")


def _varint(cursor: Cursor, source: Source) -> int:
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        (byte,) = cursor.take(1)
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value
    raise damaged(source, f"the number before byte {cursor.position:,} has no end")
