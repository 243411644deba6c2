"""Layernorm over each sample's group of channels, with a weight and bias for each channel.

Instancenorm has a group for each channel.
"""

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, Shape, is_known
from tensorop_cli.core.params import Param, choice, flag_of, positive_integer
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.ops.normalise.conventions import conventions
from tensorop_cli.ops.normalise.inference import (
    BIAS,
    DY,
    EPS,
    MEAN,
    RSTD,
    WEIGHT,
    Geometry,
    affine_inputs,
    backward,
    fitted_by_count,
    forward,
    sample_pair,
    with_shape_of_x,
)
from tensorop_cli.ops.normalise.results import Gradients, Normalized
from tensorop_cli.ops.normalise.units import Units
from tensorop_cli.ops.op import Call, Inference, Op, agreed_shape

_DIVISORS_SUGGESTED_UP_TO = 64

FORMAT = choice("format", ("nchw", "nhwc"), "Whether the channels are axis 1 or the last.", "nchw")


def channel_axis(call: Call, op: str) -> int:
    shape = call.inputs["x"].shape
    if shape is not None and len(shape) < 2:
        raise InputError(
            f"{op} needs a sample axis and a channel axis, but x is {format_shape(shape)}",
            "Add an axis with a slice such as 'x.npy[None]'.",
        )
    return len(shape) - 1 if shape and call.params["format"] == "nhwc" else 1


def agreed_channels(call: Call, name: str, channels: PartialShape | None) -> PartialShape | None:
    hint = "Give one value for each channel; --format says which axis holds them."
    given = call.inputs[name].shape
    return agreed_shape(flag_of(name), given, channels, "the shape of the channels", hint)


def _geometry(call: Call) -> Geometry:
    """With no `groups` among the parameters, there is one for each channel."""
    like, shape, groups = conventions(call), call.inputs["x"].shape, call.params.get("groups")
    axis = channel_axis(call, "groupnorm" if groups else "instancenorm")
    channels: PartialShape | None = (shape[axis] if shape else None,)
    notes, warnings, per_group = [], [], set()
    _check_groups(call, channels)
    for name, given in affine_inputs(call).items():
        if like.affine_shape == "by count":
            new_notes, new_warnings = fitted_by_count(call, name, given, channels)
            notes += new_notes
            warnings += new_warnings
        elif (
            like.affine_shape == "broadcast" and groups and given == (groups,) and given != channels
        ):
            per_group.add(name)
            notes.append(call.note(f"{name} has one value for each group"))
        else:
            channels = agreed_channels(call, name, channels)
    _check_groups(call, channels)
    if like.group_rstd_holds_variance:
        notes.append(call.note("rstd holds the variance"))

    if shape is not None and channels is not None:
        shape = shape[:axis] + channels + shape[axis + 1 :]
    params = {name: call.params[name] for name in ("groups", "format") if name in call.params}
    groups = groups or (channels[0] if channels else None)
    units, affine = None, {}
    if is_known(shape):
        units = _units(shape, axis, groups or 0)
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
        params,
        notes,
        warnings,
        rstd_holds_variance=like.group_rstd_holds_variance,
    )


def _check_groups(call: Call, channels: PartialShape | None) -> None:
    groups, count = call.params.get("groups", 1), channels[0] if channels else None
    if count is None or count % groups == 0:
        return
    divisors = [n for n in range(1, _DIVISORS_SUGGESTED_UP_TO + 1) if count % n == 0]
    raise InputError(
        f"--groups {groups} does not divide the {count} channels of x, "
        f"{format_shape(call.inputs['x'].shape)} as {call.params['format'].upper()}",
        f"Use a divisor such as {format_list(divisors, 'or')}, or check --format.",
    )


def _units(shape: Shape, axis: int, groups: int) -> Units:
    domain = (*shape[:axis], groups, shape[axis] // max(groups, 1), *shape[axis + 1 :])
    return Units(domain, "N" + "P" * (axis - 1) + "GD" + "S" * (len(shape) - axis - 1))


def _infer(call: Call) -> Inference:
    return forward(call, _geometry(call), call.params["eps"])


def _infer_backward(call: Call) -> Inference:
    return backward(call, _geometry(with_shape_of_x(call)), call.params["eps"])


_SAMPLES, _BACKWARD_SAMPLES = zip(
    sample_pair((2, 12, 8, 8), 12, "weight bias", {"groups": 3}),
    sample_pair((2, 7, 5, 64), 64, "weight bias", {"groups": 8, "format": "nhwc"}),
    # One group that no GPU holds on chip.
    sample_pair((1, 2, 33_000), 2, "weight bias", {"groups": 1}, dtypes=(FLOAT32,)),
    strict=True,
)

GROUPNORM = Op(
    name="groupnorm",
    summary="Normalise groups of channels, then scale and shift.\n"
    "Each sample's group has one mean and rstd; each channel has one weight and bias.",
    example="x.npy --groups 32 --weight w.npy --bias b.npy -o y.npy",
    inputs=(WEIGHT, BIAS),
    params=(
        Param(
            "groups",
            positive_integer,
            "INT",
            "How many groups the channels form.",
            1,
            tries=(4, 1, 2, 32),
        ),
        EPS,
        FORMAT,
    ),
    outputs=("y", "mean", "rstd"),
    infer=_infer,
    samples=_SAMPLES,
    probe_shape=(2, 32, 8, 8),
    returns=Normalized,
)

GROUPNORM_BACKWARD = Op(
    name="groupnorm-backward",
    summary="The gradients of groupnorm.\nIt gives dx, and with --weight also dweight and dbias.",
    example="x.npy --dy dy.npy --groups 32 --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, MEAN, RSTD),
    params=GROUPNORM.params,
    outputs=("dx", "dweight", "dbias"),
    infer=_infer_backward,
    samples=_BACKWARD_SAMPLES,
    forward=GROUPNORM,
    probe_shape=(2, 32, 8, 8),
    returns=Gradients,
)

_INSTANCE_SAMPLES, _INSTANCE_BACKWARD_SAMPLES = zip(
    sample_pair((2, 6, 9, 7), 6, "weight bias"),
    sample_pair((2, 7, 5, 20), 20, "weight bias", {"format": "nhwc"}),
    strict=True,
)

INSTANCENORM = GROUPNORM._replace(
    name="instancenorm",
    summary="Normalise each channel of each sample, then scale and shift.\n"
    "It is groupnorm with a group for each channel.",
    example="x.npy --weight w.npy --bias b.npy -o y.npy",
    params=(EPS, FORMAT),
    samples=_INSTANCE_SAMPLES,
    probe_shape=(2, 8, 12, 12),
)

INSTANCENORM_BACKWARD = GROUPNORM_BACKWARD._replace(
    name="instancenorm-backward",
    summary=GROUPNORM_BACKWARD.summary.replace("groupnorm", "instancenorm"),
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    params=INSTANCENORM.params,
    samples=_INSTANCE_BACKWARD_SAMPLES,
    forward=INSTANCENORM,
    probe_shape=INSTANCENORM.probe_shape,
)
