"""Opening an op job's inputs, and inferring each step from their headers alone."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import TensorOpError
from tensorop_cli.core.layout import AnyLayout, PartialShape, check_limits
from tensorop_cli.jobs.job import OpJob, open_source, with_values
from tensorop_cli.ops import OPS
from tensorop_cli.ops.op import Inference
from tensorop_cli.ops.step import Step, shape_tensor_length
from tensorop_cli.store.reader import Input, Reader

if TYPE_CHECKING:
    from tensorop_cli.tensors.tensor import Tensor


class InferredStep(NamedTuple):
    step: Step
    sides: Mapping[str, Input]
    inference: Inference

    @property
    def params(self) -> dict[str, object]:
        """As they took effect."""
        step = self.step
        optional = {"like": step.like, "out_dtype": step.out_dtype and step.out_dtype.name}
        return {**self.inference.params, **{key: each for key, each in optional.items() if each}}


def open_inputs(job: OpJob, reader: Reader) -> tuple[Input, list[dict[str, Input]]]:
    """x, and the side inputs of each step."""
    x, sides = open_source(job.x, "x", reader), []
    try:
        for step in job.steps:
            sides.append({name: open_source(s, name, reader) for name, s in step.inputs.items()})
    except TensorOpError as error:
        raise _in_step(job, len(sides), error) from None
    return x, sides


def infer_steps(job: OpJob, x: Input, sides: Sequence[Mapping[str, Input]]) -> list[InferredStep]:
    layout, steps = x.layout, []
    try:
        for step, own in zip(job.steps, sides, strict=True):
            steps.append(infer_step(step, layout, own))
            layout = next(iter(steps[-1].inference.outputs.values()))
    except TensorOpError as error:
        raise _in_step(job, len(steps), error) from None
    return steps


def infer_step(step: Step, x: AnyLayout, sides: Mapping[str, Input]) -> InferredStep:
    operands, shapes = [("x", x)], []
    for side in step.op.inputs:
        if side.name in sides and side.gives:
            shapes.append((side.gives, _read_shape(side.name, sides[side.name])))
        elif side.name in sides:
            operands.append((side.name, sides[side.name].layout))
    given = tuple(step.params.items()), tuple(operands), tuple(shapes), repr(step.params)
    return InferredStep(step, sides, _inferred(step.op.name, step.like, step.out_dtype, *given))


def infer_in_memory(step: Step, tensors: "Mapping[str, Tensor]") -> InferredStep:
    """`tensors` are x and the side inputs."""
    sides = {name: Input(name, t.layout, t, False, (), None) for name, t in tensors.items()}
    return infer_step(step, sides.pop("x").layout, sides)


def surveyed(each: InferredStep) -> InferredStep:
    """Refuses side inputs for their values, which inference does not read."""
    _, sides, inference = each
    for name in _non_negative(each):
        from tensorop_cli.ops.survey import Survey

        hint = f"See that {sides[name].ref} is the right tensor, read as the right dtype."
        Survey({name: with_values(sides[name])}).refuse(
            name, lambda values: values < 0, "cannot be negative", hint
        )
    if inference.surveyed is None:
        return each
    tensors = {name: with_values(side) for name, side in sides.items()}
    return each._replace(inference=inference.surveyed(tensors))


def needs_survey(each: InferredStep) -> bool:
    return bool(each.inference.surveyed or _non_negative(each))


def _non_negative(each: InferredStep) -> list[str]:
    return [s.name for s in each.step.op.inputs if s.non_negative and s.name in each.sides]


@lru_cache(maxsize=256)
def _inferred(
    name: str,
    like: str | None,
    out_dtype: DType | None,
    params: tuple[tuple[str, object], ...],
    operands: tuple[tuple[str, AnyLayout], ...],
    shapes: tuple[tuple[str, PartialShape | None], ...],
    _as_written: str,
) -> Inference:
    """Cached with its work, because a loop or a batch makes the same call over and over.

    The parameters come as text too, which tells 0.0 from -0.0.
    """
    for _, layout in operands:
        check_limits(layout.dtype, layout.shape)
    step = Step(OPS[name], {}, dict(params), like, out_dtype)
    inference = step.infer(dict(operands), dict(shapes))
    return inference._replace(work=inference.work and cache(inference.work))


def _read_shape(name: str, source: Input) -> PartialShape | None:
    length = shape_tensor_length(name, source.layout)
    if source.tensor is not None:
        return tuple(source.tensor.load().tolist())
    return None if length is None else (None,) * length


def _in_step(job: OpJob, index: int, error: TensorOpError) -> TensorOpError:
    if not job.is_chain:
        return error
    place = f"step {index + 1} ({job.steps[index].op.name})"
    return type(error)(f"{place}: {error.message}", error.hint)
