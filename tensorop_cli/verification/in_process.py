"""Calling a kernel in this process. If that ends the process, the input is still named."""

import faulthandler
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from types import FunctionType

from tensorop_cli.verification.calling import Called, KernelCall, LoadedKernel
from tensorop_cli.verification.limits import timed_out

GRACE_SECONDS = 30
"""After the timeout, for a call that no signal can interrupt. Then the process is ended."""

# It outlives this process, and so can speak after any kind of death. Memory that a kernel has
# spoilt may end the process after the call has returned.
_WITNESS = """
while IFS= read -r line; do last=$line; done
[ -z "$last" ] || printf 'verify: the process died during or after the input %s\\n' "$last" >&2
"""


class _TimeIsUp(BaseException):
    pass


class ThisProcess(ExitStack):
    def __init__(self, kernel: LoadedKernel, timeout: float | None) -> None:
        super().__init__()
        self._kernel, self._timeout = kernel, timeout
        witness = subprocess.Popen(
            ["/bin/sh", "-c", _WITNESS], 0, stdin=subprocess.PIPE, start_new_session=True
        )
        self._witness = self.enter_context(witness)
        self.callback(witness.kill)

    def call(self, name: str, call: KernelCall) -> Called:
        # pytest loses what the witness prints, but shows the stack of a crash.
        named = FunctionType(_call.__code__.replace(co_name=f"the input {name}"), {})
        assert self._witness.stdin is not None
        with suppress(BrokenPipeError):
            self._witness.stdin.write(f"{name}\n".encode(errors="replace"))
        try:
            with _limited(self._timeout) if self._timeout else ExitStack():
                called: Called = named(self._kernel, call)
        except _TimeIsUp:
            return Called(fault=timed_out(self._timeout or 0))
        return called


def _call(kernel: LoadedKernel, call: KernelCall) -> Called:
    return kernel.call(call)


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    with ExitStack() as stack:
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if threading.current_thread() is threading.main_thread():
            # The caller's own alarm, such as pytest-timeout's, is put back.
            start, (left, interval) = monotonic(), signal.setitimer(signal.ITIMER_REAL, 0)
            stack.callback(
                lambda: signal.setitimer(
                    signal.ITIMER_REAL, left and max(left - monotonic() + start, 1e-3), interval
                )
            )
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
