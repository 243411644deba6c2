"""NumPy's NPZ: a zip archive of NPY files."""

import os
import shutil
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.store.container import Container, Entry
from tensorop_cli.store.deferred import BLOCK_BYTES, DeferredStorage, spool
from tensorop_cli.store.detect import PICKLE_HINT
from tensorop_cli.store.flat import FileStorage
from tensorop_cli.store.formats.npy import bfloat16_warnings, make_header, read_header
from tensorop_cli.store.output import Options, Output, copy_bytes, write_bytes
from tensorop_cli.store.source import Source
from tensorop_cli.store.staging import Staging
from tensorop_cli.store.targets import Target
from tensorop_cli.store.tensor import Storage, Tensor

_METHODS = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "lzma"}
_MAX_DEFLATE_RATIO = 1032
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, OSError)


class NpzFile(Container):
    format = "NPZ"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._starts: dict[str, int] = {}
        file = source.enter_context(open(source.descriptor, "rb", closefd=False))  # noqa: SIM115
        try:
            self.archive = zipfile.ZipFile(file)
        except _ZIP_ERRORS:
            raise InputError(
                f"{source.name} is a truncated or damaged NPZ file: it has no zip directory",
                "Was its copy or download cut short?",
            ) from None
        files = [member for member in self.archive.infolist() if not member.is_dir()]
        self.members = {member.filename.removesuffix(".npy"): member for member in files}
        names = {os.path.basename(member.filename) for member in files}
        if "data.pkl" in names:
            raise InputError(f"{source.name} is a PyTorch .pt file, a pickle", PICKLE_HINT)
        if "model.weights.h5" in names:
            raise InputError(
                f"{source.name} is a Keras archive", "Unzip it, and read its model.weights.h5."
            )

    def entries(self, group: str = "") -> Iterator[Entry]:
        return (self._describe(key) for key in self.members if key.startswith(group))

    def entry(self, key: str) -> Entry | None:
        key = key if key in self.members else key.removesuffix(".npy")
        return self._describe(key) if key in self.members else None

    def storage(self, entry: Entry, view: Layout) -> Storage:
        source, member, start = self._source, self.members[entry.key], self._starts[entry.key]
        name = f"{source.name}:{entry.key}"
        assert entry.layout is not None
        whole = view.size == entry.layout.size
        if member.compress_type != zipfile.ZIP_STORED:
            end = member.file_size if whole else start + view.bounds[1] * view.dtype.itemsize
            return DeferredStorage(lambda: self._inflate(member, name, start, end, entry))
        lengths = _LOCAL_HEADER.unpack(source.peek(member.header_offset, _LOCAL_HEADER.size))
        start += member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        stored = FileStorage(source.descriptor, name, start, entry.big_endian)

        def checked() -> Storage:
            with self._reading(member, name) as file:
                while file.read(BLOCK_BYTES):
                    pass
            return stored

        # The checksum covers the whole member, which a slice should not have to read.
        return DeferredStorage(checked) if whole else stored

    def close(self) -> None:
        self.archive.close()

    def _describe(self, key: str) -> Entry:
        member = self.members[key]
        method = _METHODS.get(member.compress_type)
        room = min(member.compress_size, (self._source.size or 0) - member.header_offset)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            room *= _MAX_DEFLATE_RATIO
        if method in (None, "deflate") and member.file_size > room:
            return Entry(key, None, f"damaged: it claims {member.file_size:,} bytes, past its room")
        try:
            with self._reading(member, "it") as file:

                def peek(position: int, count: int) -> bytes:
                    file.seek(position)
                    return file.read(count)

                if peek(0, 6) != b"\x93NUMPY":
                    return Entry(key, None, "a file that is not NPY")
                entry, self._starts[key] = read_header(peek, member.file_size, "it", key)
        except InputError as error:
            return Entry(key, None, error.message.removeprefix("it is "))
        return entry._replace(storage="compressed", filters=(method,)) if method else entry

    def _inflate(
        self, member: zipfile.ZipInfo, name: str, start: int, end: int, entry: Entry
    ) -> Storage:
        with self._reading(member, name) as file:
            storage, count = spool(file.read, end, name, start, entry.big_endian)
        if count < end:
            raise InputError(f"{name} is truncated: it holds {count:,} of its {end:,} bytes")
        return storage

    @contextmanager
    def _reading(self, member: zipfile.ZipInfo, name: str) -> Iterator[zipfile.ZipExtFile]:
        if member.flag_bits & 1:
            raise InputError(f"{name} is encrypted")
        try:
            with self._lock, self.archive.open(member) as file:
                assert isinstance(file, zipfile.ZipExtFile)
                yield file
        except _ZIP_ERRORS as error:
            raise InputError(f"{name} is damaged: {error or 'it ends early'}") from None


class NpzOutput(Output):
    """A zip member starts with its checksum, so each tensor waits as an NPY file until the end."""

    compressions = ("gzip",)

    def __init__(self, path: str, layouts: Mapping[Target, Layout], options: Options) -> None:
        super().__init__(path, layouts, options)
        self._staged: dict[str, str] = {}

    def check_tensors(self) -> list[str]:
        pairs = self.layouts.items()
        return [text for target, layout in pairs for text in bfloat16_warnings(target.ref, layout)]

    def check_existing(self) -> None:
        if self.existing_size():
            with self.open_existing() as source:
                members = NpzFile(source).members
            for target in self.layouts:
                if target.key in members:
                    self.refuse_replacing(target)

    def space_needed(self) -> int:
        return 2 * self.nbytes + self.existing_size()

    def create(self, target: Target, chunk_hint: Shape | None, staging: Staging) -> Tensor:
        self._staged[target.key or ""], descriptor = self.new_file(staging)
        header = make_header(self.layouts[target])
        write_bytes(descriptor, header, 0)
        return Tensor(FileStorage(descriptor, target.ref, len(header)), self.layouts[target])

    def assemble(self, staging: Staging) -> None:
        self.finished, descriptor = self.new_file(staging)
        if self.existing_size():
            with self.open_existing() as source:
                old = NpzFile(source)
                if self._staged.keys() & old.members.keys():
                    self._copy_others(old.archive)
                else:
                    copy_bytes(source.descriptor, 0, source.size or 0, descriptor, 0)
        with zipfile.ZipFile(self.finished, "a") as archive:
            for key, path in self._staged.items():
                member = zipfile.ZipInfo(f"{key}.npy")
                member.file_size = os.path.getsize(path)
                if self.options.compress:
                    member.compress_type = zipfile.ZIP_DEFLATED
                with open(path, "rb") as file, archive.open(member, "w") as into:
                    shutil.copyfileobj(file, into, BLOCK_BYTES)

    def _copy_others(self, old: zipfile.ZipFile) -> None:
        """A zip file cannot drop a member, so those that stay are written again."""
        with zipfile.ZipFile(self.finished, "w") as archive:
            archive.comment = old.comment
            for member in old.infolist():
                if member.filename.removesuffix(".npy") in self._staged:
                    continue
                kept = zipfile.ZipInfo(member.filename, member.date_time)
                for field in ("compress_type", "comment", "external_attr", "file_size"):
                    setattr(kept, field, getattr(member, field))
                try:
                    with old.open(member) as file, archive.open(kept, "w") as into:
                        shutil.copyfileobj(file, into, BLOCK_BYTES)
                except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                    raise InputError(
                        f"cannot keep {member.filename} of {self.name}: {error}",
                        "Write to another file.",
                    ) from None
