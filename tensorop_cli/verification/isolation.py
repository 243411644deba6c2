"""Calling a kernel in another process, which may die or hang without harm to this one."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from time import monotonic, sleep
from typing import Any

import numpy as np

from tensorop_cli.check.results import Cause
from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.verification.calling import Called, KernelCall, LoadedKernel, raised
from tensorop_cli.verification.job import HuntJob
from tensorop_cli.verification.limits import timed_out
from tensorop_cli.verification.signature import Signature

CRASHED = "crashed"
STALL_SECONDS = 2.0
_POLL_SECONDS = 0.1
_LEAST_SECONDS_TO_LOAD = 60
_MOST_SECONDS_TO_EXIT = 5
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.serve_loaded()"
_DESCRIPTOR = "TENSOROP_KERNEL_DESCRIPTOR"


class ForkUnusable(Exception):
    """The kernel needs something, such as a pool of threads, that a fork does not copy."""


class _Ended(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class KernelProcess(ABC):
    """It starts when it is needed, and so again after a crash."""

    def __init__(self, job: HuntJob) -> None:
        self._job, self._pid = job, 0
        self._connection: Connection[Any, Any] | None = None

    def call(self, name: str, call: KernelCall) -> Called:
        if not self._pid:
            self._start()
        try:
            called: Called = self._ask(call, self._job.timeout)
        except _Ended as ended:
            return Called(fault=ended.cause)
        return called

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._reap(0)
        if self._connection:
            self._connection.close()

    @abstractmethod
    def _start(self) -> None: ...

    def _waiting(self, since: float) -> None:  # noqa: B027
        """Called now and then while an answer is due."""

    def _ask(self, request: object, limit: float | None) -> Any:
        assert self._connection is not None
        start, code = monotonic(), None
        with suppress(EOFError, ConnectionError):
            self._connection.send(request)
            # The kernel's own children may keep the connection open after its death.
            while not self._connection.poll(_POLL_SECONDS):
                if (code := self._reap(os.WNOHANG)) is not None:
                    raise EOFError
                self._waiting(start)
                if limit and monotonic() - start > limit:
                    KernelProcess.close(self)
                    raise _Ended(timed_out(limit))
            if isinstance(answer := self._connection.recv(), TensorOpError):
                raise answer
            return answer
        code = self._exit_code() if code is None else code
        raise _Ended(self._crash(code))

    def _crash(self, code: int) -> Cause:
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        fix = "look for an access out of bounds, on this input or on an earlier one"
        return Cause(CRASHED, f"the kernel's process {how}", fix)

    def _exit_code(self) -> int:
        """Of a process that is ending."""
        due = monotonic() + _MOST_SECONDS_TO_EXIT
        while (code := self._reap(os.WNOHANG)) is None:
            if monotonic() > due:
                os.kill(self._pid, signal.SIGKILL)
            sleep(0.005)
        return code

    def _reap(self, options: int) -> int | None:
        pid, status = os.waitpid(self._pid, options)
        if not pid:
            return None
        self._pid = 0
        return os.waitstatus_to_exitcode(status)


class NewProcess(KernelProcess):
    """A new interpreter that loads the kernel by its name, which is safe with every library."""

    signature: Signature

    def load(self) -> Signature:
        self._start()
        return self.signature

    def finish(self) -> Cause | None:
        """Lets the kernel's exit handlers run. Memory that it has spoilt may only show now."""
        if not (self._pid and self._connection):
            return None
        self._connection.close()
        code = self._exit_code()
        if code >= 0 or code == -signal.SIGKILL:  # That is ours, for one that would not end.
            return None
        cause = self._crash(code)
        return cause._replace(evidence=f"{cause.evidence} as it ended, after the last input")

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            os.set_inheritable(theirs.fileno(), True)
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _START, *sys.path],
                os.environ | {_DESCRIPTOR: str(theirs.fileno())},
                # What a kernel prints must not run into the record.
                file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)],
            )
        limit = self._job.timeout and max(self._job.timeout, _LEAST_SECONDS_TO_LOAD)
        try:
            self.signature = self._ask(self._job, limit)
        except _Ended as ended:
            raise InputError(f"loading {self._job.kernel} failed: {ended.cause.evidence}") from None


class ForkedProcess(KernelProcess):
    """A silent copy of this process, for a kernel that has no name to be loaded by."""

    def __init__(self, job: HuntJob, kernel: LoadedKernel) -> None:
        super().__init__(job)
        self._kernel, self._ticks, self._last_worked = kernel, "", 0.0
        self._is_usable = True

    @staticmethod
    def suits(job: HuntJob) -> bool:
        """JAX, a GPU's driver and macOS's libraries do not survive a fork, and may abort in one."""
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            return False
        is_on_host = job.framework in ("numpy", "torch") and job.device in (None, "cpu")
        return is_on_host and sys.platform == "linux"

    def call(self, name: str, call: KernelCall) -> Called:
        if not self._is_usable:
            raise ForkUnusable
        return super().call(name, call)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        # Python and JAX warn of the deadlock that `_waiting` looks for.
        with theirs, warnings.catch_warnings(action="ignore"):
            self._pid = os.fork()
            if not self._pid:
                try:
                    self._connection.close()
                    _serve_forked(theirs, self._kernel)
                finally:
                    os._exit(0)

    def _waiting(self, since: float) -> None:
        """One that uses no processor time may be waiting for a thread that was not copied.

        It is left running: it may as well be waiting for a compiler, with a lock file to remove.
        """
        with open(f"/proc/{self._pid}/stat") as file:
            ticks = " ".join(file.read().rpartition(")")[2].split()[11:13])
        if ticks != self._ticks:
            self._ticks, self._last_worked = ticks, monotonic()
        patience = min(STALL_SECONDS, (self._job.timeout or float("inf")) / 2)
        if monotonic() - max(since, self._last_worked) > patience:
            self._is_usable = False
            raise ForkUnusable

    def _crash(self, code: int) -> Cause:
        if code == -signal.SIGTERM:  # Numba ends a fork of its OpenMP threads in this way.
            self._is_usable = False
            raise ForkUnusable
        return super()._crash(code)


def serve_loaded() -> None:
    """The whole life of a `NewProcess`."""
    connection: Connection[Any, Any] = Connection(int(os.environ.pop(_DESCRIPTOR)))
    os.set_inheritable(connection.fileno(), False)
    sys.stdout = sys.stderr
    _follow_parent()
    try:
        kernel = LoadedKernel(connection.recv())
    except TensorOpError as error:
        connection.send(error)
    else:
        connection.send(kernel.signature)
        _serve(connection, kernel)


def _serve_forked(connection: "Connection[Any, Any]", kernel: LoadedKernel) -> None:
    faulthandler.disable()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open(os.devnull, "r+") as nothing:
        sys.stdin = sys.stdout = sys.stderr = nothing
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)
        _follow_parent()
        # GNU OpenMP has a pool for each thread. The old thread's is gone, and would be waited for.
        thread = threading.Thread(target=_serve, args=(connection, kernel))
        thread.start()
        thread.join()


def _serve(connection: "Connection[Any, Any]", kernel: LoadedKernel) -> None:
    with suppress(EOFError, ConnectionError), np.errstate(all="ignore"):
        while True:
            call = connection.recv()
            try:
                called = kernel.call(call)
            except BaseException as error:
                called = Called(fault=raised(error))
            connection.send(called)


def _follow_parent() -> None:
    """The parent handles Ctrl-C. If it is killed outright, a hung kernel must not stay behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
