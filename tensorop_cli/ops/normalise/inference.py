"""What the normalisations share: their flags, checks, outputs and lowering.

Each op supplies only its geometry, which says what shares statistics and what shares a weight.
"""

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType, result_float
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, PartialShape, Shape, dense_layout, is_known
from tensorop_cli.core.params import Param, finite_number, flag_of, non_negative_number
from tensorop_cli.core.text import format_shape
from tensorop_cli.ops.normalise.conventions import conventions
from tensorop_cli.ops.normalise.recipe import Recipe, Update
from tensorop_cli.ops.normalise.units import Units
from tensorop_cli.ops.op import Call, Inference, OpSample, SideInput, agreed_shape

if TYPE_CHECKING:
    from tensorop_cli.check.diagnosis.faults import OpCheck
    from tensorop_cli.ops.normalise.passes import Normalisation

DEFAULT_EPS = 1e-5

EPS = Param(
    "eps",
    non_negative_number,
    "NUMBER",
    "Added to the variance.",
    DEFAULT_EPS,
    tries=(DEFAULT_EPS, 1e-6, 1e-3, 0.5),
)
WEIGHT = SideInput("weight", "Multiplies the normalised values.")
BIAS = SideInput("bias", "Added after the weight.")
DY = SideInput("dy", "The gradient of y, in the shape of x.", required=True)
MEAN = SideInput("mean", "The forward pass's mean; recomputed when absent.")
RSTD = SideInput("rstd", "The forward pass's rstd; recomputed when absent.")
RESIDUAL = SideInput("residual", "Added to x first; in the shape of x.", on_request=True)
DSUM = SideInput("dsum", "The gradient of sum, which is added to dx.", on_request=True)
WEIGHT_OFFSET = Param(
    "weight_offset",
    finite_number,
    "NUMBER",
    "Added to the weight. Gemma has 1.",
    0.0,
    tries=(0.0, 1.0),
)


class Geometry(NamedTuple):
    shape: PartialShape | None
    """Of x, with whatever the parameters and the weights say of its unknown sizes."""
    statistics: PartialShape | None
    units: Units | None
    affine: Mapping[str, Shape]
    """The shape of each weight or bias in the units' domain; empty while that is unknown."""
    params: Mapping[str, object]
    notes: list[str]
    warnings: list[str]
    statistics_dtype: DType | None = None
    rstd_holds_variance: bool = False
    update: Update | None = None
    frozen: bool = False


def forward(call: Call, geometry: Geometry, eps: float, centred: bool = True) -> Inference:
    if centred and conventions(call).affine_together and len(affine_inputs(call)) == 1:
        raise InputError(call.note("weight and bias come together"), "Give both, or neither.")
    dtype = call.result_dtype()
    statistics_dtype = geometry.statistics_dtype or (FLOAT64 if dtype == FLOAT64 else FLOAT32)
    outputs = {"y": dense_layout(dtype, geometry.shape)}
    for name in _statistics(centred):
        outputs[name] = dense_layout(statistics_dtype, geometry.statistics)
    if "residual" in call.inputs:
        outputs["sum"] = dense_layout(result_float(call.inputs["x"].dtype), geometry.shape)
    for name in ("running_mean", "running_var") if geometry.update else ():
        outputs[name] = dense_layout(result_float(call.inputs[name].dtype), geometry.statistics)
    return _inference(call, geometry, eps, centred, outputs)


def backward(call: Call, geometry: Geometry, eps: float, centred: bool = True) -> Inference:
    statistics = geometry.statistics
    saved = [name for name in _statistics(centred) if name in call.inputs]
    if centred and len(saved) == 1:
        raise InputError(
            f"--{saved[0]} was given alone", "Give --mean and --rstd together, or neither."
        )
    for name in saved:
        hint = "Give what the forward op wrote, with the same flags and --like."
        what = "the shape of the statistics"
        statistics = agreed_shape(f"--{name}", call.inputs[name].shape, statistics, what, hint)
    outputs = {"dx": dense_layout(call.result_dtype(), geometry.shape)}
    if weight := call.inputs.get("weight"):
        used = geometry.affine.get("weight")
        if used is not None and is_known(weight.shape) and prod(weight.shape) > prod(used):
            raise InputError(
                f"--weight has {prod(weight.shape)} values, of which only {prod(used)} are used",
                "Cut it with a slice, so that its gradient has a shape.",
            )
        for name in ("dweight", "dbias") if centred else ("dweight",):
            outputs[name] = dense_layout(result_float(weight.dtype), weight.shape)
    return _inference(call, geometry, eps, centred, outputs)


def sample_pair(
    shape: Shape, channels: int, sides: str, params: Mapping[str, object] = {}, **more: Any
) -> tuple[OpSample, OpSample]:
    """A sample of a forward op with these side inputs, and one of its backward op."""
    given = {name: shape if name == "residual" else (channels,) for name in sides.split()}
    gradient = {"dy": shape} | {name: each for name, each in given.items() if name != "bias"}
    gradient |= {"dsum": shape} if "residual" in given else {}
    return OpSample(shape, params, given, **more), OpSample(shape, params, gradient, **more)


def with_shape_of_x(call: Call) -> Call:
    """The call that a geometry starts from: inputs like x may know sizes that x does not."""
    x = call.inputs["x"]
    shape = x.shape
    for name in (each for each in ("dy", "residual", "dsum") if each in call.inputs):
        shape = agreed_shape(flag_of(name), call.inputs[name].shape, shape, "the shape of x")
    return call._replace(inputs={**call.inputs, "x": dense_layout(x.dtype, shape)})


def affine_inputs(call: Call) -> dict[str, PartialShape | None]:
    return {name: call.inputs[name].shape for name in ("weight", "bias") if name in call.inputs}


def fitted_by_count(
    call: Call, name: str, shape: PartialShape | None, needed: PartialShape | None
) -> tuple[list[str], list[str]]:
    """The notes and warnings for a weight of which only the number of values counts."""
    if not is_known(shape) or not is_known(needed) or shape == needed:
        return [], []
    count, wanted = prod(shape), prod(needed)
    if count < wanted:
        raise InputError(
            f"--{name} has {count} values, but {wanted} are needed",
            f"Give a tensor of shape {format_shape(needed)}.",
        )
    if count > wanted:
        return [], [call.note(f"{name} has {count} values; the first {wanted} are used")]
    return [call.note(f"{name} {format_shape(shape)} is read as {format_shape(needed)}")], []


def _statistics(centred: bool) -> tuple[str, ...]:
    return ("mean", "rstd") if centred else ("rstd",)


def _inference(
    call: Call, geometry: Geometry, eps: float, centred: bool, outputs: Mapping[str, AnyLayout]
) -> Inference:
    offset = call.params.get("weight_offset", 0.0)
    if offset and "weight" not in call.inputs:
        raise InputError("--weight-offset was given, and no weight to add it to", "Give --weight.")

    def passes() -> "Normalisation":
        from tensorop_cli.ops.normalise.passes import Backward, Forward
        from tensorop_cli.ops.normalise.running_passes import FrozenBackward, RunningForward

        assert geometry.units is not None
        recipe = Recipe(
            geometry.units,
            eps,
            centred,
            geometry.affine,
            {name: layout.dtype for name, layout in call.inputs.items()},
            {name: layout.dtype for name, layout in outputs.items()},
            geometry.rstd_holds_variance,
            offset,
            geometry.update,
            geometry.frozen,
            weighs_rows="axis" in params and "G" in geometry.units.roles,
        )
        if "y" in outputs:
            return (RunningForward if "running_mean" in call.inputs else Forward)(recipe)
        return (FrozenBackward if geometry.frozen else Backward)(recipe)

    def check() -> "OpCheck":
        from tensorop_cli.ops.normalise.check.faults import NormaliseCheck

        return NormaliseCheck(passes(), params, call.like)

    params = {**geometry.params, "eps": eps} | ({"weight_offset": offset} if offset else {})
    notes, warnings = tuple(geometry.notes), tuple(geometry.warnings)
    return Inference(
        outputs, params, lambda: passes().work(), check, notes=notes, warnings=warnings
    )
