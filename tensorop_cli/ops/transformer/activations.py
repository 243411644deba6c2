"""GELU and SiLU, alone or as gates."""

from collections.abc import Iterator
from math import pi
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.params import choice
from tensorop_cli.ops.formulas import Convention, Formula, Shapes, Terms, formula_op
from tensorop_cli.ops.op import OpSample, SideInput
from tensorop_cli.ops.transformer import trials


def _gelu(xp: Any, t: Terms) -> Array:
    """Kernels add 1 to erf or tanh, which cancels for a negative x. The other forms do not."""
    x = t.x
    if t.approximate == "none":
        share = (1 + xp.special.erf(x * 0.5**0.5)) * 0.5 if xp.is_judged else xp.special.ndtr(x)
        return _gated(x * share, t)
    inner = (2 / pi) ** 0.5 * (x + 0.044715 * (x * x * x))
    return _gated(
        0.5 * x * (1 + xp.tanh(inner)) if xp.is_judged else x / (1 + xp.exp(-2 * inner)), t
    )


def _silu(xp: Any, t: Terms) -> Array:
    """Likewise: some kernels take the sigmoid from tanh, and JAX's gives 0 past -11 in float16."""
    x = t.x
    return _gated(x * (0.5 * (1 + xp.tanh(0.5 * x))) if xp.is_judged else x / (1 + xp.exp(-x)), t)


def _gated(y: Array, t: Terms) -> Array:
    return y if t.up is None else y * t.up


def _rule(s: Shapes, t: Terms) -> None:
    axes = "rows width" if s.rank("x") == 2 else " ".join(s.leading(s.rank("x")))
    s.has("x", axes)
    s.has("up", axes, "Give it the shape of x. Slices take the halves of a fused tensor.")
    s.gives("y", axes)
    s.arranged(axes, independent=axes)
    s.holds(axes, 3)


def _gelu_conventions(t: Terms) -> Iterator[Convention]:
    forms = {"none": "0.5 x (1 + erf(x / sqrt(2)))", "tanh": "the tanh approximation"}
    other = "tanh" if t.approximate == "none" else "none"
    fix = f"use {forms[t.approximate]}, or check with --approximate {other} if that is meant"
    yield Convention("wrong-function", f"it used {forms[other]}", fix, {"approximate": other})


_FIXES = {
    "not-finite": "call tanh itself, or use 1 - 2 / (exp(2u) + 1), which cannot give inf / inf",
    "operands-swapped": "apply the activation to the gate, x, and multiply that by up",
}
_FORMULA = Formula(_silu, _rule, fixes=_FIXES, trials=trials.ACTIVATION, draw=trials.activation)
_UP = (SideInput("up", "Multiplies the result, as in GeGLU and SwiGLU."),)
_SAMPLES = (OpSample((5, 301)), OpSample((3, 4, 50), sides={"up": (3, 4, 50)}))
OPS = (
    formula_op(
        _FORMULA._replace(function=_gelu, conventions=_gelu_conventions),
        "gelu",
        "The Gaussian error linear unit.\ny = 0.5 * x * (1 + erf(x / sqrt(2))) * up.",
        "x.npy --approximate tanh -o y.npy",
        inputs=_UP,
        params=(choice("approximate", ("none", "tanh"), "Whether tanh stands for erf.", "none"),),
        samples=(*_SAMPLES, OpSample((5, 301), {"approximate": "tanh"})),
    ),
    formula_op(
        _FORMULA,
        "silu",
        "The sigmoid linear unit.\ny = x * sigmoid(x) * up.",
        "x.npy --up x.npy -o y.npy",
        inputs=_UP,
        samples=_SAMPLES,
    ),
)
