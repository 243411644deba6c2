"""`(x - mean) * rstd * weight + bias` over the last axes."""

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64
from tensorop_cli.ops.normalise.inference import (
    BIAS,
    DSUM,
    DY,
    EPS,
    MEAN,
    RESIDUAL,
    RSTD,
    WEIGHT,
    WEIGHT_OFFSET,
    backward,
    forward,
    sample_pair,
    with_shape_of_x,
)
from tensorop_cli.ops.normalise.results import AddedNormalized, Gradients, Normalized
from tensorop_cli.ops.normalise.trailing_axes import AXIS, NORMALIZED_SHAPE, trailing_geometry
from tensorop_cli.ops.op import Call, Inference, Longer, Op


def _infer(call: Call) -> Inference:
    return forward(call, trailing_geometry(with_shape_of_x(call)), call.params["eps"])


def _infer_backward(call: Call) -> Inference:
    return backward(call, trailing_geometry(with_shape_of_x(call)), call.params["eps"])


_SAMPLES, _BACKWARD_SAMPLES = zip(
    *(
        sample_pair(shape, shape[1], "weight bias")
        for shape in ((9, 768), (70, 37), (2, 4104), (2, 8200))
    ),
    sample_pair((2, 1500), 1500, "weight bias", memory=128 << 10),
    *(
        sample_pair(shape, shape[1], "weight bias residual", {"weight_offset": 1.0})
        for shape in ((9, 200), (2, 8203))
    ),
    sample_pair((2, 1500), 1500, "weight residual", memory=128 << 10),
    strict=True,
)

LAYERNORM = Op(
    name="layernorm",
    summary="Normalise over the last axes, then scale and shift.\n"
    "y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps).",
    example="x.npy --weight w.npy --bias b.npy -o y.npy",
    inputs=(WEIGHT, BIAS, RESIDUAL),
    params=(EPS, AXIS, NORMALIZED_SHAPE, WEIGHT_OFFSET),
    outputs=("y", "mean", "rstd", "sum"),
    infer=_infer,
    samples=(
        *_SAMPLES,
        sample_pair((3, 40), 40, "weight bias", {"eps": 0.0}, dtypes=(FLOAT32,), scale=1e-37)[0],
        sample_pair((3, 40), 40, "weight bias", dtypes=(FLOAT64,), scale=1e300)[0],
    ),
    returns=Normalized,
    longer=Longer(AddedNormalized, ("residual",)),
)

LAYERNORM_BACKWARD = Op(
    name="layernorm-backward",
    summary="The gradients of layernorm.\nIt gives dx, and with --weight also dweight and dbias.",
    example="x.npy --dy dy.npy --weight w.npy -o grads.h5",
    inputs=(DY, WEIGHT, MEAN, RSTD, RESIDUAL, DSUM),
    params=LAYERNORM.params,
    outputs=("dx", "dweight", "dbias"),
    infer=_infer_backward,
    samples=_BACKWARD_SAMPLES,
    forward=LAYERNORM,
    returns=Gradients,
)
