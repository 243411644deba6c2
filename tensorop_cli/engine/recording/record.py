"""Running a chain of steps on placeholders, which gives its program."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.backends.host import CORES, HostBackend
from tensorop_cli.engine.backends.interface import Workspace
from tensorop_cli.engine.chain import Link, run_chain
from tensorop_cli.engine.executors.threads import Executor
from tensorop_cli.engine.overflow import overflow_warning
from tensorop_cli.engine.plan import Plan
from tensorop_cli.engine.recording.backend import RecordingBackend, RecordingExecutor, TileSize
from tensorop_cli.engine.run_work import Destination
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.engine.work import Work
from tensorop_cli.native.cpu.program import (
    FIRST_GIVEN,
    OWN,
    SHARED,
    NotRecordable,
    TileProgram,
    place_in,
)
from tensorop_cli.tensors.tensor import Tensor

# Ctrl-C waits for a program. Past these limits, Python between tiles also costs little.
_MOST_BYTES = 1 << 30
_MOST_TILES = 32 * CORES
_MOST_ARRAYS = 200
# With several tiles for each core, a thread that is held up leaves its later ones to the others.
_LARGE_TILES = TileSize(8 << 20, 4)
# For tiles that are copied or converted on the way, so that their buffers stay in cache.
_SMALL_TILES = TileSize(256 << 10, 16)
_MOST_BYTES_CACHED = 3 << 20


class RecordedChain(NamedTuple):
    program: TileProgram
    """It takes x, each step's side inputs, and the last step's outputs, which are dense."""
    runtime: Runtime
    """What recording it counted: plans, kernels and bytes."""


def record(
    links: Sequence[Link], inputs: Sequence[Mapping[str, Layout]], settings: Settings
) -> RecordedChain | None:
    """None unless compiled code can do all the work.

    `inputs` stand for each link's sides. Those of the first begin with x.
    """
    layouts = [each for group in (*inputs, links[-1].outputs) for each in group.values()]
    if settings.backend != "numpy" or len(layouts) > _MOST_ARRAYS:
        return None
    build = HostBackend(settings.kernel).kernel
    if build == "array" or any(link.work and link.work.code for link in links):
        return None
    if not all(0 < layout.nbytes <= _MOST_BYTES for layout in layouts):
        return None
    try:
        recorder = RecordingBackend(build, _LARGE_TILES, settings.memory)
        runtime = _run_on(recorder, links, inputs, settings)
        if recorder.scratch_bytes[OWN] > _MOST_BYTES_CACHED:
            recorder = RecordingBackend(build, _SMALL_TILES, settings.memory)
            runtime = _run_on(recorder, links, inputs, settings)
    except NotRecordable:
        return None
    threads = max(plan.workers for plan in runtime.plans)
    shared, own = recorder.scratch_bytes[SHARED], recorder.scratch_bytes[OWN]
    if runtime.warnings or shared + threads * own > settings.memory:
        return None
    stages = [tiles for tiles in recorder.stages if any(tiles)]
    return RecordedChain(TileProgram(stages, len(layouts), threads, shared, own), runtime)


def run_program(program: TileProgram | None, tensors: Sequence[Tensor], runtime: Runtime) -> bool:
    """False if workers must do the job."""
    overflowed = program and program.run([each.storage.address(each.layout) for each in tensors])
    runtime.warnings |= dict.fromkeys(map(overflow_warning, overflowed or ()))
    return overflowed is not None


def _run_on(
    recorder: RecordingBackend,
    links: Sequence[Link],
    inputs: Sequence[Mapping[str, Layout]],
    settings: Settings,
) -> Runtime:
    regions = count(FIRST_GIVEN)
    *sides, outputs = (
        {name: recorder.tensor_at(place_in(next(regions), 0), each) for name, each in group.items()}
        for group in (*inputs, links[-1].outputs)
    )
    x = sides[0].pop("x")
    links = [link._replace(sides=own) for link, own in zip(links, sides, strict=True)]
    with _RecordingRuntime(settings, recorder) as runtime:
        run_chain(x, links, {name: Destination.of(t) for name, t in outputs.items()}, runtime)
    return runtime


class _RecordingRuntime(Runtime):
    def __init__(self, settings: Settings, recorder: RecordingBackend) -> None:
        super().__init__(settings, in_memory=True)
        self.backend = self._recorder = recorder

    def executor(self, work: Work, plan: Plan, far_output: bool) -> Executor:
        if plan.tiles > _MOST_TILES:
            raise NotRecordable("there are too many tiles")
        return RecordingExecutor(self._recorder, work, plan.workers, far_output)

    def between_tiles(self) -> Workspace:
        return self._recorder.workspace(far_output=False)
