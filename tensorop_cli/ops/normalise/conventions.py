"""Where each framework's normalisations differ from ours."""

from typing import Literal, NamedTuple

from tensorop_cli.ops.op import Call


class Conventions(NamedTuple):
    statistics_keep_axes: bool = False
    """Layernorm's and rmsnorm's statistics keep the normalised axes, with size 1."""
    statistics_dtype: Literal["by output", "float32", "by weight"] = "by output"
    affine_together: bool = False
    """Weight and bias come both or neither."""
    affine_shape: Literal["exact", "broadcast", "by count"] = "exact"
    by_begin_norm_axis: bool = False
    """Only the length of the normalised shape counts, and `begin_norm_axis` is reported."""
    group_rstd_holds_variance: bool = False
    rms_eps_by_dtype: bool = False
    rms_dtype_by_weight: bool = False
    momentum_weighs_old: bool = False
    """Batchnorm's momentum is the share that the running statistics keep."""
    running_variance_biased: bool = False
    vector_is_one_channel: bool = False


_BY_FRAMEWORK = {
    "torch": Conventions(statistics_keep_axes=True, rms_eps_by_dtype=True),
    "megengine": Conventions(
        statistics_dtype="float32",
        affine_together=True,
        group_rstd_holds_variance=True,
        momentum_weighs_old=True,
    ),
    "onnx": Conventions(
        statistics_keep_axes=True,
        statistics_dtype="float32",
        affine_shape="broadcast",
        rms_dtype_by_weight=True,
        momentum_weighs_old=True,
        running_variance_biased=True,
        vector_is_one_channel=True,
    ),
    "ascend": Conventions(
        statistics_keep_axes=True,
        statistics_dtype="by weight",
        affine_shape="by count",
        by_begin_norm_axis=True,
    ),
}


def conventions(call: Call) -> Conventions:
    return _BY_FRAMEWORK.get(call.like or "", Conventions())
