"""The geometry of layernorm and rmsnorm, which normalise over the last axes."""

from math import prod

from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, Shape, is_known
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.units import Units
from tensorop_cli.ops.normalising import Geometry, affine_inputs, agreed_shape, fitted_by_count
from tensorop_cli.ops.op import Call, as_float, check_any_rank_has, positive_axis
from tensorop_cli.ops.params import Param, integer, integers

AXIS = Param("axis", integer, "INT", "Normalise over the axes from this one on. Default: -1.")
NORMALIZED_SHAPE = Param(
    "normalized_shape",
    integers,
    "SHAPE",
    "The trailing sizes to normalise over, in place of --axis.",
)


def trailing_geometry(call: Call) -> Geometry:
    like, shape = call.like, call.inputs["x"].shape
    notes: list[str] = []
    warnings: list[str] = []
    axis, normalised = _normalised_axes(call, warnings)
    for name, given in affine_inputs(call).items():
        if like.affine_shape == "by count":
            new_notes, new_warnings = fitted_by_count(call, name, given, normalised)
            notes += new_notes
            warnings += new_warnings
        elif like.affine_shape == "broadcast":
            notes += _fitted_by_broadcast(call, name, given, normalised)
        else:
            hint = f"Give a {name} of that shape, or choose other axes with --axis."
            normalised = agreed_shape(f"--{name}", given, normalised, "the normalised shape", hint)

    statistics_dtype = _statistics_dtype(call) if "dy" not in call.inputs else None
    if statistics_dtype:
        notes.append(like.note(f"the statistics are {statistics_dtype}"))
    if like.statistics_keep_axes:
        notes.append(like.note("the statistics keep the normalised axes, with size 1"))
    params: dict[str, object] = {"axis": axis}
    if shape is None or normalised is None:
        return Geometry(None, None, None, {}, params, notes, warnings, statistics_dtype)

    shape = shape[:axis] + normalised
    statistics = shape[:axis] + (1,) * len(normalised) * like.statistics_keep_axes
    if like.by_begin_norm_axis:
        params["begin_norm_axis"] = begin = _begin_norm_axis(shape, axis)
        notes.append(like.note(f"begin_norm_axis is {'?' if begin is None else begin}"))
    units, affine = None, {}
    if is_known(shape):
        units = Units(shape, "N" * axis + "D" * len(normalised))
        affine = _affine_shapes(call, units)
    return Geometry(shape, statistics, units, affine, params, notes, warnings, statistics_dtype)


def _normalised_axes(call: Call, warnings: list[str]) -> tuple[int, PartialShape | None]:
    """The first normalised axis (negative while the rank is unknown), and the sizes from it on."""
    shape = call.inputs["x"].shape
    axis, sizes = call.params["axis"], call.params["normalized_shape"]
    if sizes is None:
        axis = -1 if axis is None else axis
        if shape is None:
            check_any_rank_has(axis, "--axis")
            return axis, (None,) * -axis if axis < 0 else None
        axis = positive_axis(axis, len(shape), "--axis")
        return axis, shape[axis:]
    if axis is not None:
        raise InputError("give --axis or --normalized-shape, not both", "Each names the same axes.")
    if not sizes or min(sizes) < 0:
        raise InputError(
            f"--normalized-shape {format_shape(sizes)} is not a list of sizes",
            "Give the last sizes of x, as 768 or 12,64.",
        )
    if shape is None:
        return -len(sizes), None if call.like.by_begin_norm_axis else sizes
    trailing = shape[-len(sizes) :]
    differ = any(own not in (None, size) for own, size in zip(trailing, sizes, strict=False))
    if len(sizes) > len(shape) or (differ and not call.like.by_begin_norm_axis):
        raise InputError(
            f"--normalized-shape {format_shape(sizes)} is not how the shape of x, "
            f"{format_shape(shape)}, ends",
            "Give its last sizes, or use --axis.",
        )
    if differ:
        used = f"only the length of --normalized-shape counts: {format_shape(trailing)} is used"
        warnings.append(call.like.note(used))
    return len(shape) - len(sizes), trailing if call.like.by_begin_norm_axis else sizes


def _fitted_by_broadcast(
    call: Call, name: str, given: PartialShape | None, normalised: PartialShape | None
) -> list[str]:
    if given is None or normalised is None or given == normalised:
        return []
    padded = (1,) * (len(given) - len(normalised)) + normalised
    pairs = zip(reversed(given), reversed(padded), strict=False)
    if any(size not in (None, 1, wanted) and wanted is not None for size, wanted in pairs):
        raise InputError(
            f"--{name} of shape {format_shape(given)} does not broadcast to the normalised shape "
            f"{format_shape(normalised)}",
            "Each of its sizes must be 1 or that axis's.",
        )
    change = f"{name} {format_shape(given)} is broadcast to {format_shape(normalised)}"
    return [call.like.note(change)]


def _affine_shapes(call: Call, units: Units) -> dict[str, Shape]:
    shapes = dict.fromkeys(affine_inputs(call), units.channel_shape(units.domain))
    if call.like.affine_shape == "broadcast":
        rank = len(units.domain)
        for name, given in affine_inputs(call).items():
            if is_known(given):
                shapes[name] = ((1,) * rank + given)[-rank:]
    return shapes


def _statistics_dtype(call: Call) -> DType | None:
    if call.like.statistics_dtype == "by weight":
        return as_float(call.inputs.get("weight", call.inputs["x"]).dtype)
    return FLOAT32 if call.like.statistics_dtype == "float32" else None


def _begin_norm_axis(shape: PartialShape, axis: int) -> int | None:
    """The last axis from which the trailing sizes multiply to the normalised count."""
    sizes = shape[axis:]
    if not is_known(sizes):
        return None
    return axis + max(start for start in range(len(sizes)) if prod(sizes[start:]) == prod(sizes))
