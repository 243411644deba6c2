"""Cross-entropy from logits and the indices of classes, and its gradient."""

from collections.abc import Iterator
from functools import partial
from math import nan, prod
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape
from tensorop_cli.core.params import Param, choice, integer, number
from tensorop_cli.ops.formulas import (
    Convention,
    Formula,
    Shapes,
    Terms,
    formula_op,
    statistic_dtype,
)
from tensorop_cli.ops.op import OpSample, SideInput, positive_axis
from tensorop_cli.ops.transformer import common, trials


def _logits(xp: Any, t: Terms) -> tuple[Array, Array, Array | None]:
    """Less each row's maximum; with the log of their sum of exp, and the softcap's tanh."""
    logits, squashed = common.capped(xp, t.x, t.softcap)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted, xp.log(xp.exp(shifted).sum(-1, keepdims=True)), squashed


def _forward(xp: Any, t: Terms) -> Array:
    shifted, log_total, _ = _logits(xp, t)
    target = t.target[..., None].astype("int64")
    kept = target != t.ignore_index
    losses = log_total - xp.take_along_axis(shifted, xp.where(kept, target, 0), -1)
    losses = xp.where(kept, losses, 0.0)
    if t.label_smoothing:
        smooth = log_total - shifted.sum(-1, keepdims=True) / shifted.shape[-1]
        smooth = smooth if t.smooths_ignored else xp.where(kept, smooth, 0.0)
        losses = (1 - t.label_smoothing) * losses + t.label_smoothing * smooth
    if t.reduction == "none":
        return losses[..., 0]
    return losses.sum() / t.count if t.count != 1 else losses.sum()


def _backward(xp: Any, t: Terms) -> Array:
    shifted, log_total, squashed = _logits(xp, t)
    target = t.target[..., None].astype("int64")
    p, own = xp.exp(shifted - log_total), xp.where(t.classes == target, 1.0, 0.0)
    evenly = t.label_smoothing / shifted.shape[-1]
    dx = p - (own * (1 - t.label_smoothing) + evenly if evenly else own)
    ignored = t.label_smoothing * p - evenly if t.smooths_ignored else 0.0
    dx = xp.where(target != t.ignore_index, dx, ignored)
    dx = dx if squashed is None else dx * (1 - squashed * squashed)
    dx = dx if t.dy is None else dx * t.dy[..., None]
    return dx / t.count if t.count > 1 else dx


def _rule(is_gradient: bool, s: Shapes, t: Terms) -> None:
    common.require_integers(s, "target", "Give the index of each row's class.")
    t.count, t.smooths_ignored = 1, False
    s.dtypes["loss"] = statistic_dtype(s.inputs["x"].dtype)
    if t.reduction != "none":
        s.gives("loss", "")
    rank = s.rank("x", 1)
    t.dim = _class_axis(s) if t.dim is None else positive_axis(t.dim, rank, "--dim")
    axes = ["rows"] * 2 if rank == 2 else s.leading(rank)
    axes[t.dim] = "classes"
    rows = " ".join(each for each in axes if each != "classes")
    s.has("x", " ".join(axes))
    s.has("target", rows, "Give it the shape of x without the classes' axis, which --dim names.")
    if s.size("classes") == 0:
        raise s.error("x", "it has no classes")
    s.arranged(f"{rows} classes", independent=rows)
    s.holds(f"{rows} classes", 2 + 3 * is_gradient + 2 * bool(t.softcap))
    if t.reduction == "none":
        s.gives("loss", rows)
        s.has("dy", rows, "With --reduction none, it has the shape of --target.")
    elif "dy" in s.inputs:
        if any(size not in (1, None) for size in s.inputs["dy"].shape or ()):
            raise s.error("dy", f"the {t.reduction} is one number", "Or give --reduction none.")
        s.broadcasts("dy", rows)
    s.gives_gradient("dx", "x")


def _class_axis(s: Shapes) -> int:
    """PyTorch's, unless only the last fits the targets."""
    shape = s.inputs["x"].shape or ()
    if len(shape) < 3:
        return len(shape) - 1
    s.rank("target")
    second, last = (
        _may_equal(s.inputs["target"].shape or (), shape[:axis] + shape[axis + 1 :])
        for axis in (1, len(shape) - 1)
    )
    if second and last:
        s.notes.append("the classes are along axis 1, as in PyTorch; --dim -1 takes the last")
    return 1 if second else len(shape) - 1


def _may_equal(a: PartialShape, b: PartialShape) -> bool:
    return len(a) == len(b) and all(
        None in pair or pair[0] == pair[1] for pair in zip(a, b, strict=True)
    )


def _survey(survey: Any, t: Terms) -> None:
    classes, ignored = t.sizes["classes"], t.ignore_index
    survey.refuse(
        "target",
        lambda target: ((target < 0) | (target >= classes)) & (target != ignored),
        f"x has {classes} classes",
        f"Give classes from 0 to {classes - 1}, or the --ignore-index, which is {ignored}.",
    )
    if t.reduction == "mean":
        t.count = survey.number_of("target", lambda target: target != ignored)


def _conventions(t: Terms) -> Iterator[Convention]:
    miscounted, rows = partial(Convention, "wrong-count"), prod(t.shapes["target"].values())
    fix = "leave each ignored row out of the sum, the smoothing and the count"
    if t.reduction == "mean":
        evidence = f"it divided by all {rows:,} rows, not by the {t.count:,} that count"
        yield miscounted(evidence, fix, {"count": rows}, figures={"count": rows})
        yield miscounted("it took the sum", "divide by the number of rows that count", {"count": 1})
    if t.label_smoothing:
        evidence = "ignored rows had a share in the smoothing"
        yield miscounted(evidence, fix, {"smooths_ignored": True})
        if t.reduction == "mean":
            yield miscounted(
                f"{evidence} and the count", fix, {"smooths_ignored": True, "count": rows}
            )
        fix = "give the target 1 - smoothing, and every class smoothing / classes more"
        yield Convention("step-skipped", "it left out the smoothing", fix, {"label_smoothing": 0})
    yield from common.softcap_conventions(t)
    axes = [axis for axis in t.sizes if axis != "classes"]
    if t.reduction == "none" and axes and "dy" in t.shapes:
        evidence = "the first token's dy served for all"
        reads = {"dy": (axes[-1], lambda row: 0 * row)}
        yield Convention(
            "mixed-rows", evidence, "add each row's offset to the load of dy", {}, reads
        )


def _read_smoothing(given: Any) -> float:
    if not 0 <= (share := number(given)) <= 1:
        raise InputError(f"{share:g} is out of range", "Give a number from 0 to 1.")
    return share


_FIXES = {
    "rounded-early": "subtract 1 from the target's probability in float32, and round only to store",
    "not-finite": "while a row's maximum so far is -inf, subtract 0 instead",
    "partial-sum": "loop over ceil(classes / block) blocks, and load -inf past the end",
    "padding-counted": "load -inf, not 0, past the last class",
}
_FORMULA = Formula(
    _forward,
    partial(_rule, False),
    _conventions,
    _FIXES,
    as_stored=("target",),
    survey=_survey,
    when_empty=lambda t: nan if t.reduction == "mean" else 0.0,
    trials=trials.LOSS,
    draw=trials.loss,
)
_TARGET = SideInput("target", "Each row's class, as an integer.", required=True)
_PARAMS = (
    Param("ignore_index", integer, "INT", "The target of a row that does not count.", -100),
    Param("label_smoothing", _read_smoothing, "NUMBER", "The share spread over all classes.", 0.0),
    common.SOFTCAP,
    choice("reduction", ("none", "mean", "sum"), "Over the rows that count.", "mean"),
    Param("dim", integer, "INT", "The classes' axis. Default: 1, or the last if only that fits."),
)
_SAMPLES = (
    OpSample((9, 210), {"ignore_index": 1}, {"target": (9,)}, indices={"target": 4}),
    OpSample(
        (2, 5, 70),
        {"label_smoothing": 0.1, "softcap": 5, "reduction": "none"},
        {"target": (2, 5)},
        indices={"target": 70},
    ),
)
OPS = (
    formula_op(
        _FORMULA,
        "cross-entropy",
        "The loss of logits against the right classes.\nloss = log(sum(exp(x))) - x[target].",
        "x.npy --target target.npy --label-smoothing 0.1 -o loss.npy",
        inputs=(_TARGET,),
        params=_PARAMS,
        outputs=("loss",),
        samples=_SAMPLES,
    ),
    formula_op(
        _FORMULA._replace(
            function=_backward, rule=partial(_rule, True), positions={"classes": "classes"}
        ),
        "cross-entropy-backward",
        "The gradient of cross-entropy.\ndx = (softmax(x) - onehot(target)) * dy.",
        "x.npy --target target.npy -o dx.npy",
        inputs=(_TARGET, SideInput("dy", "The gradient of the loss, in its shape. Default: 1.")),
        params=_PARAMS,
        outputs=("dx",),
        samples=(_SAMPLES[0], _SAMPLES[1]._replace(sides={"target": (2, 5), "dy": (2, 5)})),
    ),
)
