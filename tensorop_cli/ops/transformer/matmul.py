"""A product of matrices, either of which may be quantised in blocks."""

from collections.abc import Iterator
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT32, FLOATS
from tensorop_cli.core.params import Param, flag_of
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.ops.formulas import Convention, Formula, Shapes, Terms, formula_op
from tensorop_cli.ops.op import OpSample, SideInput
from tensorop_cli.ops.transformer import trials
from tensorop_cli.reference.params import PRECISION

_QUANTISING = {"x_scale": "x", "weight_scale": "weight", "weight_zero": "weight"}


def _matmul(xp: Any, t: Terms) -> Array:
    x = t.x if t.x_scale is None else t.x * t.x_scale
    weight = t.weight if t.weight_zero is None else t.weight - t.weight_zero
    weight = weight if t.weight_scale is None else weight * t.weight_scale
    y = x @ weight
    return y if t.bias is None else y + t.bias


def _rule(s: Shapes, t: Terms) -> None:
    if s.inputs["x"].dtype not in FLOATS:
        s.dtypes["y"] = FLOAT32
    ranks = {name: s.rank(name, 1) for name in ("x", "weight")}
    batch = s.leading(max(ranks.values()) - 2)
    rows, columns = ["M"] * (ranks["x"] > 1), ["N"] * (ranks["weight"] > 1)
    own = {"x": [*rows, "K"], "weight": [*columns, "K"] if t.transposed else ["K", *columns]}
    hint = "It is K x N, or N x K with --transposed."
    for name, last in own.items():
        first = batch[len(batch) - ranks[name] + len(last) :]
        s.has(name, " ".join([*(f"{each}?" for each in first), *last]), hint)
    s.gives("y", y := " ".join([*batch, *rows, *columns]))
    s.arranged(" ".join([*batch, *rows, "K", *columns]), independent=y)
    s.holds(y, 1)
    s.broadcasts("bias", y, "It must broadcast to the result.")
    for name, of in _QUANTISING.items():
        if name in s.inputs:
            _blocks(s, name, of)
            s.holds(" ".join(s.axes[of]), 1)


def _blocks(s: Shapes, name: str, of: str) -> None:
    own, whole = s.inputs[name].shape, s.inputs[of].shape
    if own is None or whole is None or own in ((), (1,)):
        s.broadcasts(name, " ".join(s.axes[of]))
        return
    fits = len(own) == len(whole) and all(
        count is None or size is None or count == size or (count and size % count == 0)
        for count, size in zip(own, whole, strict=True)
    )
    if not fits:
        problem = (
            f"it does not cut {s.label(of)}, of shape {format_shape(whole)}, into equal blocks"
        )
        hint = "It needs as many axes, each dividing that one. A slice adds one: 's.npy[:,None]'."
        raise s.error(name, problem, hint)
    s.has(name, " ".join(f"{axis}/" for axis in s.axes[of]))


def _conventions(t: Terms) -> Iterator[Convention]:
    given = [name for name in _QUANTISING if name in t.shapes]
    if "weight_zero" in given:
        fix = "subtract each block's zero point from the codes, before they are scaled"
        yield Convention("step-skipped", "it left out the zero points", fix, {"weight_zero": None})
    if "bias" in t.shapes:
        fix = "add the bias once, after the loop over K"
        yield Convention("step-skipped", "it left out the bias", fix, {"bias": None})
    for axis in "KNM":
        blocked = tuple(name for name in given if t.shapes[name].get(axis, 1) > 1)
        scales = tuple(name for name in blocked if name.endswith("scale"))
        for names in filter(None, dict.fromkeys((*zip(blocked), scales, blocked))):
            yield Convention(
                "scale-misplaced",
                f"along {axis}, the first of {format_list(map(flag_of, names))} served for all",
                f"load each block's own, at the tile's offset along {axis} over the block's length",
                reads=dict.fromkeys(names, (axis, lambda index: 0 * index)),
            )


_FIXES = {
    "half-accumulation": "keep the accumulator in float32 for all of K, and round once to store it",
    "partial-sum": "loop over ceil(K / block) slices, and load zeros past the end of the last",
    "tail-unwritten": "launch ceil(M / tile) by ceil(N / tile) tiles, and mask those at the edges",
}
OPS = (
    formula_op(
        Formula(_matmul, _rule, _conventions, _FIXES, trials=trials.MATMUL, draw=trials.matmul),
        "matmul",
        "Multiply matrices, which may be quantised in blocks.\n"
        "y = x @ weight + bias, where a code's value is (code - zero) * scale.",
        "x.npy --weight x.npy --transposed -o y.npy",
        inputs=(
            SideInput("weight", "K x N. Earlier axes broadcast with those of x.", required=True),
            SideInput("bias", "Added to the product."),
            SideInput("x_scale", "Of x's rank; each axis cuts x's into blocks.", on_request=True),
            SideInput("weight_scale", "The same for the weight.", on_request=True),
            SideInput("weight_zero", "The weight's zero points, in blocks.", on_request=True),
        ),
        params=(
            Param("transposed", bool, "", "The weight is N x K, as in a linear layer.", False),
            PRECISION,
        ),
        samples=(
            OpSample((19, 40), {}, {"weight": (2, 40, 23), "bias": (23,)}),
            OpSample(
                (19, 48),
                {"transposed": True},
                {
                    "weight": (24, 48),
                    "x_scale": (19, 2),
                    "weight_scale": (4, 3),
                    "weight_zero": (24, 1),
                },
                indices={"weight": 16, "weight_zero": 16},
            ),
        ),
    ),
)
