"""What performs a batch's tasks: this process, or processes of its own."""

import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from tensorop_cli.batch.tasks import Done, LineTask, failed, perform
from tensorop_cli.core.errors import MachineError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class Pool(ExitStack, ABC):
    """Leaving it gives up the tasks that are running."""

    folder = ""
    """The working directory, if the workers have another."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    @abstractmethod
    def start(self, line: int, task: LineTask) -> None: ...

    @abstractmethod
    def collect(self, timeout: float) -> list[tuple[int, Done]]:
        """The tasks that have ended, after waiting so many seconds at most for one."""


class OwnProcess(Pool):
    def __init__(self) -> None:
        super().__init__(1)
        self._ended: list[tuple[int, Done]] = []

    def start(self, line: int, task: LineTask) -> None:
        self._ended.append((line, perform(task)))

    def collect(self, timeout: float) -> list[tuple[int, Done]]:
        ended, self._ended = self._ended, []
        if timeout and not ended:
            time.sleep(timeout)
        return ended


class Processes(Pool):
    """Small jobs are mostly Python, which threads cannot share out.

    The standard pools fail every task when one worker dies, and outlive a parent that is killed.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._workers: dict[Connection, Any] = {}
        self._idle: list[Connection] = []
        self._busy: dict[Connection, tuple[int, LineTask]] = {}
        self.callback(self._stop_all)

    def start(self, line: int, task: LineTask) -> None:
        pipe = self._idle.pop() if self._idle else self._spawn()
        self._busy[pipe] = line, task
        with suppress(ConnectionError):  # It has died, as `collect` will find.
            pipe.send(task)

    def collect(self, timeout: float) -> list[tuple[int, Done]]:
        from multiprocessing.connection import wait

        ended = []
        ready = wait(self._busy, timeout)
        for pipe in [pipe for pipe in self._busy if pipe in ready]:
            line, task = self._busy.pop(pipe)
            try:
                ended.append((line, pipe.recv()))
                self._idle.append(pipe)
            except (EOFError, OSError):
                ended.append((line, failed(task.command, self._clean_up(pipe))))
        return ended

    def _spawn(self) -> "Connection":
        import multiprocessing

        from tensorop_cli.engine.executors.spawning import children_deaf_to_ctrl_c

        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        worker = context.Process(target=_serve, args=(theirs,))
        with children_deaf_to_ctrl_c():
            worker.start()
            self._workers[ours] = worker
        theirs.close()
        return ours

    def _clean_up(self, pipe: "Connection") -> MachineError:
        worker = self._workers.pop(pipe)
        pipe.close()
        worker.join()
        code = worker.exitcode
        end = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return MachineError(f"its process {end}", "If memory ran out, lower --jobs or --memory.")

    def _stop_all(self) -> None:
        for pipe, worker in list(self._workers.items()):
            worker.kill()
            self._clean_up(pipe)


def _serve(pipe: "Connection") -> None:
    import multiprocessing
    import os
    import threading

    def end_with_the_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(perform(pipe.recv()))
