"""Data that needs work before it can be read at random: a pipe to drain, a member to inflate."""

import os
import threading
import weakref
from collections.abc import Callable

from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Layout
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import HostArray, Storage

BLOCK_BYTES = 256 << 10


class DeferredStorage(Storage):
    """Calls `produce` once, when the values are first needed."""

    def __init__(self, produce: Callable[[], Storage]) -> None:
        self._produce = produce
        self._outcome: Storage | Exception | None = None
        self._lock = threading.Lock()

    def fetch(self) -> None:
        self._storage()

    def read(self, layout: Layout, out: HostArray) -> None:
        self._storage().read(layout, out)

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("an input is read-only")

    def _storage(self) -> Storage:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._produce()
                except Exception as error:
                    # A pipe cannot be read again, so every thread must meet the same error.
                    self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def spool(
    read: Callable[[int], bytes], limit: int, name: str, start: int, swapped: bool
) -> tuple[FileStorage, int]:
    """Up to `limit` bytes in a nameless temporary file, and how many there were."""
    import tempfile

    count = 0
    try:
        with tempfile.TemporaryFile() as file:
            while count < limit and (block := read(min(BLOCK_BYTES, limit - count))):
                count += file.write(block)
            file.flush()
            storage = FileStorage(os.dup(file.fileno()), name, start, swapped)
    except OSError as error:
        raise MachineError(
            f"cannot copy {name} to a temporary file: {error.strerror}",
            "Set TMPDIR to a folder with more room.",
        ) from None
    # Closed with the storage, so that a walk over many members holds one at a time.
    weakref.finalize(storage, os.close, storage.descriptor)
    return storage, count
