"""Rotary position embeddings."""

from collections.abc import Iterator
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, finite_number, positive_integer
from tensorop_cli.ops.formulas import Convention, Formula, Shapes, Terms, formula_op
from tensorop_cli.ops.op import OpSample, SideInput
from tensorop_cli.ops.transformer import common, trials

_USUAL_THETA = 10000.0


def _rope(xp: Any, t: Terms) -> Array:
    x, width = t.x, t.rotary_dim
    positions = t.token_positions if t.positions is None else t.positions
    if t.cos is None:
        frequencies = t.theta ** (xp.arange(0, width, 2) / -t.frequency_width)
        angles = positions[..., None] * frequencies
        tables = xp.cos(angles), xp.sin(angles)
    else:
        tables = (t.cos[positions], t.sin[positions]) if t.looks_up else (t.cos, t.sin)
    # A table for each batch entry serves all of its heads.
    cos, sin = (
        each.reshape(each.shape[:1] + (1,) * (x.ndim - 3) + each.shape[1:])
        if each.ndim > 2
        else each
        for each in tables
    )
    first, second = slice(0, width // 2), slice(width // 2, width)
    if t.interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)
    of_a, of_b = (first, second) if cos.shape[-1] == width else (slice(None), slice(None))
    a, b = x[..., first], x[..., second]
    pair = a * cos[..., of_a] - b * sin[..., of_a], b * cos[..., of_b] + a * sin[..., of_b]
    if t.interleaved:
        pair = (xp.stack(pair, -1).reshape((*x.shape[:-1], width)),)  # type: ignore[assignment]
    return xp.concatenate([*pair, x[..., width:]], -1)


def _rule(s: Shapes, t: Terms) -> None:
    has_tables = "cos" in s.inputs
    if has_tables != ("sin" in s.inputs):
        raise InputError("--cos and --sin go together", "Give both, or neither.")
    if has_tables and t.theta is not None:
        raise InputError("give --theta, or --cos and --sin, not both", "Each gives the angles.")
    t.theta = None if has_tables else t.theta or _USUAL_THETA
    batch, heads = common.batch_and_heads(s, t)
    s.has("x", pattern := common.in_format(t, batch, heads, "tokens", "width"))
    s.gives("y", pattern)
    t.rotary_dim = t.frequency_width = rotary = t.rotary_dim or s.size("width")
    if rotary is not None and rotary % 2:
        hint = "Give an even --rotary-dim: the elements turn in pairs."
        raise InputError(f"the rotary width is {rotary}, which is odd", hint)
    if rotary is not None and (width := s.size("width")) is not None and rotary > width:
        raise s.error("x", f"--rotary-dim {rotary} is more than its width")
    # In bshd with no batch, nothing comes before the tokens.
    outer = [f"{each}?" for each in (batch or heads * (t.format == "bhsd"))[:1]]
    if "positions" in s.inputs:
        hint = "Give (tokens,) or (batch, tokens)."
        s.has("positions", " ".join([*outer * (s.rank("positions") > 1), "tokens"]), hint)
    rows = " ".join([*batch, *heads, "tokens"])
    s.arranged(f"{rows} table_rows width angles", independent=rows)
    s.holds(f"{rows} width", 2)
    s.holds(
        " ".join([*(each[:-1] for each in outer if "positions" in s.inputs), "tokens width"]), 4
    )
    if has_tables:
        _tables(s, t, outer)


def _tables(s: Shapes, t: Terms, outer: list[str]) -> None:
    common.require_integers(s, "positions", "They are rows of --cos and --sin.")
    shape, tokens = s.inputs["cos"].shape, s.size("tokens")
    is_flat = s.rank("cos") < 3
    t.looks_up = "positions" in s.inputs or (
        is_flat and shape is not None and shape[:1] != (tokens,)
    )
    rows = ["table_rows"] if t.looks_up else [*outer * (not is_flat), "tokens"]
    hint = "Give (positions, angles) or, without --positions, (batch, tokens, angles)."
    for name in ("cos", "sin"):
        s.has(name, " ".join([*rows, "angles"]), hint)
    angles, rotary, count = s.size("angles"), t.rotary_dim, s.size("table_rows")
    if angles is not None and rotary is not None and rotary not in (angles, 2 * angles):
        hint = "Give --rotary-dim if only a part of each head turns."
        raise s.error("cos", f"a rotary width of {rotary} needs {rotary // 2} columns", hint)
    if "positions" not in s.inputs and count is not None and count < (tokens or 0):
        raise s.error("cos", f"it has fewer rows than x's {tokens} tokens")


def _survey(survey: Any, t: Terms) -> None:
    if {"cos", "positions"} <= t.shapes.keys():
        count = t.sizes["table_rows"]
        complaint, hint = f"--cos has {count} rows", f"Give positions from 0 to {count - 1}."
        survey.refuse("positions", lambda at: (at < 0) | (at >= count), complaint, hint)


def _conventions(t: Terms) -> Iterator[Convention]:
    half, width = t.rotary_dim // 2, t.sizes["width"]
    pairings = [f"element i with i + {half}", "element 2i with 2i + 1"]
    wrong, right = pairings if t.interleaved else pairings[::-1]
    terms = {"interleaved": not t.interleaved}
    yield Convention("wrong-pairing", f"it paired {wrong}", f"pair {right}", terms)
    if "positions" in t.shapes:
        fix = "take each token's given position: with a cache, they start at its length"
        yield Convention("index-shifted", "the positions began at 0", fix, {"positions": None})
    if len(t.shapes.get("positions", ())) > 1:
        reads = {"positions": (next(iter(t.sizes)), lambda entry: 0 * entry)}
        evidence = "the first batch entry's positions served for all"
        yield Convention("index-shifted", evidence, "load each entry's own positions", reads=reads)
    if t.theta and t.rotary_dim < width:
        fix = (
            f"use theta ** (-2i / {t.rotary_dim}), and turn only the first {t.rotary_dim} elements"
        )
        evidence = f"the frequencies used the head's width, {width}, for the rotary width"
        figures = {"estimate": t.theta ** (t.rotary_dim / width)}
        yield Convention("wrong-constant", evidence, fix, {"frequency_width": width}, {}, figures)
        if width % 2 == 0:
            terms = dict.fromkeys(("rotary_dim", "frequency_width"), width)
            yield Convention("wrong-constant", "it turned the whole head", fix, terms)


def _read_theta(given: Any) -> float:
    if (theta := finite_number(given)) <= 0:
        raise InputError(f"{theta:g} is not above 0", "Give the base, such as 10000.")
    return theta


_FIXES = {
    "rounded-early": "keep the positions, the frequencies and their product in float32",
    "wrong-constant": "pass the model's theta: angle i is position * theta ** (-2i / d)",
}
OPS = (
    formula_op(
        Formula(
            _rope,
            _rule,
            _conventions,
            _FIXES,
            as_stored=("positions",),
            positions={"token_positions": "tokens"},
            survey=_survey,
            trials=trials.ROPE,
            draw=trials.rope,
        ),
        "rope",
        "Turn pairs of elements by their token's position.\n"
        "Pair i turns by position * theta ** (-2i / d), where d is the rotary width.",
        "x.npy --theta 500000 -o y.npy",
        inputs=(
            SideInput(
                "positions", "Of the tokens, perhaps for each batch entry. Default: 0, 1, ..."
            ),
            SideInput("cos", "In place of --theta: a row for each position.", on_request=True),
            SideInput("sin", "As --cos.", on_request=True),
        ),
        params=(
            Param("theta", _read_theta, "NUMBER", "The frequencies' base. Default: 10000."),
            Param("interleaved", bool, "", "Pair neighbours, and not the two halves.", False),
            Param("rotary_dim", positive_integer, "INT", "How many elements turn. Default: all."),
            common.FORMAT,
        ),
        samples=(
            OpSample((2, 3, 11, 16), {"rotary_dim": 8}),
            OpSample(
                (2, 11, 3, 16),
                {"interleaved": True, "format": "bshd"},
                {"positions": (2, 11), "cos": (40, 8), "sin": (40, 8)},
                indices={"positions": 40},
            ),
        ),
    ),
)
