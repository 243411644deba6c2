"""What the layout ops share: the target shape, and a view that may change dtype."""

from collections.abc import Callable, Mapping

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, Layout, PartialShape, dense_layout
from tensorop_cli.core.params import Param, sizes
from tensorop_cli.ops.op import Call, Inference, SideInput

TO = Param("to", sizes, "SHAPE", "The new shape.")
TO_FROM = SideInput("to_from", "A 1-D integer tensor that holds the new shape.", gives="to")


def target_shape(call: Call) -> PartialShape | None:
    """None when it comes from a tensor whose length is unknown."""
    target = call.params["to"]
    if target is None:
        raise InputError("no new shape was given", "Give --to SHAPE or --to-from REF.")
    return None if target is ... else tuple(target)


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
