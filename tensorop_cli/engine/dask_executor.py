"""Running one op's tiles on a cluster. The plan, the tiles and the merging are the usual ones.

Workers open the input files and write Zarr themselves. Any other tensor, such as a pipe, scratch
space or a file that allows one writer, stays with this process, and its tiles travel with the work.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from math import prod
from typing import Any, NamedTuple

from tensorop_cli.core.errors import MachineError, TensorOpError, as_error
from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.cluster import Cluster, Stamp, stamp_of
from tensorop_cli.engine.devices import open_backend
from tensorop_cli.engine.plan import BUDGET_SHARES, Plan
from tensorop_cli.engine.settings import Settings
from tensorop_cli.engine.tile import Result, Sweep, Task, Worker, operand_box
from tensorop_cli.store.deferred import DeferredStorage
from tensorop_cli.store.formats.zarr import ZarrStorage
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.tensor import HostArray, Storage, Tensor

# A call costs Dask some milliseconds, and a tile about one.
_MAX_TILES_PER_CALL = 32
_CALLS_PER_THREAD = 2
_PATIENCE_S = 0.2


class SharedInput(NamedTuple):
    """An input as any machine can open it."""

    ref: str
    path: str
    stamp: Stamp | None


class _Carried(Storage):
    """Stands in for a storage that a worker cannot reach, and holds the tiles of one call."""

    def __init__(self, tiles: dict[Layout, HostArray]) -> None:
        self.tiles = tiles

    def read(self, layout: Layout, out: HostArray) -> None:
        out[...] = self.tiles[layout]

    def write(self, layout: Layout, values: HostArray) -> None:
        self.tiles[layout] = values.copy()


class _Order(NamedTuple):
    settings: Settings
    sweep: Sweep
    """Its inputs lack those in `shared`."""
    shared: Mapping[str, tuple[SharedInput, Layout]]
    tasks: Sequence[Task]


class _Reply(NamedTuple):
    results: list[Result]
    written: dict[tuple[str, int], dict[Layout, HostArray]]


def shared_inputs(inputs: Iterable[Input]) -> dict[Storage, SharedInput]:
    """Those that are worth a worker's while to open: a member of an NPZ file is read whole."""
    shared = {}
    for each in inputs:
        if each.tensor is None or each.path is None:
            continue
        path, storage = os.path.join(os.getcwd(), each.path), each.tensor.storage
        is_private = path.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
        if not is_private and not isinstance(storage, DeferredStorage):
            ref = each.ref if each.ref.startswith(each.path) else os.path.expanduser(each.ref)
            shared[storage] = SharedInput(os.path.join(os.getcwd(), ref), path, stamp_of(path))
    return shared


class DaskExecutor:
    def __init__(
        self,
        cluster: Cluster,
        shared: Mapping[Storage, SharedInput],
        settings: Settings,
        plan: Plan,
    ) -> None:
        self.workers = min(cluster.threads, plan.tiles)
        self._cluster, self._shared, self._settings, self._plan = cluster, shared, settings, plan

    def run(self, sweep: Sweep, tasks: Iterable[Task], consume: Callable[[Result], None]) -> None:
        # What travels is in this process twice: as arrays, and pickled.
        room = self._settings.memory - self._settings.memory // BUDGET_SHARES
        tiles = max(1, room // (2 * self._travelling_bytes(sweep)))
        calls = min(tiles, _CALLS_PER_THREAD * self.workers)
        tickets: deque[str] = deque()
        replies: dict[str, Any] = {}

        def take_oldest() -> None:
            while tickets[0] not in replies:
                replies.update(self._cluster.collect(_PATIENCE_S))
            reply = replies.pop(tickets.popleft())
            if isinstance(reply, TensorOpError):
                raise reply
            for (name, index), written in reply.written.items():
                for layout, values in written.items():
                    sweep.outputs[name][index].storage.write(layout, values)
            for result in reply.results:
                consume(result)

        try:
            for group in _groups(tasks, calls, min(_MAX_TILES_PER_CALL, tiles // calls)):
                if len(tickets) == calls:
                    take_oldest()
                tickets.append(self._cluster.submit(_serve, self._order(sweep, group)))
            while tickets:
                take_oldest()
        finally:
            self._cluster.give_up()

    def _order(self, sweep: Sweep, tasks: Sequence[Task]) -> _Order:
        shared, inputs = {}, {}
        for name in sweep.step.reads:
            tensor = sweep.inputs[name]
            if tensor.storage in self._shared:
                shared[name] = self._shared[tensor.storage], tensor.layout
                continue
            shape = sweep.work.inputs[name].shape
            tiles = {tensor.tile(operand_box(shape, task.box)) for task in tasks}
            carried = _Carried({tile.layout: tile.load() for tile in tiles})
            inputs[name] = Tensor(carried, tensor.layout)
        outputs = {
            name: [each if _is_zarr(each) else Tensor(_Carried({}), each.layout) for each in all_]
            for name, all_ in sweep.outputs.items()
        }
        return _Order(self._settings, sweep._replace(inputs=inputs, outputs=outputs), shared, tasks)

    def _travelling_bytes(self, sweep: Sweep) -> int:
        """Of one tile, both ways."""
        work, step, tile = sweep.work, sweep.step, self._plan.tile
        inputs = [sweep.inputs[name] for name in step.reads]
        outputs = [each for name in step.writes for each in sweep.outputs.get(name, ())]
        layouts = [each.layout for each in inputs if each.storage not in self._shared]
        layouts += [each.layout for each in outputs if not _is_zarr(each)]
        parts = [(layout.shape, layout.dtype.itemsize) for layout in layouts]
        # Shares of sums, and partial statistics, are a few float64 arrays each.
        parts += [(work.outputs[name].shape, 16) for name in sweep.returned]
        if len(self._plan.passes) > 1 or step.merge is not None:
            parts.append((tuple(1 if a in work.reduced else n for a, n in enumerate(tile)), 64))
        return 1024 + sum(size * prod(map(min, shape, tile)) for shape, size in parts)


def _groups(tasks: Iterable[Task], calls: int, most: int) -> Iterator[list[Task]]:
    """Of `most` tasks each, or of fewer if there would not be enough groups to go round."""
    tasks = iter(tasks)
    first = list(islice(tasks, calls * most))
    size, tasks = -(-len(first) // calls), chain(first, tasks)
    while group := list(islice(tasks, size)):
        yield group


def _is_zarr(tensor: Tensor) -> bool:
    return isinstance(tensor.storage, ZarrStorage)


def _serve(order: _Order) -> _Reply | TensorOpError:
    """Runs on a worker. It keeps nothing between calls, so any call can be made again."""
    from distributed import get_worker

    try:
        with Reader(order.settings.memory) as reader:
            opened = {name: _reopen(reader, *each) for name, each in order.shared.items()}
            sweep = order.sweep._replace(inputs={**order.sweep.inputs, **opened})
            worker = Worker(open_backend(order.settings).lane(far_output=False))
            results = [worker.run(sweep, task) for task in order.tasks]
    except (TensorOpError, OSError, MemoryError) as failure:
        error = as_error(failure)
        return type(error)(f"on the worker {get_worker().address}: {error.message}", error.hint)
    written = {
        (name, index): tensor.storage.tiles
        for name, tensors in sweep.outputs.items()
        for index, tensor in enumerate(tensors)
        if isinstance(tensor.storage, _Carried)
    }
    return _Reply(results, written)


def _reopen(reader: Reader, shared: SharedInput, layout: Layout) -> Tensor:
    tensor = reader.open(shared.ref).tensor
    if tensor is None or stamp_of(shared.path) != shared.stamp:
        raise MachineError(f"{shared.path} is not the file that the job started with")
    return tensor.view(layout)
