"""Opening HDF5 files: waiting for locks, and saying why one cannot be opened."""

import errno
import os
import re
import time
from typing import Any

import h5py

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.formats.base.container import CUT_SHORT_HINT
from tensorop_cli.formats.base.staging import is_being_changed

LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)
"""h5py picks among these by HDF5's error code, whatever the cause."""

_PATIENCE_S = 3.0


def open_file(path: str, writable: bool = False) -> Any:
    """Waits a little for any program, and a reader waits out another job's `--in-place`."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            return _with_root_checked(h5py.File(path, "r+" if writable else "r"))
        except LIBRARY_ERRORS as error:
            locked = getattr(error, "errno", None) == errno.EAGAIN
            if not locked and "already open for read-only" not in str(error):
                raise _cannot_open(path, error) from None
        if not writable and is_being_changed(path):
            deadline = time.monotonic() + _PATIENCE_S
        if time.monotonic() > deadline:
            raise locked_error(path, writable)
        time.sleep(0.02)


def locked_error(path: str, in_place: bool) -> MachineError:
    if in_place:
        return MachineError(
            f"{path} is locked: another program has it open",
            "Close it there, or leave out --in-place.",
        )
    return MachineError(
        f"{path} is locked: another program has it open for writing",
        "Close it there, or wait until that program ends.",
    )


def reason(error: Exception) -> str:
    """The cause, which HDF5 puts in brackets after the name of the step that failed."""
    text = str(error.args[-1] if error.args else error)
    match = re.search(r"\((.*)\)", text, re.S)
    return " ".join((match[1] if match else text).split())


def encode(key: str) -> bytes:
    """Names that are not UTF-8 survive the way there and back, as file names do."""
    return key.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _with_root_checked(file: Any) -> Any:
    """The library opens a file without reading its root group."""
    try:
        h5py.h5g.open(file.id, b"/")
    except LIBRARY_ERRORS:
        file.close()
        raise
    return file


def _cannot_open(path: str, error: Exception) -> InputError | MachineError:
    cause = reason(error)
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", cause):
        return InputError(
            f"{path} is truncated: it has {os.path.getsize(path):,} bytes, "
            f"and its header says {int(sizes[2]):,}",
            CUT_SHORT_HINT,
        )
    if "already open for write" in cause:
        return MachineError(
            f"{path} is marked as open for writing",
            "Close it in the program that writes it. If that one died, run h5clear -s on a copy.",
        )
    if isinstance(error, OSError) and error.errno:
        kind = InputError if error.errno in (errno.EACCES, errno.ENOENT) else MachineError
        return kind(f"cannot open {path}: {os.strerror(error.errno)}")
    return InputError(f"{path} is a damaged or truncated HDF5 file: {cause}")
