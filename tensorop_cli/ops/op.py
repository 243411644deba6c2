"""The one declaration of an op, which serves its command, chains, batches and its function."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType, result_float
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK, AnyLayout, Layout, PartialShape, Shape
from tensorop_cli.core.params import Param
from tensorop_cli.core.text import format_shape

if TYPE_CHECKING:
    from tensorop_cli.check.diagnosis.faults import OpCheck
    from tensorop_cli.engine.work import Work
    from tensorop_cli.ops.formulas.declaration import Applied, Formula
    from tensorop_cli.tensors.tensor import Tensor


class SideInput(NamedTuple):
    """A tensor given by a flag."""

    name: str
    help: str
    required: bool = False
    gives: str | None = None
    """The parameter that this tensor's values stand for, in place of being an operand."""
    on_request: bool = False
    """Giving it changes what the op computes, so a probe has it only when it is asked for."""
    non_negative: bool = False
    """A negative value is refused, before anything is computed."""


class Call(NamedTuple):
    """What inference starts from. A parameter with no value and no default is None."""

    inputs: Mapping[str, AnyLayout]
    params: Mapping[str, Any]
    like: str | None
    """The framework whose conventions to follow."""
    out_dtype: DType | None

    def note(self, change: str) -> str:
        return f"--like {self.like}: {change}"

    def result_dtype(self) -> DType:
        """The dtype of an arithmetic op's main output."""
        for name, layout in self.inputs.items():
            if layout.dtype.kind == "complex":
                raise InputError(
                    f"{name} is {layout.dtype}, and only the layout ops take complex numbers",
                    "Save its magnitudes, or its real and imaginary parts, as floats.",
                )
        return self.out_dtype or result_float(self.inputs["x"].dtype)

    def working_dtype(self) -> DType:
        """For a kernel that has one dtype: it holds every input, and the result is rounded once."""
        result, dtypes = self.result_dtype(), {each.dtype for each in self.inputs.values()}
        widens = result == FLOAT32 and all(each.is_float and each != FLOAT64 for each in dtypes)
        return result if widens or dtypes == {result} else FLOAT64


class Inference(NamedTuple):
    """An op has `view`, or else `work` with `check` or `applied`.

    None is used while a layout is unresolved.
    """

    outputs: Mapping[str, AnyLayout]
    params: Mapping[str, object]
    """As they took effect."""
    work: Callable[[], "Work"] | None = None
    check: Callable[[], "OpCheck"] | None = None
    view: Callable[[Layout], Layout | None] | None = None
    """The output as a view of an x with any strides, or None if those need a copy first."""
    is_view: bool | None = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    applied: "Applied | None" = None
    """The op's formula, with these shapes and parameters."""
    surveyed: Callable[[Mapping[str, "Tensor"]], "Inference"] | None = None
    """Reads the side inputs' values, to refuse them or to take what its work needs from them."""


class OpSample(NamedTuple):
    """A call with random values, for `backends --test` and the generic tests.

    Between them, an op's samples reach every loop of its kernels.
    """

    shape: Shape
    params: Mapping[str, object] = {}
    sides: Mapping[str, Shape] = {}
    dtypes: tuple[DType, ...] = FLOATS
    memory: int | None = None
    """A budget so small that a row is split between tiles."""
    scale: float = 1.0
    """Of the values of x."""
    indices: Mapping[str, int] = {}
    """The sides that hold whole numbers, each with the number that they are below."""


class Longer(NamedTuple):
    """The named tuple of a call that has more outputs, and the keywords that make such a call."""

    returns: Any
    keywords: tuple[str, ...]


class Op(NamedTuple):
    name: str
    summary: str
    example: str
    inputs: tuple[SideInput, ...]
    params: tuple[Param, ...]
    outputs: tuple[str, ...]
    infer: Callable[[Call], Inference]
    samples: tuple[OpSample, ...]
    returns: Any = None
    """The named tuple that its function returns, if it has several outputs."""
    forward: "Op | None" = None
    """The op of which it is the gradient, whose outputs it may be given."""
    main_input: str = "x"
    """What its main input is, for the user. With a `forward`, any but x is an output of that."""
    probe_shape: Shape = (8, 768)
    layout_only: bool = False
    """It moves values and computes none."""
    longer: Longer | None = None
    formula: "Formula | None" = None
    group: str = "Other ops"
    """Its heading in the help."""

    def result(self, outputs: Mapping[str, Any]) -> Any:
        """What its function returns."""
        if self.returns is None:
            return outputs[self.outputs[0]]
        is_longer = not outputs.keys() <= set(self.returns._fields)
        kind = self.longer.returns if self.longer and is_longer else self.returns
        return kind._make(map(outputs.get, kind._fields))

    @property
    def tuples(self) -> tuple[Any, ...]:
        """Each type that `result` may have."""
        return tuple(filter(None, (self.returns, self.longer and self.longer.returns)))

    @property
    def function_name(self) -> str:
        return self.name.replace("-", "_")


def check_any_rank_has(axis: int, flag: str) -> None:
    """All that can be said of an axis while the rank is unknown."""
    if not -MAX_RANK <= axis < MAX_RANK:
        raise InputError(f"{flag} {axis} is past the limit of {MAX_RANK} axes")


def positive_axis(axis: int, rank: int, flag: str) -> int:
    if -rank <= axis < rank:
        return axis % rank
    if rank == 0:
        raise InputError(
            f"{flag} {axis} is out of range: x is a scalar, with no axes",
            "Add an axis with a slice such as 'x.npy[None]'.",
        )
    raise InputError(
        f"{flag} {axis} is out of range for x of rank {rank}",
        f"Give an axis from {-rank} to {rank - 1}.",
    )


def agreed_shape(
    flag: str,
    given: PartialShape | None,
    wanted: PartialShape | None,
    what: str,
    hint: str | None = None,
) -> PartialShape | None:
    """All that two descriptions of one shape say between them."""
    if given is None or wanted is None:
        return wanted if given is None else given
    pairs = list(zip(given, wanted, strict=False))
    if len(given) != len(wanted) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise InputError(
            f"{flag} has shape {format_shape(given)}, but {what} is {format_shape(wanted)}",
            hint or f"Give a tensor of shape {format_shape(wanted)}.",
        )
    return tuple(a if b is None else b for a, b in pairs)
