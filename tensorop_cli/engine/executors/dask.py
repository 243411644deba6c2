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
from tensorop_cli.core.layout import Layout, box_shape, whole_box
from tensorop_cli.engine.backends.choice import open_backend
from tensorop_cli.engine.executors.cluster import Cluster, Stamp, stamp_of
from tensorop_cli.engine.plan import BUDGET_SHARES, Plan
from tensorop_cli.engine.settings import Settings
from tensorop_cli.engine.worker import BoundPass, TileResult, TileTask, Worker
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.tensors.deferred import DeferredStorage
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

# A call costs Dask some milliseconds, and a tile about one.
_MAX_TILES_PER_CALL = 32
_CALLS_PER_THREAD = 2
_PATIENCE_S = 0.2


class SharedInput(NamedTuple):
    """An input as any machine can open it."""

    ref: str
    path: str
    stamp: Stamp | None


class _SentTiles(Storage):
    """Stands in for a storage that a worker cannot reach, and holds the tiles of one call."""

    def __init__(self, tiles: dict[Layout, HostArray]) -> None:
        self.tiles = tiles

    def read(self, layout: Layout, out: HostArray) -> None:
        out[...] = self.tiles[layout]

    def write(self, layout: Layout, values: HostArray) -> None:
        self.tiles[layout] = values.copy()


class _Request(NamedTuple):
    settings: Settings
    bound: BoundPass
    """Its inputs lack those in `shared`."""
    shared: Mapping[str, tuple[SharedInput, Layout]]
    tasks: Sequence[TileTask]


class _Reply(NamedTuple):
    results: list[TileResult]
    written: dict[tuple[str, int], dict[Layout, HostArray]]


def shared_inputs(inputs: Iterable[Input]) -> dict[Storage, SharedInput]:
    """Those that a worker should open itself: a member of an NPZ file is read whole."""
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

    def run(
        self, bound: BoundPass, tasks: Iterable[TileTask], consume: Callable[[TileResult], None]
    ) -> None:
        # What travels is in this process twice: as arrays, and pickled.
        room = self._settings.memory - self._settings.memory // BUDGET_SHARES
        tiles = max(1, room // (2 * self._sent_bytes(bound)))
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
                    bound.outputs[name][index].storage.write(layout, values)
            for result in reply.results:
                consume(result)

        try:
            for group in _groups(tasks, calls, min(_MAX_TILES_PER_CALL, tiles // calls)):
                if len(tickets) == calls:
                    take_oldest()
                tickets.append(self._cluster.submit(_serve, self._request(bound, group)))
            while tickets:
                take_oldest()
        finally:
            self._cluster.give_up()

    def _request(self, bound: BoundPass, tasks: Sequence[TileTask]) -> _Request:
        shared, inputs = {}, {}
        for name in bound.step.reads:
            tensor = bound.inputs[name]
            if tensor.storage in self._shared:
                shared[name] = self._shared[tensor.storage], tensor.layout
                continue
            operand = bound.work.inputs[name]
            tiles = {tensor.tile(operand.box(task.box)) for task in tasks}
            sent = _SentTiles({tile.layout: tile.load() for tile in tiles})
            inputs[name] = Tensor(sent, tensor.layout)
        outputs = {
            name: [
                each if _is_shared(each) else Tensor(_SentTiles({}), each.layout) for each in all_
            ]
            for name, all_ in bound.outputs.items()
        }
        return _Request(
            self._settings, bound._replace(inputs=inputs, outputs=outputs), shared, tasks
        )

    def _sent_bytes(self, bound: BoundPass) -> int:
        """Of one tile, both ways."""
        work, step, tile = bound.work, bound.step, self._plan.tile
        parts = [
            (work.inputs[name], bound.inputs[name].layout.dtype.itemsize)
            for name in step.reads
            if bound.inputs[name].storage not in self._shared
        ]
        parts += [
            (work.outputs[name], each.layout.dtype.itemsize)
            for name in step.writes
            for each in bound.outputs.get(name, ())
            if not _is_shared(each)
        ]
        # Shares of sums, and partial statistics, are a few float64 arrays each.
        parts += [(work.outputs[name], 16) for name in bound.returned]
        total = sum(size * prod(box_shape(each.box(whole_box(tile)))) for each, size in parts)
        if len(self._plan.passes) > 1 or step.merge is not None:
            total += 64 * prod(n for axis, n in enumerate(tile) if axis not in work.reduced)
        return 1024 + total


def _groups(tasks: Iterable[TileTask], calls: int, most: int) -> Iterator[list[TileTask]]:
    """Of `most` tasks each, or of fewer if there would not be enough groups to go round."""
    tasks = iter(tasks)
    first = list(islice(tasks, calls * most))
    size, tasks = -(-len(first) // calls), chain(first, tasks)
    while group := list(islice(tasks, size)):
        yield group


def _is_shared(tensor: Tensor) -> bool:
    return tensor.storage.has_many_writers


def _serve(request: _Request) -> _Reply | TensorOpError:
    """Runs on a worker. It keeps nothing between calls, so any call can be made again."""
    from distributed import get_worker

    try:
        with Reader(request.settings.memory) as reader:
            opened = {name: _reopen(reader, *each) for name, each in request.shared.items()}
            bound = request.bound._replace(inputs={**request.bound.inputs, **opened})
            worker = Worker(open_backend(request.settings).workspace(far_output=False), bound.work)
            results = [worker.run(bound, task) for task in request.tasks]
    except (TensorOpError, OSError, MemoryError) as failure:
        error = as_error(failure)
        return type(error)(f"on the worker {get_worker().address}: {error.message}", error.hint)
    written = {
        (name, index): tensor.storage.tiles
        for name, tensors in bound.outputs.items()
        for index, tensor in enumerate(tensors)
        if isinstance(tensor.storage, _SentTiles)
    }
    return _Reply(results, written)


def _reopen(reader: Reader, shared: SharedInput, layout: Layout) -> Tensor:
    tensor = reader.open(shared.ref).tensor
    if tensor is None or stamp_of(shared.path) != shared.stamp:
        raise MachineError(f"{shared.path} is not the file that the job started with")
    return tensor.view(layout)
