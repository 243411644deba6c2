"""An op on tensors in memory, prepared once for their layouts."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.backends.gpu_memory import GpuStorage
from tensorop_cli.engine.chain import Link, run_chain
from tensorop_cli.engine.recording.record import record, run_program
from tensorop_cli.engine.run_work import Destination, viewed
from tensorop_cli.engine.runtime import Runtime, resident_runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.engine.work import Work
from tensorop_cli.jobs.execution import link_of
from tensorop_cli.jobs.inference import infer_in_memory, needs_survey, surveyed
from tensorop_cli.jobs.op_result import Outcome
from tensorop_cli.native.cpu.program import TileProgram
from tensorop_cli.ops.step import Step
from tensorop_cli.store.reader import Input
from tensorop_cli.tensors.memory import empty_tensor
from tensorop_cli.tensors.tensor import Tensor

_Layouts = tuple[tuple[str, Layout], ...]


class PreparedJob:
    """`tensors` are x and then the side inputs. It keeps none of them.

    Where compiled code can do all the work, its calls are recorded as a program. Workers run any
    other job, and one whose values overflow in a kernel or need the array kernel.
    """

    def __init__(self, step: Step, tensors: Mapping[str, Tensor], settings: Settings) -> None:
        # Views that differ only in their offsets are one job.
        placed = {name: t.view(t.layout._replace(offset=0)) for name, t in tensors.items()}
        shapes = {s.name: tensors[s.name] for s in step.op.inputs if s.gives and s.name in tensors}
        inferred = infer_in_memory(step._replace(inputs={}), placed | shapes)
        self._inferred, self._settings = inferred._replace(sides={}), settings
        inference = inferred.inference
        self.outputs, self.warnings = link_of(inferred).outputs, inference.warnings
        self.is_reusable = not shapes
        """Whether it serves any tensors with these layouts."""
        self.surveys = needs_survey(inferred)
        """Whether `run` looks at the values of side inputs, which the program does not."""
        self.program: TileProgram | None = None
        if not (inference.is_view or inference.surveyed):
            layouts = tuple((name, tensor.layout) for name, tensor in placed.items())
            outputs = tuple(self.outputs.items())
            self.program = _program(inference.work, inference.view, layouts, outputs, settings)

    def run(self, tensors: Mapping[str, Tensor], into: Mapping[str, Tensor] = {}) -> Outcome:
        """`into` has dense tensors that take outputs, in place of new ones."""
        sides = {name: Input(name, t.layout, t, False, (), None) for name, t in tensors.items()}
        x, settings = tensors["x"], self._settings
        del sides["x"]
        inferred = surveyed(self._inferred._replace(sides=sides))
        inference = inferred.inference
        if inference.is_view and inference.view and (view := viewed(x, inference.view)):
            return Outcome(tensors=dict.fromkeys(self.outputs, view))
        # From the host, tiles stream through a GPU.
        resident = settings.backend == "numpy" or isinstance(x.storage, GpuStorage)
        with resident_runtime(settings) if resident else Runtime(settings) as runtime:
            empty = runtime.backend.empty if resident else empty_tensor
            outputs = {
                name: into.get(name) or empty(layout.dtype, layout.shape)
                for name, layout in self.outputs.items()
            }
            if not run_program(self.program, (*tensors.values(), *outputs.values()), runtime):
                destinations = {name: Destination.of(each) for name, each in outputs.items()}
                run_chain(x, [link_of(inferred)], destinations, runtime)
        warnings = [*runtime.backend.notices, *runtime.warnings]
        return Outcome(seconds=runtime.seconds, warnings=warnings, tensors=outputs)


@lru_cache(maxsize=256)
def _program(
    work: Callable[[], Work] | None,
    view: Callable[[Layout], Layout | None] | None,
    inputs: _Layouts,
    outputs: _Layouts,
    settings: Settings,
) -> TileProgram | None:
    link = Link(dict(outputs), {}, work and work(), view)
    recorded = record([link], [dict(inputs)], settings)
    return recorded and recorded.program
