"""A batch's tasks on a cluster. A call costs Dask more than a small job, so they go in bundles."""

import os
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from time import monotonic

from tensorop_cli.batch.places import read_of, real_path
from tensorop_cli.batch.pools import Pool
from tensorop_cli.batch.tasks import Done, LineTask, ParsedLine, failed, perform
from tensorop_cli.core.errors import MachineError
from tensorop_cli.engine.executors.cluster import Cluster
from tensorop_cli.formats.base.staging import Stagings

_SECONDS_PER_CALL = 0.25
_MAX_TASKS_PER_CALL = 64
_FOLDERS_AT_ONCE = 64


class ClusterPool(Pool):
    def __init__(self, calls: int, cluster: Cluster) -> None:
        super().__init__(calls)
        # The dot tells this start of a path from one that the user typed.
        self.folder = f"{os.getcwd()}/./"
        self._cluster, self._calls, self._size = cluster, calls, 1
        self._unsent: deque[tuple[int, LineTask]] = deque()
        self._sent: dict[str, list[tuple[int, LineTask]]] = {}
        self.callback(cluster.give_up)

    def start(self, line: int, task: LineTask) -> None:
        self._unsent.append((line, task))

    def collect(self, timeout: float) -> list[tuple[int, Done]]:
        # A caller that does not wait has more tasks coming, which may fill a bundle.
        while (free := self._calls - len(self._sent)) > 0 and self._unsent:
            if not timeout and len(self._unsent) < self._size:
                break
            size = min(self._size, -(-len(self._unsent) // free)) if timeout else self._size
            self._send([self._unsent.popleft() for _ in range(size)])
        ended = []
        for ticket, reply in self._cluster.collect(timeout).items():
            bundle = self._sent.pop(ticket)
            if not isinstance(reply, MachineError):
                results, seconds = reply
                ended += [(line, done) for (line, _), done in zip(bundle, results, strict=False)]
                self._unsent.extendleft(reversed(bundle[len(results) :]))
                fitting = int(_SECONDS_PER_CALL * len(results) / max(seconds, 1e-6))
                self._size = max(1, min(fitting, _MAX_TASKS_PER_CALL))
                self.capacity = self._calls * self._size
            elif len(bundle) == 1:
                ended += [(line, failed(task.command, reply)) for line, task in bundle]
            else:
                for suspect in bundle:  # Only the job that kills workers should fail.
                    self._send([suspect])
        return ended

    def _send(self, bundle: list[tuple[int, LineTask]]) -> None:
        tasks = [task for _, task in bundle]
        self._sent[self._cluster.submit(_perform_some, tasks)] = bundle


def _perform_some(tasks: Sequence[LineTask]) -> tuple[list[Done], float]:
    """If they prove long, the rest are left for other workers."""
    start, results = monotonic(), []
    for task in tasks:
        results.append(perform(task))
        if monotonic() - start > 2 * _SECONDS_PER_CALL:
            break
    return results, monotonic() - start


def check_paths(cluster: Cluster, calls: Iterable[ParsedLine]) -> None:
    """Only the first input in each folder is looked for."""
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    for call in calls:
        for read in filter(None, map(read_of, call.reads)):
            path = os.path.abspath(os.path.expanduser(read.path))
            if os.path.exists(path):
                inputs.setdefault(os.path.dirname(path), path)
        for path in (real_path(target.path) for target in call.targets):
            outputs.setdefault(os.path.dirname(path), path)
    cluster.check_inputs(inputs.values())
    paths = list(outputs.values())
    for start in range(0, len(paths), _FOLDERS_AT_ONCE):
        with Stagings() as stagings:
            markers = []
            for path in paths[start : start + _FOLDERS_AT_ONCE]:
                with suppress(OSError, MachineError):  # The line that writes there will say why.
                    markers.append(stagings.beside(path).marker)
            cluster.check_outputs(markers)
