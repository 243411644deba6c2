"""What the normalisations share: their flags, checks, outputs and lowering.

Each op supplies only its geometry, which says what shares statistics and what shares a weight.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, PartialShape, Shape, dense_layout, is_known
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.units import Units
from tensorop_cli.ops.op import Call, Inference, SideInput, as_float
from tensorop_cli.ops.params import Param, non_negative_number

if TYPE_CHECKING:
    from tensorop_cli.reductions.work import Work

DEFAULT_EPS = 1e-5

EPS = Param("eps", non_negative_number, "NUMBER", "Added to the variance.", DEFAULT_EPS)
WEIGHT = SideInput("weight", "Multiplies the normalised values.")
BIAS = SideInput("bias", "Added after the weight.")
DY = SideInput("dy", "The gradient of y, in the shape of x.", required=True)
MEAN = SideInput("mean", "The forward pass's mean; recomputed when absent.")
RSTD = SideInput("rstd", "The forward pass's rstd; recomputed when absent.")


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


def forward(call: Call, geometry: Geometry, eps: float, centred: bool = True) -> Inference:
    if centred and call.like.affine_together and len(affine_inputs(call)) == 1:
        raise InputError(call.like.note("weight and bias come together"), "Give both, or neither.")
    dtype = call.result_dtype()
    statistics_dtype = geometry.statistics_dtype or (FLOAT64 if dtype == FLOAT64 else FLOAT32)
    outputs = {"y": dense_layout(dtype, geometry.shape)}
    for name in _statistics(centred):
        outputs[name] = dense_layout(statistics_dtype, geometry.statistics)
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
            outputs[name] = dense_layout(as_float(weight.dtype), weight.shape)
    return _inference(call, geometry, eps, centred, outputs)


def with_shape_of_dy(call: Call) -> Call:
    """The call that a backward op's geometry starts from: dy may know sizes that x does not."""
    x = call.inputs["x"]
    shape = agreed_shape("--dy", call.inputs["dy"].shape, x.shape, "the shape of x")
    return call._replace(inputs={**call.inputs, "x": dense_layout(x.dtype, shape)})


def affine_inputs(call: Call) -> dict[str, PartialShape | None]:
    return {name: call.inputs[name].shape for name in ("weight", "bias") if name in call.inputs}


def agreed_shape(
    flag: str,
    given: PartialShape | None,
    wanted: PartialShape | None,
    what: str,
    hint: str | None = None,
) -> PartialShape | None:
    """All that two descriptions of one shape say between them."""
    if given is None or wanted is None:
        return wanted if given is None else given
    pairs = list(zip(given, wanted, strict=False))
    if len(given) != len(wanted) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise InputError(
            f"{flag} has shape {format_shape(given)}, but {what} is {format_shape(wanted)}",
            hint or f"Give a tensor of shape {format_shape(wanted)}.",
        )
    return tuple(a if b is None else b for a, b in pairs)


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
        return [], [call.like.note(f"{name} has {count} values; the first {wanted} are used")]
    return [call.like.note(f"{name} {format_shape(shape)} is read as {format_shape(needed)}")], []


def _statistics(centred: bool) -> tuple[str, ...]:
    return ("mean", "rstd") if centred else ("rstd",)


def _inference(
    call: Call, geometry: Geometry, eps: float, centred: bool, outputs: Mapping[str, AnyLayout]
) -> Inference:
    def work() -> "Work":
        from tensorop_cli.reductions.normalisation import Backward, Forward

        assert geometry.units is not None
        dtypes = {name: layout.dtype for name, layout in {**call.inputs, **outputs}.items()}
        direction: Callable[..., Forward | Backward] = Forward if "y" in outputs else Backward
        return direction(
            geometry.units, eps, centred, geometry.affine, dtypes, geometry.rstd_holds_variance
        ).work()

    params = {**geometry.params, "eps": eps}
    notes, warnings = tuple(geometry.notes), tuple(geometry.warnings)
    return Inference(outputs, params, work=work, notes=notes, warnings=warnings)
