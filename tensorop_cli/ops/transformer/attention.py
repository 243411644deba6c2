"""Scaled dot-product attention, and its gradients."""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any, Generic, NamedTuple, TypeVar

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, choice, finite_number, positive_integer
from tensorop_cli.ops.formulas import (
    Convention,
    Formula,
    Shapes,
    Terms,
    formula_op,
    statistic_dtype,
)
from tensorop_cli.ops.op import OpSample, SideInput
from tensorop_cli.ops.transformer import common, trials
from tensorop_cli.reference.params import PRECISION

_Array = TypeVar("_Array")


class Attended(NamedTuple, Generic[_Array]):
    """From `attention`. `lse` is the log of each query's sum of exp(score)."""

    y: _Array
    lse: _Array


class AttentionGradients(NamedTuple, Generic[_Array]):
    dq: _Array
    dk: _Array
    dv: _Array


def _scores(xp: Any, t: Terms) -> tuple[Array, Array | None]:
    """With the softcap's tanh."""
    scores, squashed = common.capped(xp, t.x @ xp.swapaxes(t.k, -1, -2) * t.scale, t.softcap)
    if t.mask is not None:
        scores = xp.where(t.mask, scores, t.hidden) if t.mask.dtype == bool else scores + t.mask
    if t.causal or t.window:
        own = t.query_positions[:, None] + t.offset
        seen = t.key_positions <= own
        seen = seen & (t.key_positions > own - t.window) if t.window else seen
        scores = xp.where(seen, scores, t.hidden)
    return scores, squashed


def _softmax(xp: Any, t: Terms, scores: Array) -> tuple[Array, Array, Array]:
    """With each row's maximum, and its sum of exp(score - maximum)."""
    top = scores.max(-1, keepdims=True) if scores.shape[-1] else scores.sum(-1, keepdims=True)
    sinks = None if t.sinks is None else t.sinks[..., None, None]
    top = top if sinks is None else xp.maximum(top, sinks)
    top = xp.where(top == -inf, 0.0, top)
    powers = xp.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = total if sinks is None else total + xp.exp(sinks - top)
    return powers / xp.where(total == 0, 1.0, total), top, total


def _forward(xp: Any, t: Terms) -> tuple[Array, Array]:
    p, top, total = _softmax(xp, t, _scores(xp, t)[0])
    return p @ t.v, (top + xp.log(total))[..., 0]


def _backward(xp: Any, t: Terms) -> tuple[Array, Array, Array]:
    scores, squashed = _scores(xp, t)
    p, top, total = _softmax(xp, t, scores)
    dp = t.dy @ xp.swapaxes(t.v, -1, -2)
    mean = (t.dy * (p @ t.v) if xp.is_judged else p * dp).sum(-1, keepdims=True)
    if xp.is_judged:  # Flash attention starts from y and lse, and computes the scores again.
        p = xp.exp(_scores(xp, t)[0] - top - xp.log(xp.where(total == 0, 1.0, total)))
    ds = p * (dp - mean)
    ds = ds if squashed is None else ds * (1 - squashed * squashed)
    dk = xp.swapaxes(ds, -1, -2) @ t.x
    return ds @ t.k * t.scale, dk * t.scale, xp.swapaxes(p, -1, -2) @ t.dy


def _rule(s: Shapes, t: Terms) -> None:
    if "mask" in s.inputs and (dtype := s.inputs["mask"].dtype).kind == "int":
        hint = "Give booleans, as with mask.npy@bool for bytes, or floats to add."
        raise InputError(f"--mask is {dtype}, which may mean to keep or to add", hint)
    s.dtypes["lse"] = statistic_dtype(s.inputs["x"].dtype)
    batch, heads = common.batch_and_heads(s, t)
    shared = [f"{each}?" for each in batch], [f"{each}/" for each in heads]
    hint = f"With --format {t.format}, each group of q's heads shares one head of k and of v."
    s.has("x", common.in_format(t, batch, heads, "queries", "width"))
    s.has("k", common.in_format(t, *shared, "keys", "width"), hint)
    s.has("v", common.in_format(t, *shared, "keys", "v_width"), hint)
    s.has("dy", y := common.in_format(t, batch, heads, "queries", "v_width"))
    rows = " ".join([*batch, *heads, "queries"])
    s.broadcasts("mask", f"{rows} keys", "It must broadcast to (batch, heads, queries, keys).")
    s.broadcasts("sinks", " ".join(heads), "Give one number for each of q's heads.")
    s.arranged(f"{rows} keys width v_width", independent=rows)
    s.holds(f"{rows} keys", 3 + 3 * ("dy" in s.inputs) + bool(t.softcap))
    if t.scale is None and (width := s.size("width")) is not None:
        t.scale = max(width, 1) ** -0.5
    if t.align == "bottom-right" and not (t.causal or t.window):
        s.notes.append("--align changes nothing without --causal or --window")
    t.hidden = -inf
    t.offset = ((s.size("keys") or 0) - (s.size("queries") or 0)) * (t.align == "bottom-right")
    if "dy" not in s.inputs:
        s.gives("y", y)
        s.gives("lse", rows)
        return
    s.holds(" ".join([*batch, *heads, "keys width"]), 2)
    s.holds(" ".join([*batch, *heads, "keys v_width"]), 2)
    for name, of in (("dq", "x"), ("dk", "k"), ("dv", "v")):
        s.gives_gradient(name, of)


def _conventions(t: Terms) -> Iterator[Convention]:
    misplaced, extra = partial(Convention, "mask-misplaced"), t.sizes["keys"] - t.sizes["queries"]
    if (t.causal or t.window) and extra:
        other = "top-left" if t.offset else "bottom-right"
        fix = "let query i see the keys up to i" + " + (keys - queries)" * bool(t.offset)
        yield misplaced(f"the mask were aligned {other}", fix, {"offset": extra - t.offset})
    if t.window:
        fix, n = "keep the keys j with 0 <= i - j < window, where i is the query's place", t.window
        for words, ahead, length in (
            ("were one key too long", 0, n + 1),
            ("were one key too short", 0, n - 1),
            ("lay after the query", n - 1, n),
            ("lay after the query, and were one key too long", n, n + 1),
            ("lay on both sides of the query", n - 1, 2 * n - 1),
            ("were ignored", 0, None),
        ):
            terms = {"causal": True, "offset": t.offset + ahead, "window": length}
            yield misplaced(f"the window {words}", fix, terms)
    if t.causal or t.window:
        fix = "set each score after the query's own key to -inf, before the maximum is taken"
        yield misplaced("it had no causal mask", fix, {"causal": False, "window": None})
    else:
        for offset in dict.fromkeys((0, extra)):
            flags = "--causal" + " --align bottom-right" * bool(offset)
            fix = f"turn the kernel's causal mask off, or check with {flags} if it is meant"
            yield misplaced("it had a causal mask", fix, {"causal": True, "offset": offset})
    if t.softcap and (t.causal or t.window or "mask" in t.shapes):
        fix = "apply the softcap first, and then the mask"
        yield misplaced("the softcap came after the mask", fix, {"hidden": -t.softcap})
    if t.causal or t.window or "mask" in t.shapes:
        evidence = "a finite number stood for -inf, so a query with no key took the mean of V"
        yield misplaced(
            evidence, "hide with -inf, and store zeros for such a row", {"hidden": -1e30}
        )
    yield from common.softcap_conventions(t)
    if "sinks" in t.shapes:
        fix = "add exp(sink - maximum) to each row's sum, once"
        yield Convention("step-skipped", "it left out the sinks", fix, {"sinks": None})
    heads = t.sizes.get("heads", 1)
    if 1 < (own := t.shapes["k"].get("heads", 1)) < heads:
        yield Convention(
            "wrong-pairing",
            f"query head h read K and V head h % {own}",
            f"read K and V head h // {heads // own}: consecutive query heads share one",
            reads=dict.fromkeys("kv", ("heads", lambda h: h % own)),
        )


_FIXES = {
    "partial-sum": "loop over ceil(keys / block) blocks, and mask the last one past the end",
    "padding-counted": "set the scores of keys past the end to -inf, not 0, before the maximum",
    "not-finite": "where a row's maximum is -inf, subtract 0; where its sum is 0, store zeros",
    "rounded-early": "keep the scores in float32, and apply the scale to them, after Q @ K^T",
    "mask-misplaced": "check the mask's test and offset, and hide a score with -inf itself",
    "wrong-constant": "find that number; only the scores are scaled, by 1 / sqrt(width) or --scale",
}
_FORMULA = Formula(
    _forward,
    _rule,
    _conventions,
    _FIXES,
    as_stored=("mask",),
    positions={"query_positions": "queries", "key_positions": "keys"},
    trials=trials.ATTENTION,
    draw=trials.attention,
)
_INPUTS = (
    SideInput("k", "The keys. Consecutive heads of q share one of theirs.", required=True),
    SideInput("v", "The values, which may have another width.", required=True),
    SideInput("mask", "Over (batch, heads, queries, keys): true keeps, and a float is added."),
    SideInput("sinks", "For each head, one more score, which has no value."),
)
_PARAMS = (
    Param("causal", bool, "", "A query sees no key after its own.", False),
    choice("align", ("top-left", "bottom-right"), "Which key is a query's own.", "top-left"),
    Param("window", positive_integer, "INT", "A query sees so many keys, ending with its own."),
    Param("scale", finite_number, "NUMBER", "Multiplies the scores. Default: 1 / sqrt(width)."),
    common.SOFTCAP,
    common.FORMAT,
    PRECISION,
)
_KV = {"k": (2, 2, 19, 8), "v": (2, 2, 19, 6)}
_SAMPLES = (
    OpSample((2, 4, 13, 8), {"causal": True, "align": "bottom-right", "scale": 0.05}, _KV),
    OpSample((2, 4, 13, 8), {"window": 5, "softcap": 3}, _KV | {"mask": (13, 19), "sinks": (4,)}),
)
_ATTENTION = formula_op(
    _FORMULA,
    "attention",
    "Scaled dot-product attention, with masks and shared heads.\n"
    "y = softmax(scale * q @ k^T + mask) @ v. A query that sees no key gives zeros.",
    "x.npy --k x.npy --v x.npy --causal -o y.npy",
    inputs=_INPUTS,
    params=_PARAMS,
    outputs=Attended._fields,
    returns=Attended,
    samples=_SAMPLES,
    main_input="q",
)
OPS = (
    _ATTENTION,
    formula_op(
        _FORMULA._replace(function=_backward),
        "attention-backward",
        "The gradients of attention.",
        "x.npy --k x.npy --v x.npy --dy dy.npy --causal -o grads.h5",
        inputs=(*_INPUTS, SideInput("dy", "The gradient of y, in its shape.", required=True)),
        params=_PARAMS,
        outputs=AttentionGradients._fields,
        returns=AttentionGradients,
        samples=tuple(s._replace(sides={**s.sides, "dy": (2, 4, 13, 6)}) for s in _SAMPLES),
        main_input="q",
    ),
)
