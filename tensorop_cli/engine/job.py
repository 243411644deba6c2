"""A command's worth of work, and its inference from headers alone. This imports no NumPy."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.layout import AnyLayout, PartialShape
from tensorop_cli.engine.settings import Settings
from tensorop_cli.ops.op import Inference
from tensorop_cli.ops.step import Step, shape_tensor_length
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.targets import Target, resolve_targets


class Job(NamedTuple):
    command: str
    x: str
    steps: tuple[Step, ...]
    settings: Settings
    outputs: tuple[str, ...] = ()
    force: bool = False
    in_place: bool = False
    compress: str | None = None
    dry_run: bool = False
    repeat: int | None = None


class InferredStep(NamedTuple):
    step: Step
    sides: Mapping[str, Input]
    inference: Inference


class Inferred(NamedTuple):
    """A job whose inputs are open and whose checks have passed."""

    job: Job
    x: Input
    steps: tuple[InferredStep, ...]
    targets: tuple[Target, ...]

    @property
    def inputs(self) -> list[Input]:
        return [self.x, *(side for step in self.steps for side in step.sides.values())]

    @property
    def has_data(self) -> bool:
        return all(each.tensor is not None for each in self.inputs)

    @property
    def outputs(self) -> Mapping[str, AnyLayout]:
        return self.steps[-1].inference.outputs


class Outcome(NamedTuple):
    """What running a job, or planning to, found out."""

    kernel: str | None
    plans: list[dict[str, object]]
    timing: dict[str, object]
    warnings: list[str]
    cluster: dict[str, object] | None = None


def infer_job(job: Job, reader: Reader) -> Inferred:
    if job.repeat and job.settings.scheduler is not None:
        raise InputError(
            "--repeat times a kernel in this machine's memory", "Leave out --scheduler."
        )
    x = reader.open(job.x)
    layout, steps = x.layout, []
    for number, step in enumerate(job.steps, 1):
        try:
            steps.append(_infer_step(step, layout, reader))
        except TensorOpError as error:
            if job.command == step.op.name:
                raise
            place = f"step {number} ({step.op.name})"
            raise type(error)(f"{place}: {error.message}", error.hint) from None
        layout = next(iter(steps[-1].inference.outputs.values()))
    targets = resolve_targets(job.outputs, list(steps[-1].inference.outputs))
    inferred = Inferred(job, x, tuple(steps), tuple(targets))
    if not inferred.has_data and not job.dry_run and (targets or job.repeat):
        empty = next(each.ref for each in inferred.inputs if each.tensor is None)
        raise InputError(
            f"{empty} is a layout with no data, so there is nothing to "
            f"{'write' if targets else 'time'}",
            f"Name a file, or leave out {'--output' if targets else '--repeat'}.",
        )
    return inferred


def _infer_step(step: Step, x: AnyLayout, reader: Reader) -> InferredStep:
    sides = {name: reader.open(ref) for name, ref in step.inputs.items()}
    operands, shapes = {"x": x}, {}
    for side in step.op.inputs:
        if side.name in sides and side.gives:
            shapes[side.gives] = _read_shape(side.name, sides[side.name])
        elif side.name in sides:
            operands[side.name] = sides[side.name].layout
    return InferredStep(step, sides, step.infer(operands, shapes))


def _read_shape(name: str, source: Input) -> PartialShape | None:
    length = shape_tensor_length(name, source.layout)
    if source.tensor is not None:
        return tuple(source.tensor.load().tolist())
    return None if length is None else (None,) * length
