"""The hidden folder beside a target, which holds unfinished outputs and locks.

A job's files are named after a marker that it keeps locked. The kernel drops the lock when the
process dies, so the next job knows what was abandoned, and lists only this folder to find it.
"""

import errno
import fcntl
import os
import re
import stat
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensorop_cli.core.errors import MachineError

FOLDER = ".tensorop-tmp"

_MARKER = r"(job|turn)-[0-9a-f]+"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# All that this process has ever used, for `clear_after_interrupt`.
_parents: set[str] = set()
_lock_descriptors: set[int] = set()


class Staging:
    """A share of the hidden folder in `parent`, for any number of threads.

    One that is given the `marker` of another process's share is not opened: it only names files.
    """

    def __init__(self, parent: str, marker: str | None = None) -> None:
        self.parent = parent
        self.marker = marker or f"{_hidden_folder(parent)}/job-{os.urandom(8).hex()}"
        self.folder = os.path.dirname(self.marker)
        self._descriptor: int | None = None

    def new_path(self) -> str:
        return f"{self.marker}.{int.from_bytes(os.urandom(8))}.partial"

    def open(self) -> None:
        _parents.add(self.parent)
        while self._descriptor is None:
            made = self._make_folder()
            with suppress(FileNotFoundError):  # The last job to leave has just removed the folder.
                if not made:
                    self._check_folder()
                self._descriptor = _claim(self.marker, wait=True)
                if not made:
                    self._remove_abandoned()

    @contextmanager
    def turn(self, path: str) -> Iterator[None]:
        """Wait until no other job is changing `path`, and keep them out."""
        marker = _turn_marker(self.folder, path)
        descriptor = _claim(marker, wait=True)
        assert descriptor is not None
        try:
            yield
        finally:
            remove(marker)
            os.close(descriptor)

    def close(self) -> None:
        remove(self.marker)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        try:
            os.rmdir(self.folder)
        except OSError:
            # Other jobs are in it, or were killed while this one ran.
            with suppress(OSError, MachineError):
                self._check_folder()
                self._remove_abandoned()
                os.rmdir(self.folder)

    def _make_folder(self) -> bool:
        try:
            os.mkdir(self.folder, 0o700)
        except FileExistsError:
            return False
        mode = stat.S_IMODE(os.stat(self.parent).st_mode)
        if mode & 0o022 and not mode & stat.S_ISVTX:
            with suppress(OSError):  # Those who share the parent must share the locks.
                os.chmod(self.folder, mode)
        return True

    def _check_folder(self) -> None:
        status = os.lstat(self.folder)
        private = not self.folder.endswith(FOLDER)
        if not stat.S_ISDIR(status.st_mode) or (private and status.st_uid != os.geteuid()):
            raise MachineError(
                f"{self.folder} is in the way: it is not tensorop's folder for unfinished outputs",
                "Remove it, or write to another folder.",
            )

    def _remove_abandoned(self) -> None:
        owned: dict[str, list[str]] = {}
        for name in os.listdir(self.folder):
            if match := re.fullmatch(rf"({_MARKER})(\.[0-9]+\.partial)?", name):
                owned.setdefault(f"{self.folder}/{match[1]}", []).append(f"{self.folder}/{name}")
        if self._descriptor is not None:
            owned.pop(self.marker, None)
        for marker, paths in owned.items():
            with suppress(OSError):  # Another user's, and not ours to clear.
                if (descriptor := _claim(marker, wait=False)) is not None:
                    for path in (*set(paths) - {marker}, marker):
                        remove(path)
                    os.close(descriptor)


class Stagings(ExitStack):
    """A `Staging` for each folder, opened on demand.

    Making and removing the hidden folder costs as much as a small job, so a run of many shares one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_parent: dict[str, Staging] = {}
        self._lock = threading.Lock()

    def beside(self, path: str) -> Staging:
        parent = os.path.dirname(path)
        with self._lock:
            if parent not in self._by_parent:
                self._by_parent[parent] = Staging(parent)
                self.callback(self._by_parent[parent].close)
            self._by_parent[parent].open()
            return self._by_parent[parent]

    @property
    def folders(self) -> int:
        return len(self._by_parent)

    def close(self) -> None:
        super().close()
        self._by_parent.clear()


def clear_after_interrupt() -> None:
    """For a process about to exit. A signal may land between making a file and noting it down.

    With every lock dropped, whatever is left counts as abandoned.
    """
    for descriptor in list(_lock_descriptors):
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    for parent in list(_parents):
        with suppress(OSError):
            Staging(parent).close()


def is_being_changed(path: str) -> bool:
    """Whether a live job has its turn at this file."""
    path = os.path.realpath(path)
    try:
        with open(_turn_marker(_hidden_folder(os.path.dirname(path)), path), "rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _hidden_folder(parent: str) -> str:
    # In a sticky folder such as /tmp users cannot replace each other's files, so share nothing.
    sticky = os.stat(parent).st_mode & stat.S_ISVTX
    return os.path.join(parent, f"{FOLDER}-{os.geteuid()}" if sticky else FOLDER)


def _turn_marker(folder: str, path: str) -> str:
    # Lower case, for file systems that take OUT.h5 and out.h5 as one file.
    name = os.fsencode(os.path.basename(path).lower())
    return f"{folder}/turn-{zlib.crc32(name):08x}{zlib.adler32(name):08x}"


def _claim(marker: str, wait: bool) -> int | None:
    """A descriptor that holds the marker's lock; None if another has it and we do not wait."""
    while True:
        descriptor = os.open(marker, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            status = os.fstat(descriptor)
            if status.st_mode & 0o666 != 0o666:
                with suppress(OSError):
                    os.fchmod(descriptor, 0o666)
            if not _lock(descriptor, wait):
                os.close(descriptor)
                return None
            # Whoever held it before may have removed it, and then the lock guards nothing.
            with suppress(FileNotFoundError):
                if os.path.samestat(status, os.stat(marker)):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _lock(descriptor: int, wait: bool) -> bool:
    _lock_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        # Without locks nothing is known to be abandoned, and a commit notices another job by stat.
        return wait
    return True


def remove(path: str) -> None:
    """A staged file or folder, if it is still there."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
