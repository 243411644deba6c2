"""Runs `verify` on Liger-Kernel's Triton kernels that are not norms: `verify_liger.py [NAME...]`.

Each is held, with its gradients, to the plain PyTorch that it replaces. They run in Triton's
interpreter, and need `pip install --no-deps triton liger-kernel`.
"""

import os
import sys
from importlib import import_module
from inspect import signature
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter

from tensorop_cli.testing import verify

# The interpreter takes milliseconds for each row.
ROWS = {"n": [6, 1, 33]}
# It computes in NumPy, which has no bfloat16. Liger refuses too wide a row with a RuntimeError.
SETTINGS = {
    "framework": "torch",
    "dtypes": ["f32", "f16"],
    "declines": RuntimeError,
    "isolate": False,
}
CASES = {}


def liger(module, function, *args):
    return getattr(import_module(f"liger_kernel.ops.{module}"), function).apply(*args)


def with_gradients(function, leaves):
    """Gives its results and its leaves' gradients. Inputs `dy` and `dy1` are the results'."""
    names = list(signature(function).parameters)

    def both(**given):
        given |= {name: given[name].detach().requires_grad_() for name in leaves}
        results = function(**{name: given[name] for name in names if name in given})
        results = results if isinstance(results, tuple) else (results,)
        found = {f"y{number or ''}": each.detach().clone() for number, each in enumerate(results)}
        dys = [given[f"d{y}"].to(each.dtype) for y, each in found.items()]
        gradients = torch.autograd.grad(results, [given[name] for name in leaves], dys)
        return found | {f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}

    return both


def case(kernel, leaves, sizes=ROWS, variants=(), **inputs):
    def register(reference):
        pair = [with_gradients(each, leaves.split()) for each in (reference, kernel)]
        pair[0].__name__ = reference.__name__
        CASES[reference.__name__] = pair, {"inputs": inputs, "sizes": sizes, "variants": variants}
        return reference

    return register


def targets(sizes, rng):
    drawn = rng.integers(sizes["v"], size=sizes["n"])
    drawn[1::4] = -100
    return drawn


def log_probabilities(sizes, rng):
    return torch.from_numpy(rng.normal(size=(sizes["n"], sizes["v"]))).log_softmax(-1)


def probabilities(sizes, rng):
    return log_probabilities(sizes, rng).exp()


GATED = {"a": "n d", "b": "n d", "dy": "n d"}


@case(lambda a, b: liger("swiglu", "LigerSiLUMulFunction", a, b), "a b", **GATED)
def swiglu(a, b):
    return F.silu(a) * b


@case(lambda a, b: liger("geglu", "LigerGELUMulFunction", a, b), "a b", **GATED)
def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


@case(lambda x: liger("relu_squared", "LigerReLUSquaredFunction", x), "x", x="n d", dy="n d")
def relu_squared(x):
    return F.relu(x) ** 2


def fused_dyt(x, alpha, gamma, beta):
    return liger("dyt", "LigerDyTFunction", x, alpha, gamma, beta)


@case(fused_dyt, "x alpha gamma beta", x="n d", alpha="1 0.3..0.7", gamma="d", beta="d", dy="n d")
def dyt(x, alpha, gamma, beta):
    return gamma * torch.tanh(alpha * x) + beta


@case(lambda x: liger("softmax", "LigerSoftmaxFunction", x), "x", x="n d", dy="n d")
def softmax(x):
    return torch.softmax(x, -1)


@case(lambda x: liger("sparsemax", "LigerSparsemaxFunction", x, -1), "x", x="n d", dy="n d")
def sparsemax(x):
    ordered = x.float().sort(-1, descending=True).values
    levels = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return F.relu(x.float() - levels.amax(-1, keepdim=True)).to(x.dtype)


def fused_embedding(table, indices):
    return liger("experimental.embedding", "LigerEmbeddingFunction", table, indices)


TABLE = {"n": [33, 130], "v": [32, 3], "d": [64, 7, 130]}


@case(fused_embedding, "table", TABLE, table="v d", indices="n @int64 0..v", dy="n d")
def embedding(table, indices):
    return F.embedding(indices, table)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def doubled(half):
    """A model's tables hold each angle twice."""
    return torch.cat((half, half), -1)


HEADS = {"q": "b h n (2 d)", "k": "b g n (2 d)", "dy": "b h n (2 d)", "dy1": "b g n (2 d)"}
TOKENS = {"b": [2, 1], "n": [3, 1], "h": [4, 3], "g": [2, 1]}
FEW_TOKENS = {"b": 2, "n": [2, 1], "h": 3, "g": 1, "d": [16, 5, 65]}


def fused_rope(q, k, cos, sin):
    return liger("rope", "LigerRopeFunction", q, k, doubled(cos), doubled(sin))


@case(fused_rope, "q k", TOKENS, **HEADS, cos="b n d -1..1", sin="b n d -1..1")
def rope(q, k, cos, sin):
    return tuple(rotated(x, doubled(cos)[:, None], doubled(sin)[:, None]) for x in (q, k))


def sections(cos):
    return [quarter := cos.shape[-1] // 4, quarter, cos.shape[-1] - 2 * quarter]


def fused_mrope(q, k, cos, sin):
    tables = doubled(cos), doubled(sin)
    return liger("qwen2vl_mrope", "LigerQwen2VLMRopeFunction", q, k, *tables, sections(cos))


@case(fused_mrope, "q k", FEW_TOKENS, **HEADS, cos="3 b n d -1..1", sin="3 b n d -1..1")
def qwen2vl_mrope(q, k, cos, sin):
    def chosen(table):
        parts = table.split(sections(cos), -1)
        return doubled(torch.cat([part[axis] for axis, part in enumerate(parts)], -1))[:, None]

    return tuple(rotated(x, chosen(cos), chosen(sin)) for x in (q, k))


def fused_llama4_rope(q, k, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    return liger("llama4_rope", "LigerLlama4RopeFunction", q, k, turns)


BY_TOKEN = {name: axes.replace("h n", "n h").replace("g n", "n g") for name, axes in HEADS.items()}


@case(fused_llama4_rope, "q k", FEW_TOKENS, **BY_TOKEN, angles="n d @f32 0..100")
def llama4_rope(q, k, angles):
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    pairs = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (q, k))
    return tuple(torch.view_as_real(each * turns).flatten(-2).to(q.dtype) for each in pairs)


def fused_loss(x, target, smoothing=0.0, reduction="mean", softcap=None):
    more = None, -100, 0.0, smoothing, reduction, softcap
    return liger("cross_entropy", "LigerCrossEntropyFunction", x, target, *more)[0]


LOSS = {"target": targets, "dy": "0.5..2"}
LOSSES = [{}, {"smoothing": 0.1}, {"softcap": 30.0}, {"reduction": "none", "dy": "n 0.5..2"}]


@case(fused_loss, "x", variants=LOSSES, x="n v", **LOSS)
def cross_entropy(x, target, smoothing=0.0, reduction="mean", softcap=None):
    logits = softcap * torch.tanh(x.float() / softcap) if softcap else x.float()
    loss = F.cross_entropy(logits, target, label_smoothing=smoothing, reduction=reduction)
    return loss.to(x.dtype)


def fused_linear_loss(x, w, target, reduction="mean"):
    more = None, None, -100, 0.0, 0.0, reduction
    function = "LigerFusedLinearCrossEntropyFunction"
    return liger("fused_linear_cross_entropy", function, x, w, target, *more)[0]


@case(
    fused_linear_loss,
    "x w",
    {"n": [3, 9], "d": 32, "v": [64, 130]},
    LOSSES[::3],
    x="n d",
    w="v d -0.3..0.3",
    **LOSS,
)
def fused_linear_cross_entropy(x, w, target, reduction="mean"):
    return F.cross_entropy(F.linear(x, w).float(), target, reduction=reduction)


# Their inputs come from functions, so no pattern names the vocabulary's axis.
VOCABULARY = {"n": [3, 1], "v": [64, 1, 33, 130, 16_385]}


def fused_kl(x, p):
    return liger("kl_div", "LigerKLDivLossFunction", x, p)


@case(fused_kl, "x", VOCABULARY, x=log_probabilities, p=probabilities, dy="0.5..2")
def kl_div(x, p):
    return F.kl_div(x.float(), p.float(), reduction="batchmean")


def fused_jsd(x, log_p):
    return liger("jsd", "LigerJSDFunction", x, log_p)


@case(fused_jsd, "x", VOCABULARY, x=log_probabilities, log_p=log_probabilities, dy="0.5..2")
def jsd(x, log_p):
    logs = x.float(), log_p.float()
    log_mean = ((logs[0].exp() + logs[1].exp()) / 2).log()
    return (sum((each.exp() * (each - log_mean)).sum() for each in logs) / 2 / len(x)).to(x.dtype)


def fused_tvd(p, q):
    return liger("tvd", "LigerTVDLossFunction", p, q)


@case(fused_tvd, "p", VOCABULARY, p=probabilities, q=probabilities, dy="0.5..2")
def tvd(p, q):
    return (p.float() - q.float()).abs().sum() / 2 / len(p)


def supply_what_the_interpreter_lacks():
    def tensor(values, kind):
        return tl.tensor(interpreter.TensorHandle(values, kind.scalar), kind)

    def argument(given, usual=interpreter._implicit_cvt):
        return tensor(np.float32([given]), tl.float32) if type(given) is float else usual(given)

    # It has no libdevice, and leaves a float argument as Python's.
    for name in ("geglu", "dyt", "cross_entropy"):
        module = import_module(f"liger_kernel.ops.{name}")
        module.tanh = lambda x: tensor(np.tanh(x.handle.data), x.type)
    interpreter._implicit_cvt = argument
    # A tuner times launches on a device, and dyt's gradient asks for its count of processors.
    module = import_module("liger_kernel.ops.dyt")
    for kernel in (module._dyt_fwd_kernel, module._dyt_bwd_kernel):
        kernel.configs = kernel.configs[:1]
    module.infer_device = lambda: "cuda"
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=4)


def main(*names):
    supply_what_the_interpreter_lacks()
    for name in names or CASES:
        pair, keywords = CASES[name]
        print(verify(*pair, **SETTINGS, **keywords), end="\n\n\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
