"""One file that a transaction writes: staged, prepared, and then published by a rename."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.store.detect import format_of
from tensorop_cli.store.parcels import Options as Options
from tensorop_cli.store.parcels import Parcel
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.source import Source
from tensorop_cli.store.staging import Staging, remove
from tensorop_cli.store.targets import Target
from tensorop_cli.store.tensor import Tensor

_COPY_BYTES = 8 << 20


class Output(ExitStack, ABC):
    """`path` has its links resolved; `name` is the path as it was typed."""

    compressions: tuple[str, ...] = ()
    adds_in_place = False
    takes_turns = True
    has_many_writers = False

    def __init__(self, path: str, layouts: Mapping[Target, Layout], options: Options) -> None:
        super().__init__()
        self.path = path
        self.layouts = layouts
        self.options = options
        self.name = next(iter(layouts)).path
        self.format = next(iter(layouts)).format
        self.nbytes = sum(layout.nbytes for layout in layouts.values())
        self.finished = ""
        """The staged file that `publish` renames."""
        self.parcels: Sequence[Parcel] = ()
        """The tensors, if other jobs have made them. They are not this output's to remove."""
        self._seen: tuple[int, ...] | None = None
        self._packed = False

    def check_tensors(self) -> list[str]:
        """Refuse what the format cannot hold. Returns warnings."""
        return []

    @abstractmethod
    def check_existing(self) -> None:
        """Refuse if writing would harm what is at the path now."""

    def space_needed(self) -> int:
        return self.nbytes

    @abstractmethod
    def create(self, target: Target, chunk_hint: Shape | None, staging: Staging) -> Tensor:
        """The staged tensor."""

    def release_inputs(self) -> None:
        """Let go of what would keep this job, or the one whose turn it is, from writing."""

    def assemble(self, staging: Staging) -> None:
        """Make `finished` the whole new file, with all that the old one held."""

    def pack(self, staging: Staging) -> Parcel:
        """Finish the file as if there were no old one, and leave it for another to publish."""
        self._packed = True
        self.assemble(staging)
        return Parcel(self.path, self.finished, self.layouts, self.options)

    def unpack(self, staging: Staging) -> None:
        """Make `finished` of the parcels and of all that the old file holds."""
        (parcel,) = self.parcels
        if not self.existing_size():
            self.finished = parcel.staged
            return
        with Reader(_COPY_BYTES) as reader:
            for target, layout in self.layouts.items():
                made = reader.open(f"{parcel.staged}:{target.key}@{layout.dtype.short}").tensor
                assert made is not None
                _copy_dense(made, self.create(target, None, staging))
        self.assemble(staging)

    def prepare(self, staging: Staging) -> None:
        """Do all that is slow or may fail, and change no target. It is this job's turn."""
        self._seen = _fingerprint(self.path)
        self.check_existing()
        if self.parcels:
            self.unpack(staging)
        else:
            self.assemble(staging)
        if self._seen is not None:
            _keep_permissions(self.path, self.finished)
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

    def new_path(self, staging: Staging) -> str:
        """An unused name. Whatever has it when this output closes is removed."""
        path = staging.new_path()
        self.callback(self._discard, path)
        return path

    def new_file(self, staging: Staging) -> tuple[str, int]:
        """A staged file's path, and a descriptor that lasts as long as this output."""
        path = self.new_path(staging)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.callback(os.close, descriptor)
        return path, descriptor

    def refuse_replacing(self, target: Target) -> None:
        if not self.options.force and (self.path, target.key) not in self.options.replaceable:
            raise InputError(f"{target.ref} already exists", "Pass --force to replace it.")

    def existing_size(self) -> int:
        """An empty file, as mktemp leaves, is as good as none to a container."""
        return os.path.getsize(self.path) if not self._packed and os.path.isfile(self.path) else 0

    def open_existing(self) -> Source:
        """The container that is there now, which must be of the format its suffix promises."""
        source = Source(self.name)
        if (found := format_of(source)) != self.format:
            source.close()
            raise InputError(
                f"cannot add to {self.name}: it holds {found or 'something else'}, "
                f"not {self.format}",
                "Move it away, or write to another file.",
            )
        return source

    def _discard(self, path: str) -> None:
        if not (self._packed and path == self.finished):
            remove(path)


def _copy_dense(source: Tensor, target: Tensor) -> None:
    dtype, size = target.layout.dtype, target.layout.size
    step = _COPY_BYTES // dtype.itemsize
    for start in range(0, size, step):
        block = Layout(dtype, (min(step, size - start),), (1,), start)
        target.storage.write(block, source.view(block).load())


def copy_bytes(source: int, start: int, count: int, target: int, position: int) -> None:
    """In blocks, so that a signal is heard. The kernel copies, or shares, them where it can."""
    in_kernel = hasattr(os, "copy_file_range")
    while count:
        block = min(count, _COPY_BYTES)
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


def _keep_permissions(old: str, new: str) -> None:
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
