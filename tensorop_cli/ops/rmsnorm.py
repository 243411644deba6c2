"""`x / sqrt(mean(x^2) + eps) * weight` over the last axes."""

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64
from tensorop_cli.ops.normalising import (
    DEFAULT_EPS,
    DY,
    EPS,
    RSTD,
    WEIGHT,
    Geometry,
    backward,
    forward,
    with_shape_of_dy,
)
from tensorop_cli.ops.op import Call, Inference, Op, as_float
from tensorop_cli.ops.trailing_axes import AXIS, NORMALIZED_SHAPE, trailing_geometry


def _geometry_and_eps(call: Call) -> tuple[Geometry, float]:
    geometry, eps = trailing_geometry(call), call.params["eps"]
    if eps is None and call.like.rms_eps_by_dtype:
        # That of the dtype that the framework computes in, which for a half is float32.
        wide = as_float(call.inputs["x"].dtype) == FLOAT64
        dtype, eps = (FLOAT64, 2**-52) if wide else (FLOAT32, 2**-23)
        geometry.notes.append(call.like.note(f"eps is the machine epsilon of {dtype}"))
    return geometry, DEFAULT_EPS if eps is None else eps


def _infer(call: Call) -> Inference:
    return forward(call, *_geometry_and_eps(call), centred=False)


def _infer_backward(call: Call) -> Inference:
    return backward(call, *_geometry_and_eps(with_shape_of_dy(call)), centred=False)


RMSNORM = Op(
    name="rmsnorm",
    summary="Divide by the last axes' root mean square, then scale.\n"
    "y = x * rstd * weight, where rstd = 1 / sqrt(mean(x^2) + eps).",
    example="x.npy --weight w.npy --eps 1e-6 -o y.npy",
    inputs=(WEIGHT,),
    params=(
        EPS._replace(help="Added to the mean square. Default: 1e-05.", default=None),
        AXIS,
        NORMALIZED_SHAPE,
    ),
    outputs=("y", "rstd"),
    infer=_infer,
)

RMSNORM_BACKWARD = Op(
    name="rmsnorm-backward",
    summary="The gradients of rmsnorm.\nIt gives dx, and with --weight also dweight.",
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, RSTD),
    params=RMSNORM.params,
    outputs=("dx", "dweight"),
    infer=_infer_backward,
)
