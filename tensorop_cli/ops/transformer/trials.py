"""The inputs on which these ops' kernels go wrong."""

from math import inf
from typing import Any

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.ops.formulas import OpTrial, Terms

_CAUSAL = {"causal": True}
_DECODING = _CAUSAL | {"align": "bottom-right"}
_EDGES = (1, 7, 31, 33, 64, 127, 129, 257)


def _sweep(axis: str, sizes: tuple[int, ...], **others: Any) -> tuple[OpTrial, ...]:
    return tuple(OpTrial(f"{axis}={size}", "", {axis: size}, **others) for size in sizes)


ATTENTION = (
    OpTrial(
        "plain", "most faults", {"batch": 2, "heads": 2, "queries": 40, "keys": 40, "width": 64}
    ),
    OpTrial(
        "blocks", "the last block of keys, and the running maximum", {"queries": 33, "keys": 130}
    ),
    OpTrial("long", "the same with large blocks", {"batch": 1, "queries": 9, "keys": 1100}),
    OpTrial("causal", "the mask's edge", {"queries": 130, "keys": 130}, _CAUSAL),
    OpTrial("top-left", "the mask's corner", {"queries": 5, "keys": 70}, _CAUSAL),
    OpTrial("decoding", "the mask's corner", {"queries": 3, "keys": 128}, _DECODING),
    OpTrial("window", "the window's ends", {"queries": 130, "keys": 130}, _CAUSAL | {"window": 24}),
    OpTrial(
        "late-window", "the window's ends", {"queries": 5, "keys": 300}, _DECODING | {"window": 65}
    ),
    OpTrial("groups", "which head of K and V is read", {"heads": 6}, values="groups"),
    OpTrial("one-group", "", {"heads": 3}, values="groups"),
    OpTrial("peaked", "where the scale is applied", {"keys": 130, "width": 128}, values="peaked"),
    OpTrial("scale", "", {"keys": 130}, {"scale": 0.19}, values="peaked"),
    OpTrial("softcap", "scores near the cap", {}, _CAUSAL | {"softcap": 20.0}, values="peaked"),
    OpTrial("low", "a number that stands for -inf", {}, _CAUSAL, values="low"),
    OpTrial("low-mask", "the same in a mask", sides=("mask",), values="low"),
    OpTrial("empty-rows", "queries that see no key", {"queries": 70, "keys": 33}, _DECODING),
    OpTrial("mask", "masked rows and blocks", {"keys": 200}, sides=("mask",)),
    OpTrial("added-mask", "a mask of floats", {"keys": 70}, sides=("mask",), values="added"),
    OpTrial("sinks", "the sinks", {"keys": 70}, _CAUSAL, ("sinks",)),
    OpTrial("narrow-v", "", values="narrow v"),
    OpTrial("bshd", "", {"heads": 6}, {"format": "bshd"}, values="groups"),
    *_sweep("queries", (1, 65, 257), params=_CAUSAL),
    *_sweep("keys", _EDGES),
    *_sweep("width", (16, 32, 80, 96, 256)),
)


def attention(rng: Any, t: Terms) -> dict[str, Array]:
    batch, heads, m, n, width = t.sizes.values()
    shared = heads // 3 if t.values == "groups" and heads % 3 == 0 else heads
    v_width = max(width // 2, 1) if t.values == "narrow v" else width
    q, k = rng.normal(size=(batch, heads, m, width)), rng.normal(size=(batch, shared, n, width))
    v, dy = (
        rng.normal(size=(batch, shared, n, v_width)),
        rng.normal(size=(batch, heads, m, v_width)),
    )
    if t.values == "peaked":
        q, k = 4 * q, 4 * k
    elif t.values == "low":
        q, k = -150 * abs(q), 150 * abs(k)
    mask = rng.random((batch, heads, m, n)) < 0.7
    mask[..., -1] = True
    if t.name == "mask":
        mask[..., 1::5, : n * 3 // 4] = mask[..., 2::7, :] = False
    if t.values == "added":
        mask = namespace(q).where(mask, rng.normal(size=mask.shape), -inf)
    found = {"x": q, "k": k, "v": v, "dy": dy}
    return _in_format(found, t) | {"mask": mask, "sinks": rng.normal(size=heads) + 2}


def _in_format(arrays: dict[str, Array], t: Terms) -> dict[str, Array]:
    return {n: each.swapaxes(1, 2) if t.format == "bshd" else each for n, each in arrays.items()}


ROPE = (
    OpTrial("plain", "most faults", {"batch": 2, "heads": 3, "tokens": 40, "width": 64}),
    OpTrial("long", "positions past 256", {"batch": 1, "heads": 1, "tokens": 1100}),
    OpTrial("cache", "positions that start late", sides=("positions",), values="late"),
    OpTrial("ragged", "each entry's own positions", sides=("positions",), values="ragged"),
    OpTrial("interleaved", "", params={"interleaved": True}),
    OpTrial("theta", "", {"tokens": 300}, {"theta": 500000.0}),
    OpTrial("partial", "", {"tokens": 300}, {"rotary_dim": 32}),
    OpTrial("partial-interleaved", "", {}, {"rotary_dim": 16, "interleaved": True}),
    OpTrial("tables", "", sides=("positions", "cos", "sin"), values="late"),
    OpTrial("bshd", "", params={"format": "bshd"}),
    *_sweep("tokens", (1, 33, 129)),
    *_sweep("heads", (1, 33)),
    *_sweep("width", (2, 16, 80, 96, 128, 256)),
)


def rope(rng: Any, t: Terms) -> dict[str, Array]:
    x = rng.normal(size=tuple(t.sizes.values()))
    xp, (batch, _, tokens, width) = namespace(x), x.shape
    positions = xp.arange(tokens) + 1000 * (t.values == "late")
    if t.values == "ragged":
        positions = positions + rng.integers(3000, size=(batch, 1))
    rotary = t.rotary_dim or width
    rows = xp.arange(positions.max() + 1 if "positions" in t.sides else tokens)
    angles = rows[:, None] * 1e4 ** -(xp.arange(0, rotary, 2) / rotary)
    tables = {"positions": positions, "cos": xp.cos(angles), "sin": xp.sin(angles)}
    return _in_format({"x": x}, t) | tables


_INT4 = ("weight_scale", "weight_zero")
MATMUL = (
    OpTrial("plain", "most faults", {"M": 64, "N": 96, "K": 128}),
    OpTrial("edges", "the tail of K, and the edge tiles", {"M": 131, "N": 133, "K": 141}),
    OpTrial("deep", "the accumulator's dtype", {"M": 24, "N": 40, "K": 4096}),
    OpTrial("bias", "the bias", {"K": 300}, sides=("bias",)),
    OpTrial("transposed", "", params={"transposed": True}),
    OpTrial("int8", "", {"K": 512}, sides=("weight_scale",)),
    OpTrial("int4", "each block's scale and zero point", {"M": 20, "K": 512}, sides=_INT4),
    OpTrial("int4-transposed", "", {"M": 20, "K": 512}, {"transposed": True}, _INT4),
    OpTrial("both", "", {"K": 512}, sides=("x_scale", "weight_scale")),
    *_sweep("M", (1, 7, 33, 257)),
    *_sweep("N", (1, 7, 33, 257)),
    *_sweep("K", (*_EDGES, 1030)),
)


def matmul(rng: Any, t: Terms) -> dict[str, Array]:
    m, n, k = t.sizes.values()
    blocks = k // 128 if k % 128 == 0 else 1
    x, weight = rng.normal(size=(m, k)), rng.normal(size=(k, n))
    if "x_scale" in t.sides:
        x = rng.integers(-127, 128, (m, k), "int8")
    if "weight_zero" in t.sides:
        weight = rng.integers(0, 16, (k, n), "uint8")
    elif "weight_scale" in t.sides:
        weight = rng.integers(-127, 128, (k, n), "int8")
    scales = rng.uniform(0.005, 0.03, (blocks, n))
    own = {
        "weight": weight,
        "weight_scale": scales,
        "weight_zero": rng.integers(5, 11, (blocks, n), "uint8"),
    }
    found = {
        "x": x,
        "x_scale": rng.uniform(0.005, 0.03, (m, blocks)),
        "bias": 4 * rng.normal(size=n),
    }
    return found | {name: each.T if t.transposed else each for name, each in own.items()}


ACTIVATION = (
    OpTrial("plain", "most faults", {"rows": 32, "width": 256}),
    OpTrial("negative", "the form of the function", {"width": 201}, values="negative"),
    OpTrial("large", "an exp that overflows", values="large"),
    OpTrial("gated", "which input is the gate", sides=("up",)),
    OpTrial("tanh", "", params={"approximate": "tanh"}, sides=("up",)),
    OpTrial("large-tanh", "", params={"approximate": "tanh"}, values="large"),
    *_sweep("rows", (1, 1031)),
    *_sweep("width", (*_EDGES, 1025, 4099), sides=("up",)),
)


def activation(rng: Any, t: Terms) -> dict[str, Array]:
    x, up = rng.normal(size=(2, *t.sizes.values()))
    kinds = {"negative": -1 - abs(x) * 1.5, "large": x * 50 ** rng.random(x.shape)}
    return {"x": kinds.get(t.values, 2 * x), "up": up}


_EACH = {"reduction": "none"}
LOSS = (
    OpTrial("plain", "most faults", {"rows": 24, "classes": 256}),
    OpTrial("padded", "which rows count", sides=("dy",), values="padded"),
    OpTrial("smoothed", "", params={"label_smoothing": 0.1}, values="padded"),
    OpTrial("sum", "", params={"reduction": "sum"}, sides=("dy",), values="padded"),
    OpTrial("each", "", params=_EACH, sides=("dy",), values="padded"),
    OpTrial("other-ignored", "", params={"ignore_index": 0}, values="padded"),
    OpTrial("confident", "probabilities near 1", params=_EACH, values="confident"),
    OpTrial("large", "the maximum", params=_EACH, values="large"),
    OpTrial("softcap", "", params={"softcap": 30.0}, values="large"),
    OpTrial(
        "masked", "a first block of -inf", {"rows": 6, "classes": 5000}, _EACH, values="masked"
    ),
    OpTrial("tail", "the last block of classes", {"classes": 301}, _EACH, values="low"),
    *_sweep("rows", (1, 67, 1031)),
    *_sweep("classes", (2, 7, 33, 129, 1025), params=_EACH),
    OpTrial("vocabulary", "", {"rows": 3, "classes": 50257}, _EACH),
)


def loss(rng: Any, t: Terms) -> dict[str, Array]:
    rows, classes = t.sizes.values()
    x = rng.normal(size=(rows, classes)) * (40 if t.values == "large" else 2)
    hidden = classes * 5 // 6 if t.values == "masked" and not t.label_smoothing else 0
    target = rng.integers(hidden, classes, rows)
    x[:, :hidden] = -inf
    if t.values == "confident":
        x[range(rows), target] = rng.uniform(9, 16, rows)
    if t.values == "padded":
        target[1::3] = t.ignore_index
    dy = rng.uniform(0.5, 2, rows if t.reduction == "none" else ())
    return {"x": x - 8 * (t.values == "low"), "target": target, "dy": dy}
