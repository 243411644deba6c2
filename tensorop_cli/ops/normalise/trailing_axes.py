"""The geometry of layernorm and rmsnorm, which normalise over the last axes."""

from collections.abc import Mapping
from math import prod

from tensorop_cli.core.dtypes import FLOAT32, DType, result_float
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, Shape, is_known
from tensorop_cli.core.params import Param, integer, integers
from tensorop_cli.core.text import format_shape
from tensorop_cli.ops.normalise.conventions import conventions
from tensorop_cli.ops.normalise.inference import Geometry, affine_inputs, fitted_by_count
from tensorop_cli.ops.normalise.units import Units
from tensorop_cli.ops.op import Call, agreed_shape, check_any_rank_has, positive_axis

AXIS = Param(
    "axis",
    integer,
    "INT",
    "Normalise over the axes from this one on. Default: -1.",
    tries=(-1, -2, 0),
)
NORMALIZED_SHAPE = Param(
    "normalized_shape",
    integers,
    "SHAPE",
    "The trailing sizes to normalise over, in place of --axis.",
)


def trailing_geometry(call: Call) -> Geometry:
    like, shape = conventions(call), call.inputs["x"].shape
    notes: list[str] = []
    warnings: list[str] = []
    axis, normalised = _normalised_axes(call, warnings)
    for name, given in affine_inputs(call).items():
        if like.affine_shape == "by count":
            new_notes, new_warnings = fitted_by_count(call, name, given, normalised)
            notes += new_notes
            warnings += new_warnings
        elif like.affine_shape == "broadcast":
            notes += _fitted_by_broadcast(call, name, given, axis, normalised)
        else:
            hint = f"Give a {name} of that shape, or choose other axes with --axis."
            normalised = agreed_shape(f"--{name}", given, normalised, "the normalised shape", hint)

    statistics_dtype = _statistics_dtype(call) if "dy" not in call.inputs else None
    if statistics_dtype:
        notes.append(call.note(f"the statistics are {statistics_dtype}"))
    if like.statistics_keep_axes:
        notes.append(call.note("the statistics keep the normalised axes, with size 1"))
    params: dict[str, object] = {"axis": axis}
    if shape is None or normalised is None:
        return Geometry(None, None, None, {}, params, notes, warnings, statistics_dtype)

    shape = shape[:axis] + normalised
    statistics = shape[:axis] + (1,) * len(normalised) * like.statistics_keep_axes
    if like.by_begin_norm_axis:
        params["begin_norm_axis"] = begin = _begin_norm_axis(shape, axis)
        notes.append(call.note(f"begin_norm_axis is {'?' if begin is None else begin}"))
    units, affine = None, {}
    if is_known(shape):
        affine = _affine_shapes(call, shape, axis)
        units = Units(shape, _roles(len(shape), axis, affine))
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
        return -len(sizes), None if conventions(call).by_begin_norm_axis else sizes
    trailing = shape[-len(sizes) :]
    differ = any(own not in (None, size) for own, size in zip(trailing, sizes, strict=False))
    if len(sizes) > len(shape) or (differ and not conventions(call).by_begin_norm_axis):
        raise InputError(
            f"--normalized-shape {format_shape(sizes)} is not how the shape of x, "
            f"{format_shape(shape)}, ends",
            "Give its last sizes, or use --axis.",
        )
    if differ:
        used = f"only the length of --normalized-shape counts: {format_shape(trailing)} is used"
        warnings.append(call.note(used))
    return len(shape) - len(sizes), trailing if conventions(call).by_begin_norm_axis else sizes


def _fitted_by_broadcast(
    call: Call, name: str, given: PartialShape | None, axis: int, normalised: PartialShape | None
) -> list[str]:
    if given is None or normalised is None or given == normalised:
        return []
    target, what, shape = normalised, "the normalised shape", call.inputs["x"].shape
    if any(size != 1 for size in given[: -len(normalised)]):
        if shape is None:
            return []
        target, what = shape[:axis] + normalised, "the shape of x,"
    padded = (1,) * (len(given) - len(target)) + target
    pairs = zip(reversed(given), reversed(padded), strict=False)
    if any(size not in (None, 1, wanted) and wanted is not None for size, wanted in pairs):
        raise InputError(
            f"--{name} of shape {format_shape(given)} does not broadcast to {what} "
            f"{format_shape(target)}",
            "Each of its sizes must be 1 or that axis's.",
        )
    return [call.note(f"{name} {format_shape(given)} is broadcast to {format_shape(target)}")]


def _affine_shapes(call: Call, shape: Shape, axis: int) -> dict[str, Shape]:
    shapes = dict.fromkeys(affine_inputs(call), (1,) * axis + shape[axis:])
    if conventions(call).affine_shape == "broadcast":
        for name, given in affine_inputs(call).items():
            if is_known(given):
                shapes[name] = ((1,) * len(shape) + given)[-len(shape) :]
    return shapes


def _roles(rank: int, axis: int, affine: Mapping[str, Shape]) -> str:
    """Rows that have weights of their own are groups."""
    varying = (at for at in range(axis) if any(each[at] != 1 for each in affine.values()))
    samples = next(varying, axis)
    return "N" * samples + "G" * (axis - samples) + "D" * (rank - axis)


def _statistics_dtype(call: Call) -> DType | None:
    if conventions(call).statistics_dtype == "by weight":
        return result_float(call.inputs.get("weight", call.inputs["x"]).dtype)
    return FLOAT32 if conventions(call).statistics_dtype == "float32" else None


def _begin_norm_axis(shape: PartialShape, axis: int) -> int | None:
    """The last axis from which the trailing sizes multiply to the normalised count."""
    sizes = shape[axis:]
    if not is_known(sizes):
        return None
    return axis + max(start for start in range(len(sizes)) if prod(sizes[start:]) == prod(sizes))
