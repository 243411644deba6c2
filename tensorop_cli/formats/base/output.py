"""One file that a transaction writes: staged, prepared, and then published by a rename."""

import errno
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.formats.base.container import Opener
from tensorop_cli.formats.base.format import Format, Target
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.base.staging import Staging, remove
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Tensor

COPY_BYTES = 8 << 20


Slot = tuple[str, str | None]
"""A target's path with its links resolved, and its key."""


class Options(NamedTuple):
    force: bool
    in_place: bool
    compress: str | None
    provenance: Mapping[str, object]
    replaceable: frozenset[Slot] = frozenset()
    """What may be replaced even without `force`."""


class StagedFile(NamedTuple):
    """`staged` is a whole file with one job's tensors alone, to be published at `path`."""

    path: str
    staged: str
    layouts: Mapping[Target, Layout]
    options: Options

    @property
    def format(self) -> Format:
        return next(iter(self.layouts)).format


class Output(ExitStack, ABC):
    """`path` has its links resolved; `name` is the path as it was typed."""

    takes_turns = True
    has_many_writers = False

    def __init__(
        self,
        path: str,
        layouts: Mapping[Target, Layout],
        options: Options,
        opener: Opener,
        staging_beside: Callable[[str], Staging],
    ) -> None:
        super().__init__()
        self.path, self.layouts, self.options = path, layouts, options
        self.opener = self.enter_context(opener)
        self._staging_beside = staging_beside
        self.name = next(iter(layouts)).path
        self.format = next(iter(layouts)).format
        self.nbytes = sum(layout.nbytes for layout in layouts.values())
        self.finished = ""
        """The staged file that `publish` renames."""
        self.staged_files: Sequence[StagedFile] = ()
        """The tensors, if other jobs have made them. They are not this output's to remove."""
        self._seen: tuple[int, ...] | None = None
        self._left_staged = False

    def check_tensors(self) -> list[str]:
        """Refuse what the format cannot hold. Returns warnings."""
        return []

    @abstractmethod
    def check_existing(self) -> None:
        """Refuse if writing would harm what is at the path now."""

    def space_needed(self) -> int:
        return self.nbytes

    @abstractmethod
    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        """The staged tensor."""

    def release_inputs(self) -> None:
        """Let go of what would keep this job, or the one whose turn it is, from writing."""

    def assemble(self) -> None:
        """Make `finished` the whole new file, with all that the old one held."""

    def stage(self) -> StagedFile:
        """Finish the file as if there were no old one, and leave it for another to publish."""
        self._left_staged = True
        self.assemble()
        return StagedFile(self.path, self.finished, self.layouts, self.options)

    def merge_staged(self) -> None:
        """Make `finished` of `staged_files` and of all that the old file holds.

        Only a format that `merges_many` has this.
        """
        raise NotImplementedError

    def prepare(self) -> None:
        """Do all that is slow or may fail, and change no target. It is this job's turn."""
        self._seen = _fingerprint(self.path)
        self.check_existing()
        if not self.staged_files:
            self.assemble()
        elif self.format.merges_many and (len(self.staged_files) > 1 or self.existing_size()):
            self.merge_staged()
        else:
            (file,) = self.staged_files
            self.finished = file.staged
        if self._seen is not None:
            keep_permissions(self.path, self.finished)
            flush(self.finished)

    def confirm(self) -> None:
        """Refuse if a program that takes no turns has changed the file since `prepare`."""
        if _fingerprint(self.path) != self._seen:
            raise MachineError(
                f"{self.name} was changed by another program while it was being written",
                "It was left as that program made it. Run the command again.",
            )

    def publish(self) -> None:
        os.replace(self.finished, self.path)

    def new_path(self) -> str:
        """An unused name. Whatever has it when this output closes is removed."""
        path = self._staging_beside(self.path).new_path()
        self.callback(self._discard, path)
        return path

    def new_file(self) -> tuple[str, int]:
        """A staged file's path, and a descriptor that lasts as long as this output."""
        path = self.new_path()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.callback(os.close, descriptor)
        return path, descriptor

    def refuse_replacing(self, target: Target) -> None:
        if not self.options.force and (self.path, target.key) not in self.options.replaceable:
            raise InputError(f"{target.ref} already exists", "Pass --force to replace it.")

    def refuse_replacing_keys(self, stored: Collection[str]) -> None:
        for target in self.layouts:
            if target.key in stored:
                self.refuse_replacing(target)

    def refuse_keys_not_in_utf8(self, reader: str = "") -> None:
        for key in (target.key or "" for target in self.layouts):
            if re.search("[\ud800-\udfff]", key):
                raise InputError(
                    f"the key {key!r} is not UTF-8, which {reader or self.format} requires",
                    "Choose another.",
                )

    def existing_size(self) -> int:
        """0 where there is nothing to add to: no file, or an empty one such as mktemp leaves."""
        return (
            os.path.getsize(self.path) if not self._left_staged and os.path.isfile(self.path) else 0
        )

    def open_existing(self) -> Source:
        """The container that is there now, which must be of the format its suffix promises."""
        source = Source(self.name)
        if (found := self.opener.format_of(source)) != self.format:
            source.close()
            raise InputError(
                f"cannot add to {self.name}: it holds {found or 'something else'}, "
                f"not {self.format}",
                "Move it away, or write to another file.",
            )
        return source

    def _discard(self, path: str) -> None:
        if not (self._left_staged and path == self.finished):
            remove(path)


class SingleOutput(Output):
    """A file of one tensor: a header, then the elements in C order."""

    takes_turns = False

    def header(self, layout: Layout) -> bytes:
        return b""

    def check_existing(self) -> None:
        if os.path.exists(self.path):
            self.refuse_replacing(next(iter(self.layouts)))

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        self.finished, descriptor = self.new_file()
        layout = self.layouts[target]
        return tensor_after(self.header(layout), descriptor, self.name, layout)

    def confirm(self) -> None:
        self.check_existing()

    def publish(self) -> None:
        if not self.options.force:
            try:
                # Unlike a rename, this cannot replace what another job has just written.
                os.link(self.finished, self.path)
                return
            except OSError:  # Or the file system has no hard links.
                self.check_existing()
        super().publish()


def tensor_after(header: bytes, descriptor: int, name: str, layout: Layout) -> Tensor:
    """Start an empty file with the header, and give the tensor that follows it."""
    write_bytes(descriptor, header, 0)
    return Tensor(FileStorage(descriptor, name, len(header)), layout)


def copy_bytes(source: int, start: int, count: int, target: int, position: int) -> None:
    """In blocks, so that Ctrl-C takes effect. The kernel copies, or shares, them where it can."""
    in_kernel = hasattr(os, "copy_file_range")
    while count:
        block = min(count, COPY_BYTES)
        try:
            if in_kernel:
                done = os.copy_file_range(source, target, block, start, position)
            else:
                done = os.pwrite(target, os.pread(source, block, start), position)
        except OSError as error:
            unsupported = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)
            if not in_kernel or error.errno not in unsupported:
                raise
            in_kernel = False
            continue
        if done == 0:
            raise OSError(errno.EIO, "a file shrank while it was being copied")
        start, position, count = start + done, position + done, count - done


def write_bytes(descriptor: int, data: bytes, position: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], position + done)


def flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fingerprint(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def keep_permissions(old: str, new: str) -> None:
    status = os.stat(old)
    # Only root can give a file away, but any member can keep its group.
    for owner in (status.st_uid, -1):
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    with suppress(OSError, AttributeError):  # Access lists, where the system has them.
        for name in os.listxattr(old):
            with suppress(OSError):
                os.setxattr(new, name, os.getxattr(old, name))
    if os.stat(new).st_mode != status.st_mode:
        os.chmod(new, stat.S_IMODE(status.st_mode))
