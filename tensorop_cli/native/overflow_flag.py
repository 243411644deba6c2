"""Whether the processor has signalled an overflow in this thread, which costs a kernel nothing.

NumPy clears the processor's own flag at each call, so it is copied here at once.
"""

import threading

_thread = threading.local()


def note_overflow(*_: object) -> None:
    _thread.overflowed = True


def take_overflow() -> bool:
    """Also clears it."""
    return bool(vars(_thread).pop("overflowed", False))
