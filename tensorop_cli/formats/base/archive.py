"""The members of a zip file, as NPZ and PyTorch keep their values."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_bytes
from tensorop_cli.formats.base.container import CUT_SHORT_HINT
from tensorop_cli.formats.base.cursor import Cursor
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.deferred import BLOCK_BYTES, DeferredStorage, spool
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage

ALWAYS_CHECKED_BYTES = 64 << 20
"""A checksum covers the whole member. Past this size, a small part is read without it."""

_METHODS = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "lzma"}
_MAX_DEFLATE_RATIO = 1032
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, RuntimeError, ValueError, OverflowError, OSError),
)


class Member(NamedTuple):
    """A third of the size of a `ZipInfo`. `crc` is None where the writer left it out."""

    name: str
    header_offset: int
    compress_type: int
    compress_size: int
    file_size: int
    crc: int | None
    encrypted: bool

    @property
    def method(self) -> str | None:
        return _METHODS.get(self.compress_type)

    def fits_in(self, source: Source) -> bool:
        room = min(self.compress_size, (source.size or 0) - self.header_offset)
        if self.compress_type == zipfile.ZIP_DEFLATED:
            room *= _MAX_DEFLATE_RATIO
        return self.method not in (None, "deflate") or self.file_size <= room


def read_members(source: Source, format: str) -> list[Member]:
    try:
        with open(source.descriptor, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
            found = archive.infolist()
    except _ERRORS:
        raise InputError(
            f"{source.name} is a truncated or damaged {format} file: it has no zip directory",
            CUT_SHORT_HINT,
        ) from None
    members = []
    archive.NameToInfo.clear()
    while found:  # Each takes the room of the larger one before it.
        each = found.pop()
        sizes = each.header_offset, each.compress_type, each.compress_size, each.file_size
        if not each.filename.endswith("/"):
            members.append(Member(each.filename, *sizes, each.CRC, bool(each.flag_bits & 1)))
    return members[::-1]


def first_name(source: Source) -> bytes:
    """That of the first member, which can be read without the directory."""
    return source.peek(_LOCAL_HEADER.size, int.from_bytes(source.peek(26, 2), "little"))


@contextmanager
def reading(source: Source, member: Member, name: str) -> Iterator[zipfile.ZipExtFile]:
    """The checksum is tested when the last byte is read."""
    if member.encrypted:
        raise InputError(f"{name} is encrypted")
    info: Any = zipfile.ZipInfo(member.name)
    info.compress_type, info.compress_size, info.file_size, info.CRC = member[2:6]
    try:
        cursor: Any = Cursor(source, _data_start(source, member))
        with zipfile.ZipExtFile(cursor, "r", info) as file:
            yield file
    except InputError:
        raise
    except _ERRORS as error:
        raise InputError(f"{name} is damaged: {str(error) or 'it ends early'}") from None


def member_storage(
    source: Source, member: Member, name: str, start: int, view: Layout, swapped: bool
) -> Storage:
    """The elements that begin at byte `start` of the member, of which `view` will be read."""
    is_checked = member.file_size <= max(ALWAYS_CHECKED_BYTES, 2 * view.nbytes)
    end = member.file_size if is_checked else start + view.bounds[1] * view.dtype.itemsize

    def inflated() -> Storage:
        with reading(source, member, name) as file:
            storage, count = spool(file.read, end, name, start, swapped)
        if count < end:
            raise InputError(f"{name} is truncated: it holds {count:,} of its {end:,} bytes")
        return storage

    def stored() -> Storage:
        with reading(source, member, name) as file:
            while is_checked and member.crc is not None and file.read(BLOCK_BYTES):
                pass
        return FileStorage(source.descriptor, name, _data_start(source, member) + start, swapped)

    if member.compress_type != zipfile.ZIP_STORED:
        storage: Storage = DeferredStorage(inflated)
    else:
        storage = DeferredStorage(stored) if is_checked else stored()
    if not is_checked and member.crc is not None:
        storage.warnings = (
            f"is read only in part, so the checksum of its {format_bytes(member.file_size)} "
            "is not tested",
        )
    return storage


def _data_start(source: Source, member: Member) -> int:
    signature, name, extra = _LOCAL_HEADER.unpack(
        source.peek(member.header_offset, _LOCAL_HEADER.size)
    )
    if signature != b"PK\3\4":
        raise zipfile.BadZipFile("Bad magic number for file header")
    return int(member.header_offset + _LOCAL_HEADER.size + name + extra)
