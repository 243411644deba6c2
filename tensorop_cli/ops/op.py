"""The one declaration of an op, which serves its command, chains, batches and its function."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK, AnyLayout, Layout, dense_layout
from tensorop_cli.ops.conventions import Conventions
from tensorop_cli.ops.params import Param

if TYPE_CHECKING:
    from tensorop_cli.reductions.work import Work


class SideInput(NamedTuple):
    """A tensor given by a flag."""

    name: str
    help: str
    required: bool = False
    gives: str | None = None
    """The parameter that this tensor's values stand for, in place of being an operand."""


class Call(NamedTuple):
    """What inference starts from. A parameter with no value and no default is None."""

    inputs: Mapping[str, AnyLayout]
    params: Mapping[str, Any]
    like: Conventions
    out_dtype: DType | None

    def result_dtype(self) -> DType:
        """The dtype of an arithmetic op's main output."""
        for name, layout in self.inputs.items():
            if layout.dtype.kind == "complex":
                raise InputError(
                    f"{name} is {layout.dtype}, and only the layout ops take complex numbers",
                    "Save its magnitudes, or its real and imaginary parts, as floats.",
                )
        return self.out_dtype or as_float(self.inputs["x"].dtype)


class Inference(NamedTuple):
    """An op has either `work` or `view`. Neither may be called while a layout is unresolved."""

    outputs: Mapping[str, AnyLayout]
    params: Mapping[str, object]
    """As they took effect."""
    work: Callable[[], "Work"] | None = None
    view: Callable[[Layout], Layout | None] | None = None
    """The output as a view of an x with any strides, or None if those need a copy first."""
    is_view: bool | None = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Op(NamedTuple):
    name: str
    summary: str
    example: str
    inputs: tuple[SideInput, ...]
    params: tuple[Param, ...]
    outputs: tuple[str, ...]
    infer: Callable[[Call], Inference]
    layout_only: bool = False
    """It moves values and computes none."""


def as_float(dtype: DType) -> DType:
    return dtype if dtype.is_float else FLOAT64


def layout_inference(
    call: Call,
    y: AnyLayout,
    params: Mapping[str, object],
    view: Callable[[Layout], Layout | None],
    is_view: bool | None,
    notes: list[str],
) -> Inference:
    """The inference of a layout op, whose output is no view if it changes dtype."""
    if call.out_dtype not in (None, y.dtype):
        assert call.out_dtype is not None
        if y.dtype.kind == "complex":
            raise InputError(
                f"--out-dtype {call.out_dtype} would drop the imaginary part of x", "Leave it out."
            )
        notes = [note for note in notes if not note.startswith("view")]
        notes = [*notes, f"copy: --out-dtype converts {y.dtype} to {call.out_dtype}"]
        y, is_view = dense_layout(call.out_dtype, y.shape), False
    return Inference({"y": y}, params, view=view, is_view=is_view, notes=tuple(notes))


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
