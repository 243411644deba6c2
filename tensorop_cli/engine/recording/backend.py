"""A backend and an executor that write down each call of the compiled core, and make none."""

from collections.abc import Callable, Iterable
from ctypes import Structure
from math import prod
from typing import Any, NamedTuple

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.engine.backends.host import CORES, HostBackend, HostWorkspace
from tensorop_cli.engine.recording.placeholders import Placeholder, PlaceholderStorage
from tensorop_cli.engine.work import Work
from tensorop_cli.engine.worker import BoundPass, TileResult, TileTask, Worker
from tensorop_cli.native.aligned import CACHE_LINE
from tensorop_cli.native.cpu.device import CpuDevice, ordinary_range
from tensorop_cli.native.cpu.program import OWN, SHARED, NotRecordable, Words, place_in, words_of
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.tensors.tensor import Tensor

# A smaller tile is done before another thread could start on it.
_LEAST_TILE_BYTES = 128 << 10


class TileSize(NamedTuple):
    """Each core gets a tile for every so many bytes of its share, up to a limit."""

    bytes: int
    most_a_core: int


class RecordingBackend(HostBackend):
    """Calls that are made between tiles go into stages of one tile."""

    def __init__(self, build: str, size: TileSize, budget: int) -> None:
        super().__init__(build)
        self._size, self._budget = size, budget
        self.stages: list[list[Words]] = [[[]]]
        self.scratch_bytes = {OWN: 0, SHARED: CACHE_LINE}  # The flags come first.
        self._used = dict(self.scratch_bytes)
        self._region = SHARED

    def tile_elements(self, elements: int, itemsize: int, in_memory: bool) -> int:
        nbytes = elements * itemsize
        each = min(self._size.most_a_core, 1 + nbytes // (CORES * self._size.bytes))
        return -(-elements // max(1, min(CORES * each, nbytes // _LEAST_TILE_BYTES)))

    def workspace(self, far_output: bool) -> HostWorkspace:
        return _Workspace(self, far_output)

    def empty(self, dtype: DType, shape: Shape) -> Tensor:
        return self.tensor_at(self.scratch(shape, dtype).ctypes.data, Layout.dense(dtype, shape))

    def tensor_at(self, start: int, layout: Layout) -> Tensor:
        return Tensor(PlaceholderStorage(_Device(self), start), layout._replace(offset=0))

    def scratch(self, shape: Shape, dtype: DType, region: int | None = None) -> Placeholder:
        """Within a tile, it lasts as long as the tile does."""
        region = region or self._region
        start = place_in(region, self._used[region])
        self._used[region] += -(-prod(shape) * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        self.scratch_bytes[region] = max(self.scratch_bytes[region], self._used[region])
        if sum(self.scratch_bytes.values()) > self._budget:
            raise NotRecordable("the scratch space is past the budget")
        return Placeholder(_Device(self), start, Layout.dense(dtype, shape))

    def record_stage(
        self, tasks: Iterable[TileTask], run: Callable[[TileTask], TileResult]
    ) -> list[TileResult]:
        results, self._region = [], OWN
        self.stages.append([])
        for task in tasks:
            self.stages[-1].append([])
            self._used[OWN] = 0
            results.append(run(task))
        self.stages.append([[]])
        self._region = SHARED
        return results


class RecordingExecutor:
    def __init__(
        self, recorder: RecordingBackend, work: Work, workers: int, far_output: bool
    ) -> None:
        self.workers = workers
        self._recorder, self._work, self._far_output = recorder, work, far_output

    def run(
        self, bound: BoundPass, tasks: Iterable[TileTask], consume: Callable[[TileResult], None]
    ) -> None:
        def run_tile(task: TileTask) -> TileResult:
            # Any thread may get any tile, so none can use what an earlier one loaded.
            return Worker(self._recorder.workspace(self._far_output), self._work).run(bound, task)

        for result in self._recorder.record_stage(tasks, run_tile):
            consume(result)


class _Device(CpuDevice):
    def __init__(self, recorder: RecordingBackend, streaming: bool = False) -> None:
        super().__init__(recorder.kernel, streaming)
        self._recorder = recorder

    def call(self, name: str, arguments: Structure) -> None:
        self._recorder.stages[-1][-1] += words_of(self.name, name, arguments)

    def empty(self, shape: Shape, dtype: DType) -> Placeholder:
        return self._recorder.scratch(shape, dtype)

    def overflow_flag(self, dtype: DType) -> int:
        return place_in(SHARED, TYPE_CODES[dtype])

    def is_ordinary(self, values: Array) -> bool:
        self.call("require_ordinary", ordinary_range(values))
        return True


class _Workspace(HostWorkspace):
    may_wait = False

    def __init__(self, recorder: RecordingBackend, far_output: bool) -> None:
        super().__init__(_Device(recorder, far_output))
        self._recorder = recorder

    def buffer(self, role: str, shape: Shape, dtype: DType) -> Any:
        return self._recorder.scratch(shape, dtype)

    def resident(self, tensor: Tensor) -> Any:
        return tensor.storage.resident(tensor.layout)

    def to_host(self, values: Any) -> Any:
        shared = self._recorder.scratch(values.shape, values.layout.dtype, SHARED)
        return values.copy_to(shared)
