"""Layernorm over each sample's group of channels, with a weight and bias for each channel."""

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, Shape, is_known
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.core.units import Units
from tensorop_cli.ops.normalising import (
    BIAS,
    DY,
    EPS,
    MEAN,
    RSTD,
    WEIGHT,
    Geometry,
    affine_inputs,
    agreed_shape,
    backward,
    fitted_by_count,
    forward,
    with_shape_of_dy,
)
from tensorop_cli.ops.op import Call, Inference, Op
from tensorop_cli.ops.params import Param, choice, positive_integer

_DIVISORS_SUGGESTED_UP_TO = 64


def _geometry(call: Call) -> Geometry:
    like, shape = call.like, call.inputs["x"].shape
    groups, channels_last = call.params["groups"], call.params["format"] == "nhwc"
    if shape is not None and len(shape) < 2:
        raise InputError(
            f"groupnorm needs a sample axis and a channel axis, but x is {format_shape(shape)}",
            "Add an axis with a slice such as 'x.npy[None]'.",
        )
    axis = len(shape) - 1 if shape and channels_last else 1
    channels: PartialShape | None = (shape[axis] if shape else None,)
    notes, warnings, per_group = [], [], set()
    _check_groups(call, channels)
    for name, given in affine_inputs(call).items():
        if like.affine_shape == "by count":
            new_notes, new_warnings = fitted_by_count(call, name, given, channels)
            notes += new_notes
            warnings += new_warnings
        elif like.affine_shape == "broadcast" and given == (groups,) and given != channels:
            per_group.add(name)
            notes.append(like.note(f"{name} has one value for each group"))
        else:
            hint = "Give one value for each channel; --format says which axis holds them."
            channels = agreed_shape(f"--{name}", given, channels, "the shape of the channels", hint)
    _check_groups(call, channels)
    if like.group_rstd_holds_variance:
        notes.append(like.note("rstd holds the variance"))

    if shape is not None and channels is not None:
        shape = shape[:axis] + channels + shape[axis + 1 :]
    units, affine = None, {}
    if is_known(shape):
        units = _units(shape, axis, groups)
        for name in affine_inputs(call):
            sizes = list(units.channel_shape(units.domain))
            if name in per_group:
                sizes[axis + 1] = 1
            affine[name] = tuple(sizes)
    return Geometry(
        shape,
        (shape[0] if shape else None, groups),
        units,
        affine,
        {"groups": groups, "format": call.params["format"]},
        notes,
        warnings,
        rstd_holds_variance=like.group_rstd_holds_variance,
    )


def _check_groups(call: Call, channels: PartialShape | None) -> None:
    groups, count = call.params["groups"], channels[0] if channels else None
    if count is None or count % groups == 0:
        return
    divisors = [n for n in range(1, _DIVISORS_SUGGESTED_UP_TO + 1) if count % n == 0]
    raise InputError(
        f"--groups {groups} does not divide the {count} channels of x, "
        f"{format_shape(call.inputs['x'].shape)} as {call.params['format'].upper()}",
        f"Use a divisor such as {format_list(divisors, 'or')}, or check --format.",
    )


def _units(shape: Shape, axis: int, groups: int) -> Units:
    domain = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    return Units(domain, "N" + "P" * (axis - 1) + "GD" + "S" * (len(shape) - axis - 1))


def _infer(call: Call) -> Inference:
    return forward(call, _geometry(call), call.params["eps"])


def _infer_backward(call: Call) -> Inference:
    return backward(call, _geometry(with_shape_of_dy(call)), call.params["eps"])


GROUPNORM = Op(
    name="groupnorm",
    summary="Normalise groups of channels, then scale and shift.\n"
    "Each sample's group has one mean and rstd; each channel has one weight and bias.",
    example="x.npy --groups 32 --weight w.npy --bias b.npy -o y.npy",
    inputs=(WEIGHT, BIAS),
    params=(
        Param("groups", positive_integer, "INT", "How many groups the channels form.", 1),
        EPS,
        choice("format", ("nchw", "nhwc"), "Whether the channels are axis 1 or the last.", "nchw"),
    ),
    outputs=("y", "mean", "rstd"),
    infer=_infer,
)

GROUPNORM_BACKWARD = Op(
    name="groupnorm-backward",
    summary="The gradients of groupnorm.\nIt gives dx, and with --weight also dweight and dbias.",
    example="x.npy --dy dy.npy --groups 32 --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, MEAN, RSTD),
    params=GROUPNORM.params,
    outputs=("dx", "dweight", "dbias"),
    infer=_infer_backward,
)
