"""The same elements in another shape: a view when the strides allow, else a copy."""

from math import prod

from tensorop_cli.core.errors import InputError, NoViewError
from tensorop_cli.core.explain import why_no_merge, why_no_view
from tensorop_cli.core.layout import Layout, PartialLayout, PartialShape, dense_layout
from tensorop_cli.core.params import Param, choice
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.views import certain_seams, reshaped
from tensorop_cli.ops.layout.inference import TO, TO_FROM, layout_inference, target_shape
from tensorop_cli.ops.op import Call, Inference, Op, OpSample


def _infer(call: Call) -> Inference:
    x, shape = call.inputs["x"], target_shape(call)
    notes: list[str] = []
    if shape is not None:
        shape = _completed(x.shape, _with_copied_sizes(call, shape, notes))
    y = dense_layout(x.dtype, shape)
    is_view: bool | None = True
    obstacle = None
    if x.contiguous:
        y = y._replace(offset=x.offset)
        notes.append("view: x is contiguous, so any shape of as many elements is a view")
    elif isinstance(x, Layout) and isinstance(y, Layout):
        if as_view := reshaped(x, y.shape):
            y = as_view
            notes.append("view: the strides let every axis that merges join the next")
        else:
            obstacle = why_no_view(x, y.shape)
    elif isinstance(x, PartialLayout) and shape and (seams := certain_seams(x, shape)):
        obstacle = why_no_merge(x, seams)
    else:
        y, is_view = PartialLayout(x.dtype, shape), None
        notes.append("view or copy: that depends on what is still unknown")

    if obstacle is not None:
        if call.params["copy"] == "never":
            raise NoViewError(
                f"no view of shape {format_shape(shape)} exists: {obstacle}",
                "Drop --copy never to allow the copy.",
            )
        is_view = False
        notes.append(f"copy: {obstacle}")
    if call.params["copy"] == "never" and call.out_dtype not in (None, x.dtype):
        raise NoViewError(
            f"no view exists: --out-dtype converts {x.dtype} to {call.out_dtype}",
            "Drop --copy never to allow the copy.",
        )

    def view(layout: Layout) -> Layout | None:
        assert isinstance(y, Layout)
        return reshaped(layout, y.shape)

    params = {"to": shape, "copy": call.params["copy"]}
    if call.like == "onnx":
        params["allowzero"] = call.params["allowzero"]
    return layout_inference(call, y, params, view, is_view, notes)


def _with_copied_sizes(call: Call, target: PartialShape, notes: list[str]) -> PartialShape:
    shape = call.inputs["x"].shape
    if 0 not in target or call.like != "onnx" or call.params["allowzero"]:
        return target
    if shape is not None and 0 in target[len(shape) :]:
        raise InputError(
            f"0 in --to {format_shape(target)} copies the size of an axis that x, "
            f"{format_shape(shape)}, does not have",
            "Give --allowzero if you mean a size of 0.",
        )
    notes.append(call.note("0 copies the size of x on that axis"))
    return tuple(
        size if size != 0 else shape[axis] if shape else None for axis, size in enumerate(target)
    )


def _completed(shape: PartialShape | None, target: PartialShape) -> PartialShape:
    """The target with its one open size worked out, if it can be, after checking the counts."""
    to = f"--to {format_shape(target)}"
    if any(size is not None and size < -1 for size in target):
        raise InputError(f"{to} has a negative size", "Only -1 has a meaning: whatever is left.")
    if target.count(-1) > 1:
        raise InputError(f"{to} has more than one -1", "Write all sizes out but one.")
    if -1 in target and 0 in target:
        raise InputError(f"{to} has -1 beside 0, so -1 could be any size", "Write the size out.")
    sizes = tuple(None if size == -1 else size for size in target)
    have = prod(size for size in shape or () if size is not None)
    want = prod(size for size in sizes if size is not None)
    have_all = have == 0 or (shape is not None and None not in shape)
    want_all = want == 0 or None not in sizes
    counts = (
        f"cannot reshape {format_shape(shape)} to {format_shape(target)}: x has "
        f"{'' if have_all else 'a multiple of '}{have:,} elements"
    )
    if want_all and (have != want if have_all else want % have):
        raise InputError(
            f"{counts}, but the target has {want:,}", "Use -1 for one size to work it out."
        )
    if want_all or not have_all:
        return sizes
    if have % want:
        raise InputError(f"{counts}, which {want:,} does not divide", "Change one of the sizes.")
    if sizes.count(None) > 1:
        return sizes
    return tuple(have // want if size is None else size for size in sizes)


RESHAPE = Op(
    name="reshape",
    summary="Change the shape; say if it is a view or a copy, and why.",
    example="'f32[1,32,12,64]:(24576,64,2048,1)' --to 1,32,768",
    inputs=(TO_FROM,),
    params=(
        TO._replace(help="The new shape; one size may be -1."),
        choice("copy", ("auto", "never"), "With never, exit 1 if no view exists.", "auto"),
        Param("allowzero", bool, "", "With --like onnx, read 0 as a size of 0.", False),
    ),
    outputs=("y",),
    infer=_infer,
    samples=(OpSample((4, 6, 5), {"to": (8, -1)}),),
    layout_only=True,
)
