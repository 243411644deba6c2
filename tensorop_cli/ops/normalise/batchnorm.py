"""Normalising each channel over all other axes, by its own statistics or by running ones."""

from math import prod
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, is_known
from tensorop_cli.core.params import Param, flag_of, number
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.ops.normalise.conventions import conventions
from tensorop_cli.ops.normalise.groupnorm import FORMAT, agreed_channels, channel_axis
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
    forward,
    sample_pair,
    with_shape_of_x,
)
from tensorop_cli.ops.normalise.recipe import Update
from tensorop_cli.ops.normalise.results import Gradients, Normalized, TrackedNormalized
from tensorop_cli.ops.normalise.units import Units
from tensorop_cli.ops.op import Call, Inference, Longer, Op, SideInput

_RUNNING = (
    SideInput("running_mean", "Each channel's running mean.", on_request=True),
    SideInput(
        "running_var", "Each channel's running variance.", on_request=True, non_negative=True
    ),
)


def _geometry(call: Call) -> Geometry:
    shape, notes = call.inputs["x"].shape, []
    running = [side.name for side in _RUNNING if side.name in call.inputs]
    if len(running) == 1:
        raise InputError(
            f"{flag_of(running[0])} was given alone",
            "Give --running-mean and --running-var together, or neither.",
        )
    is_vector = shape is not None and len(shape) == 1 and conventions(call).vector_is_one_channel
    if is_vector:
        notes.append(call.note("x is one channel"))
    axis = 1 if is_vector else channel_axis(call, "batchnorm")
    channels: PartialShape | None = (1 if is_vector else shape[axis] if shape else None,)
    for name in (*affine_inputs(call), *running):
        channels = agreed_channels(call, name, channels)
    assert channels is not None
    units, affine = None, {}
    if shape is not None:
        before, after = shape[:axis], shape[axis + 1 :]
        shape = shape if is_vector else before + channels + after
        if is_known(domain := (*before, *channels, 1, *after)):
            units = Units(domain, "P" * axis + "GD" + "S" * len(after))
            affine = dict.fromkeys(affine_inputs(call), units.channel_shape(domain))
    frozen = bool(running) and not call.params["training"]
    params = {"format": call.params["format"], "training": not frozen}
    return Geometry(shape, channels, units, affine, params, notes, [], frozen=frozen)


def _with_update(call: Call, geometry: Geometry) -> Geometry:
    like, momentum, units = conventions(call), call.params["momentum"], geometry.units
    if like.momentum_weighs_old:
        momentum = 0.9 if momentum is None else momentum
        kept, taken = momentum, 1 - momentum
        geometry.notes.append(call.note(f"the momentum, {momentum:g}, weighs the old value"))
    else:
        momentum = 0.1 if momentum is None else momentum
        kept, taken = 1 - momentum, momentum
    if like.running_variance_biased:
        geometry.notes.append(call.note("the running variance is biased"))
    update = Update(kept, taken, not like.running_variance_biased)
    if units and (count := prod(units.domain[axis] for axis in units.reduced)) <= update.unbiased:
        raise InputError(
            f"x is {format_shape(geometry.shape)}, and {plural(count, 'value')} in each channel "
            "cannot update a running variance",
            "Give a larger batch, or leave out --training.",
        )
    return geometry._replace(update=update, params={**geometry.params, "momentum": momentum})


def _infer(call: Call) -> Inference:
    geometry = _geometry(call)
    if "running_mean" in call.inputs and not geometry.frozen:
        geometry = _with_update(call, geometry)
    return forward(call, geometry, call.params["eps"])


def _infer_backward(call: Call) -> Inference:
    return backward(call, _geometry(with_shape_of_x(call)), call.params["eps"])


def _read_momentum(given: Any) -> float:
    value = number(given)
    if not 0 <= value <= 1:
        raise InputError(f"{value:g} is out of range", "Give a number from 0 to 1, as 0.1.")
    return value


_EVERY_SIDE = "weight bias running_mean running_var"
_SAMPLES, _BACKWARD_SAMPLES = zip(
    sample_pair((4, 6, 9, 7), 6, _EVERY_SIDE, {"training": True}),
    sample_pair((3, 4, 150), 4, _EVERY_SIDE),
    sample_pair((3, 5, 4, 20), 20, "weight bias", {"format": "nhwc"}),
    sample_pair((40, 19), 19, _EVERY_SIDE),
    sample_pair((3, 2, 700), 2, _EVERY_SIDE, {"training": True}, memory=128 << 10),
    strict=True,
)

BATCHNORM = Op(
    name="batchnorm",
    summary="Normalise each channel over all other axes, then scale and shift.\n"
    "It uses the running statistics if they are given without --training, else the batch's.",
    example="x.npy --weight w.npy --bias b.npy -o y.npy",
    inputs=(WEIGHT, BIAS, *_RUNNING),
    params=(
        EPS,
        FORMAT,
        Param(
            "training",
            bool,
            "",
            "Use the batch's statistics, and update running ones.",
            False,
            tries=(True, False),
        ),
        Param(
            "momentum",
            _read_momentum,
            "NUMBER",
            "The batch's share of an update. Default: 0.1.",
            tries=(0.1, 0.75, 1.0),
        ),
    ),
    outputs=("y", "mean", "rstd", "running_mean", "running_var"),
    infer=_infer,
    samples=_SAMPLES,
    probe_shape=(4, 8, 6, 6),
    returns=Normalized,
    longer=Longer(TrackedNormalized, ("running_mean", "running_var", "training")),
)

BATCHNORM_BACKWARD = Op(
    name="batchnorm-backward",
    summary="The gradients of batchnorm.\nIt gives dx, and with --weight also dweight and dbias.",
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, MEAN, RSTD, *_RUNNING),
    params=BATCHNORM.params,
    outputs=("dx", "dweight", "dbias"),
    infer=_infer_backward,
    samples=_BACKWARD_SAMPLES,
    forward=BATCHNORM,
    probe_shape=BATCHNORM.probe_shape,
    returns=Gradients,
)
