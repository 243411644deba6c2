"""What each framework means by an op, declared here and nowhere else."""

from typing import Literal, NamedTuple


class Conventions(NamedTuple):
    """The defaults are tensorop's own."""

    name: str | None = None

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

    signed_extremes: bool = False
    count_threshold: float | None = None
    """A finite p below this counts the elements that are at least this."""
    norm_over_all_axes: bool = False
    norm_keeps_axes: bool = True

    minus_one_keeps_axis: bool = False
    two_way_broadcast: bool = False
    zero_copies_size: bool = False

    def note(self, change: str) -> str:
        return f"--like {self.name}: {change}"


FRAMEWORKS = {
    "torch": Conventions(
        "torch",
        statistics_keep_axes=True,
        rms_eps_by_dtype=True,
        norm_over_all_axes=True,
        norm_keeps_axes=False,
        minus_one_keeps_axis=True,
    ),
    "megengine": Conventions(
        "megengine",
        statistics_dtype="float32",
        affine_together=True,
        group_rstd_holds_variance=True,
        signed_extremes=True,
        count_threshold=1e-5,
    ),
    "onnx": Conventions(
        "onnx",
        statistics_keep_axes=True,
        statistics_dtype="float32",
        affine_shape="broadcast",
        norm_over_all_axes=True,
        two_way_broadcast=True,
        zero_copies_size=True,
    ),
    "ascend": Conventions(
        "ascend",
        statistics_keep_axes=True,
        statistics_dtype="by weight",
        affine_shape="by count",
        by_begin_norm_axis=True,
    ),
}
