"""Running tiles side by side, with their results taken in order."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from tensorop_cli.engine.backends.interface import Backend
from tensorop_cli.engine.blas import one_blas_thread
from tensorop_cli.engine.executors.pool import in_another_thread
from tensorop_cli.engine.work import Work
from tensorop_cli.engine.worker import BoundPass, TileResult, TileTask, Worker

# How far workers may run ahead of the oldest unfinished tile, which bounds the waiting results.
_TILES_AHEAD_PER_WORKER = 2


class Executor(Protocol):
    """Serves one piece of work."""

    workers: int

    def run(
        self, bound: BoundPass, tasks: Iterable[TileTask], consume: Callable[[TileResult], None]
    ) -> None:
        """Calls `consume` with each task's result, one at a time, in the order of the tasks."""


class ThreadExecutor:
    def __init__(self, backend: Backend, work: Work, workers: int, far_output: bool) -> None:
        self.workers = workers
        self._workers = [Worker(backend.workspace(far_output), work) for _ in range(workers)]

    def run(
        self, bound: BoundPass, tasks: Iterable[TileTask], consume: Callable[[TileResult], None]
    ) -> None:
        if self.workers == 1:
            for task in tasks:
                consume(self._workers[0].run(bound, task))
        else:
            with one_blas_thread(bound.work):
                _TaskQueue(bound, tasks, consume).run(self._workers)


class _TaskQueue:
    """Workers take tasks themselves, and the calling thread is one of them.

    A pool with futures would wake a thread more than there are cores for every tile.
    """

    def __init__(
        self, bound: BoundPass, tasks: Iterable[TileTask], consume: Callable[[TileResult], None]
    ) -> None:
        self._bound, self._tasks, self._consume = bound, iter(tasks), consume
        self._turn = threading.Condition()
        self._waiting: dict[int, TileResult] = {}
        self._issued = self._consumed = self._helping = 0
        self._closed = False
        self._failures: list[BaseException] = []

    def run(self, workers: Sequence[Worker]) -> None:
        window = _TILES_AHEAD_PER_WORKER * len(workers)
        try:
            for worker in workers[1:]:
                in_another_thread(partial(self._help, worker, window))
            self._work(workers[0], window)
            self._close()
        except BaseException as failure:
            # No tile may outlive the files that it writes, so Ctrl-C waits for those begun.
            self._fail(failure)
            self._close()
        try:
            if self._failures:
                raise self._failures[0]
        finally:
            # A failure's frames hold this queue, and that cycle would keep the workers' buffers.
            self._failures.clear()

    def _help(self, worker: Worker, window: int) -> None:
        with self._turn:
            if self._closed:
                return
            self._helping += 1
        self._work(worker, window)
        with self._turn:
            self._helping -= 1
            self._turn.notify_all()

    def _close(self) -> None:
        with self._turn:
            self._closed = True
            self._turn.wait_for(lambda: not self._helping)

    def _work(self, worker: Worker, window: int) -> None:
        try:
            while True:
                with self._turn:
                    while self._issued - self._consumed >= window and not self._failures:
                        self._turn.wait()
                    task = None if self._failures else next(self._tasks, None)
                    if task is None:
                        return
                    index = self._issued
                    self._issued += 1
                result = worker.run(self._bound, task)
                with self._turn:
                    self._waiting[index] = result
                    while self._consumed in self._waiting:
                        self._consume(self._waiting.pop(self._consumed))
                        self._consumed += 1
                    self._turn.notify_all()
        except BaseException as failure:
            self._fail(failure)

    def _fail(self, failure: BaseException) -> None:
        with self._turn:
            self._failures.append(failure)
            self._turn.notify_all()
