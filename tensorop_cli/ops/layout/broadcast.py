"""Stretching axes of size 1, and adding leading ones, with stride 0."""

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.explain import aligned_shapes
from tensorop_cli.core.layout import AnyLayout, Layout, PartialLayout, PartialShape, strided_layout
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.views import broadcast_to
from tensorop_cli.ops.layout.inference import TO, TO_FROM, layout_inference, target_shape
from tensorop_cli.ops.op import Call, Inference, Op, OpSample


def _infer(call: Call) -> Inference:
    x, target = call.inputs["x"], target_shape(call)
    notes: list[str] = []
    y: AnyLayout = PartialLayout(x.dtype, None)
    if target is not None:
        target = _without_minus_ones(call, target, notes)
        if x.shape is not None:
            y = _stretched(call, x.shape, _widened(call, x.shape, target, notes))
        elif call.like != "onnx":
            y = strided_layout(x.dtype, target, None)

    def view(layout: Layout) -> Layout:
        assert isinstance(y, Layout)
        return broadcast_to(layout, y.shape)

    return layout_inference(call, y, {"to": y.shape}, view, True, notes)


def _without_minus_ones(call: Call, target: PartialShape, notes: list[str]) -> PartialShape:
    shape, sizes = call.inputs["x"].shape, list(target)
    for axis, size in enumerate(target, -len(target)):
        if size is None or size >= 0:
            continue
        if size != -1 or call.like != "torch":
            raise InputError(
                f"--to {format_shape(target)} has a negative size",
                "Write each size out; with --like torch, -1 keeps an axis as it is.",
            )
        if shape is not None and axis < -len(shape):
            raise InputError(
                f"-1 in --to {format_shape(target)} stands for an axis that x, "
                f"{format_shape(shape)}, does not have",
                "Write the size of each new axis out.",
            )
        sizes[axis] = None if shape is None else shape[axis]
    if -1 in target:
        notes.append(call.note("-1 keeps an axis as it is"))
    return tuple(sizes)


def _widened(
    call: Call, shape: PartialShape, target: PartialShape, notes: list[str]
) -> PartialShape:
    """The target, stretched to x as ONNX's broadcasting goes both ways."""
    if call.like != "onnx":
        return target
    sizes = list((1,) * (len(shape) - len(target)) + target)
    for axis, size in enumerate(shape, -len(shape)):
        if sizes[axis] == 1:
            sizes[axis] = size
    if tuple(sizes) != target:
        notes.append(call.note(f"the target is broadcast too, to {format_shape(sizes)}"))
    return tuple(sizes)


def _stretched(call: Call, shape: PartialShape, target: PartialShape) -> AnyLayout:
    x = call.inputs["x"]
    problem = f"cannot broadcast {format_shape(shape)} to {format_shape(target)}"
    if len(target) < len(shape):
        lost = list(range(-len(shape), -len(target)))
        raise InputError(
            f"{problem}: the target has fewer axes\n{aligned_shapes(shape, target, lost)}",
            "Broadcasting only adds axes; use reshape to drop one.",
        )
    sizes, strides = list(target), list[int | None]([0] * len(target))
    clashes = []
    for axis, size in enumerate(shape, -len(shape)):
        if size not in (None, 1):
            if target[axis] not in (None, size):
                clashes.append(axis)
            sizes[axis] = size
        if size is None and target[axis] != 1:
            strides[axis] = None
        elif size != 1 or target[axis] == 1:
            strides[axis] = x.strides[axis] if x.strides else None
    if clashes:
        axis = clashes[-1]
        raise InputError(
            f"{problem}: axis {len(shape) + axis} of x has size {shape[axis]}, which is neither 1 "
            f"nor {target[axis]}\n{aligned_shapes(shape, target, clashes)}",
            "Shapes are aligned on the right, and only an axis of size 1 can stretch.",
        )
    return strided_layout(x.dtype, tuple(sizes), tuple(strides), x.offset)


BROADCAST = Op(
    name="broadcast",
    summary="Stretch axes of size 1 to a larger shape, as a view.",
    example="bias.npy --to 8,128,768 -o wide.npy",
    inputs=(TO_FROM,),
    params=(TO,),
    outputs=("y",),
    infer=_infer,
    samples=(OpSample((3, 1, 5), {"to": (2, 3, 4, 5)}),),
    layout_only=True,
)
