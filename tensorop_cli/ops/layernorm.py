"""`(x - mean) * rstd * weight + bias` over the last axes."""

from tensorop_cli.ops.normalising import (
    BIAS,
    DY,
    EPS,
    MEAN,
    RSTD,
    WEIGHT,
    backward,
    forward,
    with_shape_of_dy,
)
from tensorop_cli.ops.op import Call, Inference, Op
from tensorop_cli.ops.trailing_axes import AXIS, NORMALIZED_SHAPE, trailing_geometry


def _infer(call: Call) -> Inference:
    return forward(call, trailing_geometry(call), call.params["eps"])


def _infer_backward(call: Call) -> Inference:
    return backward(call, trailing_geometry(with_shape_of_dy(call)), call.params["eps"])


LAYERNORM = Op(
    name="layernorm",
    summary="Normalise over the last axes, then scale and shift.\n"
    "y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps).",
    example="x.npy --weight w.npy --bias b.npy -o y.npy",
    inputs=(WEIGHT, BIAS),
    params=(EPS, AXIS, NORMALIZED_SHAPE),
    outputs=("y", "mean", "rstd"),
    infer=_infer,
)

LAYERNORM_BACKWARD = Op(
    name="layernorm-backward",
    summary="The gradients of layernorm.\nIt gives dx, and with --weight also dweight and dbias.",
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, MEAN, RSTD),
    params=LAYERNORM.params,
    outputs=("dx", "dweight", "dbias"),
    infer=_infer_backward,
)
