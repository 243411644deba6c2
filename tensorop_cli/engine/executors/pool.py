"""Python threads that stay alive from one job to the next."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Inbox = SimpleQueue[Callable[[], None]]
_idle: list[_Inbox] = []

# A fork's child has none of the threads.
os.register_at_fork(after_in_child=_idle.clear)


def in_another_thread(task: Callable[[], None]) -> None:
    """It starts at once, in a new thread if none is idle. It must not raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="tensorop", daemon=True).start()
    inbox.put(task)


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
