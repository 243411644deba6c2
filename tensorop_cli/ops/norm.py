"""`(sum abs(x)^p)^(1/p)` over any axes."""

import math
import struct
from typing import TYPE_CHECKING, Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape, dense_layout, is_known
from tensorop_cli.core.text import format_shape
from tensorop_cli.ops.op import Call, Inference, Op, check_any_rank_has, positive_axis
from tensorop_cli.ops.params import Param, integers, number

if TYPE_CHECKING:
    from tensorop_cli.reductions.work import Work

ALL = "all"


def _read_dims(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str) and given.strip().lower() == ALL:
        return ALL
    dims = integers(given)
    if not dims:
        raise InputError("no axis is named", "Give an axis, a list such as 0,2, or all.")
    return dims


def _infer(call: Call) -> Inference:
    like, x, p = call.like, call.inputs["x"], call.params["p"]
    dims, keepdims, notes = call.params["dim"], call.params["keepdims"], []
    if dims is None:
        dims = ALL if like.norm_over_all_axes else (-1,)
        notes += [like.note("all axes are reduced")] * like.norm_over_all_axes
    if keepdims is None:
        keepdims = like.norm_keeps_axes
        notes += [like.note("the reduced axes are dropped")] * (not keepdims)

    signed, count_from = like.signed_extremes and math.isinf(p), None
    if signed:
        notes.append(like.note(f"p = {p} takes the signed {'maximum' if p > 0 else 'minimum'}"))
    if like.count_threshold is not None and -math.inf < p < like.count_threshold:
        notes.append(like.note(f"p = {p:g} counts the values of at least {like.count_threshold}"))
        # The framework compares in float32, where a stored 1e-5 is a little less than 1e-5.
        (count_from,) = struct.unpack("f", struct.pack("f", like.count_threshold))
    power = p if count_from is None else 0.0

    axes = dims if x.shape is None else _reduced_axes(dims, len(x.shape))
    shape: PartialShape | None = () if dims == ALL and not keepdims else None
    if x.shape is None and dims != ALL:
        check_any_rank_has(max(dims), "--dim")
        check_any_rank_has(min(dims), "--dim")
        _reject_repeats(dims, dims)
    if x.shape is not None:
        if any(x.shape[axis] == 0 for axis in axes) and not 0 <= power < math.inf:
            raise InputError(
                f"the norm with p = {p:g} of no elements is undefined, and x has shape "
                f"{format_shape(x.shape)}",
                "Reduce over other axes, or use a finite p from 0 up.",
            )
        sizes = enumerate(x.shape)
        shape = tuple(1 if a in axes else n for a, n in sizes if keepdims or a not in axes)

    def work() -> "Work":
        from tensorop_cli.reductions.p_norm import PNorm

        assert is_known(x.shape)
        return PNorm(axes, power, signed, count_from).work(x.shape, x.dtype, y.dtype)

    y = dense_layout(call.result_dtype(), shape)
    params = {"p": p, "dim": axes, "keepdims": keepdims}
    return Inference({"y": y}, params, work=work, notes=tuple(notes))


def _reduced_axes(dims: tuple[int, ...] | str, rank: int) -> tuple[int, ...]:
    # A scalar is taken as one element along axis 0.
    if isinstance(dims, str) or (rank == 0 and dims in ((0,), (-1,))):
        return tuple(range(rank))
    axes = tuple(sorted(positive_axis(dim, rank, "--dim") for dim in dims))
    _reject_repeats(dims, axes)
    return axes


def _reject_repeats(dims: tuple[int, ...], axes: tuple[int, ...]) -> None:
    if len(set(axes)) < len(axes):
        raise InputError(f"--dim {format_shape(dims)} names an axis twice", "Name each axis once.")


NORM = Op(
    name="norm",
    summary="The p-norm over any axes.\ny = sum(abs(x)^p)^(1/p).",
    example="x.npy --p 1 --dim 0 -o lengths.npy",
    inputs=(),
    params=(
        Param(
            "p",
            number,
            "NUMBER",
            "Any real power. 0 counts non-zeros; inf, -inf take the largest, smallest magnitude.",
            2.0,
        ),
        Param("dim", _read_dims, "AXES", "An axis, a list such as 0,2, or all. Default: -1."),
        Param("keepdims", bool, "", "Keep the reduced axes, with size 1. Default: kept."),
    ),
    outputs=("y",),
    infer=_infer,
)
