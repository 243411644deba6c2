"""`(sum abs(x)^p)^(1/p)` over any axes."""

import math
import struct
from typing import TYPE_CHECKING, Any

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, dense_layout, is_known
from tensorop_cli.core.params import Param, integers, number
from tensorop_cli.core.text import format_shape
from tensorop_cli.ops.op import Call, Inference, Op, OpSample, check_any_rank_has, positive_axis

if TYPE_CHECKING:
    from tensorop_cli.check.diagnosis.faults import OpCheck
    from tensorop_cli.engine.work import Work
    from tensorop_cli.ops.pnorm.passes import PNorm

ALL = "all"
_MEGENGINE_COUNTS_FROM = 1e-5

_SAMPLES = (
    *(
        sample
        for p in (0, 1, 2, 2.5, 3, math.inf, -math.inf)
        for sample in (OpSample((3, 1003), {"p": p}), OpSample((70, 24), {"p": p, "dim": 0}))
    ),
    OpSample((40_000,), {"p": 2}, dtypes=(FLOAT32,)),
    OpSample((3, 40), {"p": 1}, dtypes=(FLOAT32,), scale=1e-42),
)


def _read_dims(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str) and given.strip().lower() == ALL:
        return ALL
    dims = integers(given)
    if not dims:
        raise InputError("no axis is named", "Give an axis, a list such as 0,2, or all.")
    return dims


def _infer(call: Call) -> Inference:
    x, p = call.inputs["x"], call.params["p"]
    dims, keepdims, notes = call.params["dim"], call.params["keepdims"], []
    is_megengine = call.like == "megengine"
    if dims is None and call.like in ("torch", "onnx"):
        dims = ALL
        notes.append(call.note("all axes are reduced"))
    dims = dims or (-1,)
    if keepdims is None:
        keepdims = call.like != "torch"
        notes += [call.note("the reduced axes are dropped")] * (not keepdims)
    signed, count_from = is_megengine and math.isinf(p), None
    if signed:
        notes.append(call.note(f"p = {p} takes the signed {'maximum' if p > 0 else 'minimum'}"))
    if is_megengine and -math.inf < p < _MEGENGINE_COUNTS_FROM:
        notes.append(call.note(f"p = {p:g} counts the values of at least {_MEGENGINE_COUNTS_FROM}"))
        # The framework compares in float32, where a stored 1e-5 is a little less than 1e-5.
        (count_from,) = struct.unpack("f", struct.pack("f", _MEGENGINE_COUNTS_FROM))
    power = p if count_from is None else 0.0

    axes = axes_of(dims, x.shape)
    shape: PartialShape | None = () if dims == ALL and not keepdims else None
    if x.shape is not None:
        if any(x.shape[axis] == 0 for axis in axes) and not 0 <= power < math.inf:
            raise InputError(
                f"the norm with p = {p:g} of no elements is undefined, and x has shape "
                f"{format_shape(x.shape)}",
                "Reduce over other axes, or use a finite p from 0 up.",
            )
        sizes = enumerate(x.shape)
        shape = tuple(1 if a in axes else n for a, n in sizes if keepdims or a not in axes)

    def passes() -> "PNorm":
        from tensorop_cli.ops.pnorm.passes import PNorm

        return PNorm(axes, power, signed, count_from)

    def work() -> "Work":
        assert is_known(x.shape)
        return passes().work(x.shape, x.dtype, y.dtype)

    def check() -> "OpCheck":
        from tensorop_cli.ops.pnorm.causes import NormCheck

        return NormCheck(passes(), keepdims)

    y = dense_layout(call.result_dtype(), shape)
    params = {"p": p, "dim": axes, "keepdims": keepdims}
    return Inference({"y": y}, params, work, check, notes=tuple(notes))


def axes_of(dims: tuple[int, ...] | str, shape: PartialShape | None) -> Any:
    """Sorted, and counted from 0. While the rank is unknown, `dims` as they are."""
    if shape is None:
        if not isinstance(dims, str):
            check_any_rank_has(max(dims), "--dim")
            check_any_rank_has(min(dims), "--dim")
            _reject_repeats(dims, dims)
        return dims
    rank = len(shape)
    # A scalar is taken as one element along axis 0.
    if isinstance(dims, str) or (rank == 0 and dims in ((0,), (-1,))):
        return tuple(range(rank))
    axes = tuple(sorted(positive_axis(dim, rank, "--dim") for dim in dims))
    _reject_repeats(dims, axes)
    return axes


def _reject_repeats(dims: tuple[int, ...], axes: tuple[int, ...]) -> None:
    if len(set(axes)) < len(axes):
        raise InputError(f"--dim {format_shape(dims)} names an axis twice", "Name each axis once.")


P = Param(
    "p",
    number,
    "NUMBER",
    "Any real power. 0 counts non-zeros; inf, -inf take the largest, smallest magnitude.",
    2.0,
)
DIM = Param("dim", _read_dims, "AXES", "An axis, a list such as 0,2, or all. Default: -1.")

NORM = Op(
    name="norm",
    summary="The p-norm over any axes.\ny = sum(abs(x)^p)^(1/p).",
    example="x.npy --p 1 --dim 0 -o lengths.npy",
    inputs=(),
    params=(
        P,
        DIM,
        Param("keepdims", bool, "", "Keep the reduced axes, with size 1. Default: kept."),
    ),
    outputs=("y",),
    infer=_infer,
    samples=_SAMPLES,
)
