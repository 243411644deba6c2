"""`x / sqrt(mean(x^2) + eps) * weight` over the last axes."""

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, FLOATS, result_float
from tensorop_cli.ops.normalise.conventions import conventions
from tensorop_cli.ops.normalise.inference import (
    DEFAULT_EPS,
    DSUM,
    DY,
    EPS,
    RESIDUAL,
    RSTD,
    WEIGHT,
    WEIGHT_OFFSET,
    Geometry,
    backward,
    forward,
    sample_pair,
    with_shape_of_x,
)
from tensorop_cli.ops.normalise.results import AddedRmsNormalized, RmsGradients, RmsNormalized
from tensorop_cli.ops.normalise.trailing_axes import AXIS, NORMALIZED_SHAPE, trailing_geometry
from tensorop_cli.ops.op import Call, Inference, Longer, Op, OpSample


def _geometry_and_eps(call: Call) -> tuple[Geometry, float]:
    geometry, eps = trailing_geometry(call), call.params["eps"]
    if eps is None and conventions(call).rms_eps_by_dtype:
        # That of the dtype that the framework computes in, which for a half is float32.
        wide = result_float(call.inputs["x"].dtype) == FLOAT64
        dtype, eps = (FLOAT64, 2**-52) if wide else (FLOAT32, 2**-23)
        geometry.notes.append(call.note(f"eps is the machine epsilon of {dtype}"))
    return geometry, DEFAULT_EPS if eps is None else eps


def _infer(call: Call) -> Inference:
    geometry, eps = _geometry_and_eps(with_shape_of_x(call))
    if conventions(call).rms_dtype_by_weight and "weight" in call.inputs and not call.out_dtype:
        dtype = result_float(call.inputs["weight"].dtype)
        if dtype != call.result_dtype():
            geometry.notes.append(call.note(f"y is {dtype}, as the weight is"))
            call = call._replace(out_dtype=dtype)
    return forward(call, geometry, eps, centred=False)


def _infer_backward(call: Call) -> Inference:
    return backward(call, *_geometry_and_eps(with_shape_of_x(call)), centred=False)


_SAMPLES, _BACKWARD_SAMPLES = zip(
    sample_pair((5, 1001), 1001, "weight"),
    sample_pair((5, 131), 131, "weight residual", {"weight_offset": 1.0}),
    strict=True,
)

RMSNORM = Op(
    name="rmsnorm",
    summary="Divide by the last axes' root mean square, then scale.\n"
    "y = x * rstd * weight, where rstd = 1 / sqrt(mean(x^2) + eps).",
    example="x.npy --weight w.npy --eps 1e-6 -o y.npy",
    inputs=(WEIGHT, RESIDUAL),
    params=(
        EPS._replace(help="Added to the mean square. Default: 1e-05.", default=None),
        AXIS,
        NORMALIZED_SHAPE,
        WEIGHT_OFFSET,
    ),
    outputs=("y", "rstd", "sum"),
    infer=_infer,
    samples=(
        *_SAMPLES,
        *(
            OpSample((3, 37), {"out_dtype": dtype.name}, {"weight": (37,)}, (FLOAT64,))
            for dtype in FLOATS
        ),
    ),
    returns=RmsNormalized,
    longer=Longer(AddedRmsNormalized, ("residual",)),
)

RMSNORM_BACKWARD = Op(
    name="rmsnorm-backward",
    summary="The gradients of rmsnorm.\nIt gives dx, and with --weight also dweight.",
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, RSTD, RESIDUAL, DSUM),
    params=RMSNORM.params,
    outputs=("dx", "dweight"),
    infer=_infer_backward,
    samples=_BACKWARD_SAMPLES,
    forward=RMSNORM,
    returns=RmsGradients,
)
