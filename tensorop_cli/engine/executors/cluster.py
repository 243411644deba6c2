"""A Dask cluster: reaching it, checking its workers, and calling functions on them.

What is sent is pickled here, so that only the workers need tensorop, and not the scheduler.
"""

import asyncio
import logging
import os
import pickle
import queue
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from time import monotonic, sleep
from typing import Any

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.version import VERSION
from tensorop_cli.engine.executors.spawning import children_deaf_to_ctrl_c

LOCAL = "local"

CONNECT_S = 3.0
NO_WORKERS_S = 15.0
_ANSWER_S = 30.0
_CHECK_EVERY_S = 1.0
_GIVE_UP_S = 3.0

_SHARE_HINT = "Every worker must have the same file system, at the same paths."

Stamp = tuple[int, int]


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self.address = address
        self._client = client
        self._futures: dict[str, Any] = {}
        self._ended: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._call = _caller()
        self._checked = self._staffed = monotonic()
        while not (threads := self._threads()):
            sleep(0.1)
        self.workers, self.threads = len(threads), sum(threads.values())
        for worker, version in self._ask_all(_version_reporter()).items():
            if version != VERSION:
                raise _other_version(worker, version)

    def check_inputs(self, paths: Iterable[str]) -> None:
        """Refuses a worker that has no such file, or another of that name."""
        self._check({path: stamp_of(path) for path in paths}, lambda path: f"see {path}")

    def check_outputs(self, markers: Iterable[str]) -> None:
        """`markers` are new files in the hidden folders beside the outputs."""
        stamps = {marker: stamp_of(marker) for marker in markers}
        self._check(stamps, lambda path: f"see the folder {os.path.dirname(os.path.dirname(path))}")

    def submit(self, function: Callable[..., object], *arguments: object) -> str:
        """Returns a ticket. If its worker dies, another runs it again."""
        message = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        ticket = f"tensorop-{os.urandom(12).hex()}"
        with self._talking():
            self._futures[ticket] = self._client.submit(self._call, VERSION, message, key=ticket)
        self._futures[ticket].add_done_callback(lambda _: self._ended.put(ticket))
        return ticket

    def collect(self, patience: float) -> dict[str, Any]:
        """The result of each call that has ended, or a MachineError for one that never will."""
        tickets = []
        with suppress(queue.Empty):
            tickets.append(self._ended.get(timeout=patience))
            while True:
                tickets.append(self._ended.get_nowait())
        if monotonic() - self._checked > _CHECK_EVERY_S:
            self._threads()
        futures = {ticket: self._futures[ticket] for ticket in tickets if ticket in self._futures}
        results = {ticket: self._result(future) for ticket, future in futures.items()}
        for ticket in futures:
            self._futures.pop(ticket).release()
        return results

    def give_up(self) -> None:
        """A running call cannot be stopped, so it gets a moment to finish with its files."""
        deadline = monotonic() + _GIVE_UP_S
        while self._client.status == "running" and monotonic() < deadline:
            if all(future.done() for future in self._futures.values()):
                break
            sleep(0.02)
        self._futures.clear()

    def _result(self, future: Any) -> Any:
        from distributed import KilledWorker

        with self._talking():
            while True:
                try:
                    worker, version, reply = future.result(timeout=_CHECK_EVERY_S)
                except TimeoutError:  # Its worker has died since, and another is at it.
                    self._threads()
                    continue
                except KilledWorker as error:
                    return MachineError(
                        f"it killed one worker after another, last {error.last_worker.address}",
                        "If their memory ran out, lower --memory.",
                    )
                if version != VERSION:
                    raise _other_version(worker, version)
                return pickle.loads(reply)

    def _threads(self) -> dict[str, int]:
        """By worker. Refuses a cluster that has had none for some time."""
        with self._talking():
            if self._client.status != "running":
                raise OSError
            threads: dict[str, int] = self._client.nthreads(callback_timeout=_ANSWER_S)
        self._checked = monotonic()
        if threads:
            self._staffed = self._checked
        elif self._checked - self._staffed > NO_WORKERS_S:
            raise MachineError(
                f"the cluster at {self.address} has had no workers for {NO_WORKERS_S:g} s",
                f"Start some with: dask worker {self.address}",
            )
        return threads

    def _check(self, stamps: Mapping[str, Stamp | None], action: Callable[[str], str]) -> None:
        for worker, unseen in self._ask_all(first_unseen, dict(stamps)).items() if stamps else ():
            if unseen is not None:
                raise MachineError(f"the worker {worker} cannot {action(unseen)}", _SHARE_HINT)

    def _ask_all(self, function: Callable[..., object], *arguments: object) -> dict[str, Any]:
        with self._talking():
            answers = self._client.run(
                function, *arguments, on_error="return", callback_timeout=_ANSWER_S
            )
        for worker, answer in answers.items():
            # One that has just died will be given no work.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise MachineError(
                    f"the worker {worker} cannot run our code: {answer!r}",
                    "Give it the same versions of Python, Dask and tensorop.",
                )
        return {
            name: each for name, each in sorted(answers.items()) if not isinstance(each, OSError)
        }

    @contextmanager
    def _talking(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed.client import ClosedClientError

        try:
            yield
        except (OSError, CancelledError, ClosedClientError):
            raise MachineError(f"the scheduler at {self.address} was lost") from None


@contextmanager
def open_cluster(address: str, local_workers: int) -> Iterator[Cluster]:
    """`local` starts that many worker processes, which listen on loopback only."""
    # Dask would take a missing host or port from its settings, or start a cluster of its own.
    if address != LOCAL and not re.fullmatch(r"((tcp|tls)://)?[^/\s]+:[0-9]{1,5}", address):
        raise InputError(
            f"--scheduler: {address!r} is not an address", "Write tcp://HOST:8786, or local."
        )
    if find_spec("distributed") is None:
        raise MachineError(
            "--scheduler needs Dask, which is not installed",
            "Install it with: pip install 'tensorop-cli[dask]'",
        )
    import warnings

    import distributed

    with ExitStack() as stack:
        # Failures are reported once, in our own words.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("distributed", "tornado", "asyncio")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        place = address
        if address == LOCAL:
            try:
                with children_deaf_to_ctrl_c():
                    place = stack.enter_context(_local_cluster(local_workers)).scheduler_address
            except RuntimeError as error:
                raise MachineError(f"cannot start a local cluster: {error}") from None
        try:
            asyncio.run(asyncio.wait_for(_greet(place), CONNECT_S))
            client = distributed.Client(place, timeout=_ANSWER_S, set_as_default=False)  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"--scheduler: cannot use {address!r}: {error}", "Write tcp://HOST:8786, or local."
            ) from None
        except OSError:
            raise MachineError(
                f"no Dask scheduler answers at {address}",
                "Start one with dask scheduler, or use --scheduler local.",
            ) from None
        stack.callback(_close, client)
        yield Cluster(client, address)


def stamp_of(path: str) -> Stamp | None:
    """What another machine that has the same file finds too."""
    try:
        # Opening a file has NFS ask the server, and not its cache.
        with open(os.path.join(path, "zarr.json") if os.path.isdir(path) else path, "rb") as file:
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def first_unseen(stamps: Mapping[str, Stamp | None]) -> str | None:
    return next((path for path, stamp in stamps.items() if stamp_of(path) != stamp), None)


async def _greet(address: str) -> None:
    """A client's own timeout does not cover a port that accepts it and then says nothing."""
    from distributed import Security
    from distributed.comm.core import connect

    secrets = Security().get_connection_args("client")  # type: ignore[no-untyped-call]
    comm = await connect(address, CONNECT_S, **secrets)  # type: ignore[no-untyped-call]
    await comm.close()


def _local_cluster(workers: int) -> Any:
    from distributed import LocalCluster

    return LocalCluster(  # type: ignore[no-untyped-call]
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        # Dask serves a few health pages even so, and by default on its well-known port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL + 1,
        memory_limit=0,
    )


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=CONNECT_S)


def _other_version(worker: str, version: str | None) -> MachineError:
    has = f"has tensorop {version}" if version else "does not have tensorop"
    return MachineError(
        f"the worker {worker} {has}, and this is {VERSION}",
        f"Install tensorop-cli[dask]=={VERSION} there, and start it again.",
    )


# Dask sends a nested function as code, so these two run even where tensorop is missing.


def _version_reporter() -> Callable[[], str | None]:
    def version() -> str | None:
        try:
            from tensorop_cli.core import version as installed
        except ImportError:
            return None
        return installed.VERSION

    return version


def _caller() -> Callable[[str, bytes], tuple[str, str | None, bytes]]:
    version_here = _version_reporter()

    def call(version: str, message: bytes) -> tuple[str, str | None, bytes]:
        from distributed import get_worker

        reply = b""
        # A worker may have joined since the first check.
        if version_here() == version:
            function, arguments = pickle.loads(message)
            reply = pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
        return get_worker().address, version_here(), reply

    return call
