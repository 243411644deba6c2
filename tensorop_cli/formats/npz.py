"""NumPy's NPZ: a zip archive of NPY files."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.formats.base.archive import Member, member_storage, read_members, reading
from tensorop_cli.formats.base.container import Entry, IndexedContainer, Opener
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.output import Output, copy_bytes, tensor_after
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.npy import dtype_warnings, make_header, read_header
from tensorop_cli.tensors.deferred import BLOCK_BYTES
from tensorop_cli.tensors.tensor import Storage, Tensor

_MAX_NAME_BYTES = 0xFFFF


class NpzFile(IndexedContainer):
    index: Mapping[str, Member]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_index, source)

    def entry(self, key: str) -> Entry | None:
        return super().entry(key) or super().entry(key.removesuffix(".npy"))

    def storage(self, entry: Entry, view: Layout) -> Storage:
        key, name = entry.key, f"{self.source.name}:{entry.key}"
        member, (_, start) = self.index[key], self._header(key)
        return member_storage(self.source, member, name, start, view, entry.big_endian)

    def describe(self, key: str) -> Entry:
        return self._header(key)[0]

    def _header(self, key: str) -> tuple[Entry, int]:
        """With the byte at which the elements start."""
        member, head = self.index[key], b""
        if not member.fits_in(self.source):
            return Entry(
                key, None, f"damaged: it claims {member.file_size:,} bytes, past its room"
            ), 0
        try:
            with reading(self.source, member, "it") as file:

                def peek(position: int, count: int) -> bytes:
                    nonlocal head
                    head += file.read(max(0, position + count - len(head)))
                    return head[position : position + count]

                if peek(0, 6) != b"\x93NUMPY":
                    return Entry(key, None, "a file that is not NPY"), 0
                entry, start = read_header(peek, member.file_size, "it", key)
        except InputError as error:
            return Entry(key, None, error.message.removeprefix("it is ")), 0
        method = member.method
        return entry._replace(storage="compressed", filters=(method,)) if method else entry, start


def _read_index(source: Source) -> dict[str, Member]:
    members = read_members(source, "NPZ")
    if any(os.path.basename(member.name) == "model.weights.h5" for member in members):
        raise InputError(
            f"{source.name} is a Keras archive", "Unzip it, and read its model.weights.h5."
        )
    return {member.name.removesuffix(".npy"): member for member in members}


class NpzOutput(Output):
    """A zip member starts with its checksum, so each tensor waits as an NPY file until the end."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._staged: dict[str, str] = {}

    def check_tensors(self) -> list[str]:
        self.refuse_keys_not_in_utf8()
        if any(len(f"{target.key}.npy".encode()) > _MAX_NAME_BYTES for target in self.layouts):
            raise InputError(f"a key of an NPZ file can have {_MAX_NAME_BYTES - 4:,} bytes at most")
        return dtype_warnings(self.layouts)

    def check_existing(self) -> None:
        if self.existing_size():
            with self.open_existing() as source:
                self.refuse_replacing_keys(NpzFile(source, self.opener).index)

    def space_needed(self) -> int:
        return 2 * self.nbytes + self.existing_size()

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        self._staged[target.key or ""], descriptor = self.new_file()
        layout = self.layouts[target]
        return tensor_after(make_header(layout), descriptor, target.ref, layout)

    def assemble(self) -> None:
        with self._adding() as archive:
            for key, path in self._staged.items():
                member = zipfile.ZipInfo(f"{key}.npy")
                member.file_size = os.path.getsize(path)
                if self.options.compress:
                    member.compress_type = zipfile.ZIP_DEFLATED
                with open(path, "rb") as file, archive.open(member, "w") as into:
                    shutil.copyfileobj(file, into, BLOCK_BYTES)

    def merge_staged(self) -> None:
        with self._adding() as archive:
            for each in self.staged_files:
                with zipfile.ZipFile(each.staged) as staged:
                    self._copy_members(staged, archive)

    @contextmanager
    def _adding(self) -> Iterator[zipfile.ZipFile]:
        """Makes `finished` a copy of the old file without the tensors to replace, and opens it."""
        self.finished, descriptor = self.new_file()
        if self.existing_size():
            with self.open_existing() as source:
                stored = NpzFile(source, self.opener).index
                if replaced := {target.key for target in self.layouts if target.key in stored}:
                    # A zip file cannot drop a member, so those that stay are written again.
                    with (
                        open(source.descriptor, "rb", closefd=False) as file,
                        zipfile.ZipFile(file) as old,
                        zipfile.ZipFile(self.finished, "w") as archive,
                    ):
                        archive.comment = old.comment
                        self._copy_members(old, archive, replaced)
                else:
                    copy_bytes(source.descriptor, 0, source.size or 0, descriptor, 0)
        with zipfile.ZipFile(self.finished, "a") as archive:
            yield archive

    def _copy_members(
        self, old: zipfile.ZipFile, archive: zipfile.ZipFile, but: Collection[str | None] = ()
    ) -> None:
        for member in old.infolist():
            if member.filename.removesuffix(".npy") in but:
                continue
            copy = zipfile.ZipInfo(member.filename, member.date_time)
            for field in ("compress_type", "comment", "external_attr", "file_size"):
                setattr(copy, field, getattr(member, field))
            try:
                with old.open(member) as file, archive.open(copy, "w") as into:
                    shutil.copyfileobj(file, into, BLOCK_BYTES)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise InputError(
                    f"cannot keep {member.filename} of {self.name}: {error}",
                    "Write to another file.",
                ) from None
