"""Who performs a batch's tasks: this process, or processes of its own."""

import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from tensorop_cli.batch.jobs import Done, Runner, Task, failed, perform
from tensorop_cli.core.errors import MachineError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class Crew(ExitStack, ABC):
    """Leaving it gives up the tasks that are running."""

    folder = ""
    """The working directory, if the workers have another."""

    def __init__(self, run: Runner, capacity: int) -> None:
        super().__init__()
        self.run = run
        self.capacity = capacity

    @abstractmethod
    def start(self, line: int, task: Task) -> None: ...

    @abstractmethod
    def collect(self, patience: float) -> list[tuple[int, Done]]:
        """The tasks that have ended, after waiting so many seconds at most for one."""


class OwnProcess(Crew):
    def __init__(self, run: Runner) -> None:
        super().__init__(run, 1)
        self._ended: list[tuple[int, Done]] = []

    def start(self, line: int, task: Task) -> None:
        self._ended.append((line, perform(self.run, task)))

    def collect(self, patience: float) -> list[tuple[int, Done]]:
        ended, self._ended = self._ended, []
        if patience and not ended:
            time.sleep(patience)
        return ended


class Processes(Crew):
    """Small jobs are mostly Python, which threads cannot share out.

    The standard pools fail every task when one worker dies, and outlive a parent that is killed.
    """

    def __init__(self, run: Runner, capacity: int) -> None:
        super().__init__(run, capacity)
        self._workers: dict[Connection, Any] = {}
        self._idle: list[Connection] = []
        self._busy: dict[Connection, tuple[int, Task]] = {}
        self.callback(self._dismiss)

    def start(self, line: int, task: Task) -> None:
        pipe = self._idle.pop() if self._idle else self._hire()
        self._busy[pipe] = line, task
        with suppress(ConnectionError):  # It has died, as `collect` will find.
            pipe.send(task)

    def collect(self, patience: float) -> list[tuple[int, Done]]:
        from multiprocessing.connection import wait

        ended = []
        ready = wait(self._busy, patience)
        for pipe in [pipe for pipe in self._busy if pipe in ready]:
            line, task = self._busy.pop(pipe)
            try:
                ended.append((line, pipe.recv()))
                self._idle.append(pipe)
            except (EOFError, OSError):
                ended.append((line, failed(task.call, self._bury(pipe))))
        return ended

    def _hire(self) -> "Connection":
        import multiprocessing

        from tensorop_cli.engine.spawning import children_deaf_to_ctrl_c

        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        worker = context.Process(target=_serve, args=(self.run, theirs))
        with children_deaf_to_ctrl_c():
            worker.start()
            self._workers[ours] = worker
        theirs.close()
        return ours

    def _bury(self, pipe: "Connection") -> MachineError:
        worker = self._workers.pop(pipe)
        pipe.close()
        worker.join()
        code = worker.exitcode
        end = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return MachineError(f"its process {end}", "If memory ran out, lower --jobs or --memory.")

    def _dismiss(self) -> None:
        for pipe, worker in list(self._workers.items()):
            worker.kill()
            self._bury(pipe)


def _serve(run: Runner, pipe: "Connection") -> None:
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
            pipe.send(perform(run, pipe.recv()))
