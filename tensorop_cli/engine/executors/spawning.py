"""Starting worker processes that leave Ctrl-C to this one."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker


@contextmanager
def children_deaf_to_ctrl_c() -> Iterator[None]:
    """A terminal signals the whole group. Threads and processes inherit the mask."""
    resource_tracker.ensure_running()  # Starting it later would clear the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
