"""Reordering axes, which is always a view."""

from functools import partial

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, strided_layout
from tensorop_cli.core.params import Param, integers
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.views import permuted
from tensorop_cli.ops.layout.inference import layout_inference
from tensorop_cli.ops.op import Call, Inference, Op, OpSample, positive_axis


def _infer(call: Call) -> Inference:
    x, given = call.inputs["x"], call.params["dims"]
    notes = []
    if given is None and call.like == "onnx":
        notes.append(call.note("the axes are reversed"))
        if x.shape is None:
            return layout_inference(call, x, {"dims": None}, lambda _: None, True, notes)
        given = tuple(reversed(range(len(x.shape))))
    if given is None:
        raise InputError("no order was given", "Give --dims, as in --dims 0,2,1.")
    unknown: PartialShape = (None,) * len(given)
    shape = unknown if x.shape is None else x.shape
    dims = tuple(positive_axis(dim, len(shape), "--dims") for dim in given)
    if sorted(dims) != list(range(len(shape))):
        raise InputError(
            f"--dims {format_shape(given)} is not an order of the {len(shape)} axes of x, "
            f"{format_shape(shape)}",
            "Name each axis exactly once.",
        )
    strides = x.strides or unknown
    y = strided_layout(
        x.dtype, tuple(shape[dim] for dim in dims), tuple(strides[dim] for dim in dims), x.offset
    )
    if list(dims) == sorted(dims) and x.shape is not None:
        y = x
    return layout_inference(call, y, {"dims": dims}, partial(permuted, dims=dims), True, notes)


PERMUTE = Op(
    name="permute",
    summary="Reorder the axes, as a view.",
    example="nchw.npy --dims 0,2,3,1 -o nhwc.npy",
    inputs=(),
    params=(Param("dims", integers, "AXES", "For each new axis, the axis of x that it is."),),
    outputs=("y",),
    infer=_infer,
    samples=(OpSample((4, 6, 5), {"dims": (2, 0, 1)}),),
    layout_only=True,
)
