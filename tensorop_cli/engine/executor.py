"""Running tiles side by side, with their results taken in order."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tensorop_cli.engine.backend import Backend
from tensorop_cli.engine.tile import Result, Sweep, Task, Worker

# How far workers may run ahead of the oldest unfinished tile, which bounds the waiting results.
_TILES_AHEAD_PER_WORKER = 2


class Executor(Protocol):
    """Serves one piece of work."""

    workers: int

    def run(self, sweep: Sweep, tasks: Iterable[Task], consume: Callable[[Result], None]) -> None:
        """Calls `consume` with each task's result, one at a time, in the order of the tasks."""


class ThreadExecutor:
    def __init__(self, backend: Backend, workers: int, far_output: bool) -> None:
        self.workers = workers
        self._crew = [Worker(backend.lane(far_output)) for _ in range(workers)]

    def run(self, sweep: Sweep, tasks: Iterable[Task], consume: Callable[[Result], None]) -> None:
        if self.workers == 1:
            for task in tasks:
                consume(self._crew[0].run(sweep, task))
        else:
            _Shift(sweep, tasks, consume).run(self._crew)


class _Shift:
    """Workers take tasks themselves, and the calling thread is one of them.

    A pool with futures would wake a thread more than there are cores for every tile.
    """

    def __init__(
        self, sweep: Sweep, tasks: Iterable[Task], consume: Callable[[Result], None]
    ) -> None:
        self._sweep, self._tasks, self._consume = sweep, iter(tasks), consume
        self._turn = threading.Condition()
        self._waiting: dict[int, Result] = {}
        self._issued = self._consumed = 0
        self._failures: list[BaseException] = []

    def run(self, crew: Sequence[Worker]) -> None:
        window = _TILES_AHEAD_PER_WORKER * len(crew)
        threads = []
        try:
            for worker in crew[1:]:
                threads.append(threading.Thread(target=self._work, args=(worker, window)))
                threads[-1].start()
            self._work(crew[0], window)
            for thread in threads:
                thread.join()
        except BaseException as failure:
            # No thread may outlive the files that it writes, so Ctrl-C waits for their tiles.
            self._fail(failure)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if self._failures:
            raise self._failures[0]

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
                result = worker.run(self._sweep, task)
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
