"""Sound and faulty kernels of the ops that are formulas. They share no code with the package.

Each takes the op's keywords, so that `verify` can call it too.
"""

from functools import partial
from math import inf, log

import torch
import torch.nn.functional as F
from reference_kernels import BF16, F32, tanh_gelu


def flash(
    q,
    k,
    v,
    mask=None,
    causal=False,
    align="top-left",
    window=None,
    scale=None,
    softcap=None,
    *,
    fault="",
    block=32,
    order=lambda starts: starts,
):
    dtype, (m, d), n, group = q.dtype, q.shape[-2:], k.shape[-2], q.shape[1] // k.shape[1]
    k, v = (
        t.repeat(1, group, 1, 1) if fault == "tiled" else t.repeat_interleave(group, 1)
        for t in (k, v)
    )
    scale = scale or d**-0.5
    if fault == "scale on q":
        q, scale = (q * scale).to(BF16 if dtype == F32 else dtype), 1.0
    if fault == "padding" and mask is None:
        k, v = (F.pad(t, (0, 0, 0, -n % block)) for t in (k, v))
    rows = torch.arange(m)[:, None] + (n - m) * (align == "bottom-right" and fault != "top left")
    hidden = -5e4 if fault == "finite" else -inf
    top, total = torch.full((*q.shape[:-1], 1), -inf), torch.zeros(*q.shape[:-1], 1)
    out = torch.zeros(*q.shape[:-1], v.shape[-1])
    for start in order(range(0, n - n % block if fault == "tail" and n > block else n, block)):
        at = slice(start, start + block)
        s = q.float() @ k[:, :, at].float().mT * scale
        s = softcap * torch.tanh(s / softcap) if softcap and fault != "no softcap" else s
        if mask is not None:
            s = (
                s.masked_fill(~mask[..., at], hidden)
                if mask.dtype == torch.bool
                else s + mask[..., at]
            )
        behind = rows - torch.arange(start, start + s.shape[-1])
        behind = -behind if fault == "other side" and window else behind
        if causal or window:
            s = s.masked_fill(behind < 0, hidden)
        if window:
            s = s.masked_fill(behind >= window + (fault == "long window"), hidden)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        safe = new.nan_to_num(neginf=0)
        p, shrink = torch.exp(s - safe), torch.exp(top - safe)
        total = total * shrink + p.sum(-1, keepdim=True)
        out = (out if fault == "stale" else out * shrink) + p.to(dtype).float() @ v[
            :, :, at
        ].float()
        top = new
    if fault == "unwritten row":
        out = torch.where(total == 0, 3e-30, out)
    return (out / (total if fault == "empty row" else total.clamp_min(1e-30))).to(dtype)


def rotary(x, positions=None, theta=10000.0, interleaved=False, rotary_dim=None, *, fault=""):
    width, theta = rotary_dim or x.shape[-1], 10000.0 if fault == "theta" else theta
    if positions is None or fault == "from 0":
        positions = torch.arange(x.shape[-2])
    steps = torch.arange(0, width, 2) / (x.shape[-1] if fault == "head's width" else width)
    frequencies = torch.exp(-log(theta) * steps)
    frequencies = frequencies.to(BF16).float() if fault == "half frequencies" else frequencies
    angles = (
        positions.to(BF16 if fault == "half positions" else F32).float()[..., None] * frequencies
    )
    angles = angles[:, None] if angles.ndim == 3 else angles
    first, second = slice(0, width // 2), slice(width // 2, width)
    if interleaved and fault != "halves":
        first, second = slice(0, width, 2), slice(1, width, 2)
    a, b, out = x[..., first].float(), x[..., second].float(), x.clone()
    out[..., first] = a * angles.cos() - b * angles.sin()
    out[..., second] = b * angles.cos() + a * angles.sin()
    return out


def tiled(x, weight, bias=None, transposed=False, weight_scale=None, weight_zero=None, *, fault=""):
    if fault == "strides":
        weight = weight.as_strided(weight.shape, (weight.shape[1], 1))
    weight = weight.float()
    for blocks, apply in (
        (None if fault == "no zero" else weight_zero, torch.sub),
        (weight_scale, torch.mul),
    ):
        if blocks is not None:
            if fault == "first scales" and apply is torch.mul:
                blocks = blocks[:, :1] if transposed else blocks[:1]
            for axis in (0, 1):
                blocks = blocks.repeat_interleave(weight.shape[axis] // blocks.shape[axis], axis)
            weight = apply(weight, blocks.float())
    weight, k = (weight.T if transposed else weight).to(x.dtype).float(), x.shape[-1]
    total = torch.zeros(
        *x.shape[:-1], weight.shape[1], dtype=x.dtype if fault == "half total" else F32
    )
    for start in range(0, k - k % 32 if fault == "tail" and k > 32 else k, 32):
        total += (x[..., start : start + 32].float() @ weight[start : start + 32]).to(total.dtype)
    total = total if bias is None else total + bias
    if fault == "edge" and total.shape[-1] > 32:
        total[..., total.shape[-1] // 32 * 32 :] = 0
    return total.to(x.dtype)


def gelu(x, up=None, approximate="none", *, fault=""):
    gate, up = (up, x) if fault == "swapped" and up is not None else (x, up)
    if approximate == "tanh" or fault == "tanh":
        y = tanh_gelu(gate.float(), by_exp=fault == "by exp")
    else:
        y = F.gelu(gate.float())
    return (y if up is None else y * up.float()).to(x.dtype)


def silu(x, up=None, *, fault=""):
    gate, up = (up, x) if fault == "swapped" and up is not None else (x, up)
    y = gate.float() / (1 + torch.exp(-gate.float()))
    return (y if up is None else y * up.float()).to(x.dtype)


def _online_lse(x, fault):
    top, total = torch.full(x.shape[:1], -inf), 0.0
    for block in x.split(64, -1):
        new = torch.maximum(top, block.amax(-1))
        safe = new if fault == "no guard" else new.nan_to_num(neginf=0)
        total, top = total * torch.exp(top - safe) + torch.exp(block - safe[:, None]).sum(-1), new
    return top + total.log()


def loss(x, target, label_smoothing=0.0, reduction="mean", *, fault=""):
    x, kept = x.float(), target != -100
    lse = _online_lse(x, fault)
    losses = torch.where(kept, lse - x.gather(1, target.clamp(0)[:, None])[:, 0], 0)
    if label_smoothing:
        smooth = (lse - x.mean(-1)) * (1 if fault == "smoothed" else kept)
        losses = (1 - label_smoothing) * losses + label_smoothing * smooth
    count = len(x) if fault == "all rows" else kept.sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def loss_backward(x, target, dy=None, reduction="mean", *, fault=""):
    kept, dy = target != -100, torch.ones(()) if dy is None else dy.float()
    p = torch.exp(x.float() - _online_lse(x.float(), fault)[:, None])
    p = p.to(BF16 if x.dtype == F32 else x.dtype).float() if fault == "rounded" else p
    dy = dy.flatten()[:1] if fault == "one dy" else dy
    dy = dy / ((len(x) if fault == "all rows" else kept.sum()) if reduction == "mean" else 1)
    return ((p - F.one_hot(target.clamp(0), x.shape[1])) * (dy * kept)[:, None]).to(x.dtype)


KERNELS = {
    "attention": flash,
    "rope": rotary,
    "matmul": tiled,
    "gelu": gelu,
    "silu": silu,
    "cross-entropy": loss,
    "cross-entropy-backward": loss_backward,
}


def _qkv(r, heads=(2, 2), m=40, n=130, d=48, scale=1.0):
    q, k = r(1, heads[0], m, d, scale=scale), r(1, heads[1], n, d, scale=scale)
    return {"x": q, "k": k, "v": r(1, heads[1], n, d)}


def _low_scores(r):
    given = _qkv(r, m=40, n=40)
    return given | {"x": -given["x"].abs() * 150, "k": given["k"].abs() * 150, "causal": True}


def _quantised(r):
    return {
        "x": r(20, 512),
        "weight": r.ints(0, 16, 512, 24, dtype=torch.uint8),
        "weight_scale": r(4, 24).abs() / 50 + 0.01,
        "weight_zero": r.ints(6, 10, 4, 24, dtype=torch.uint8),
    }


def _logits(r, masked=0, **more):
    target, x = r.ints(64, 300, 24), r(24, 300, scale=2)
    x[torch.arange(1, 24, 3), target[1::3]] += 16
    target[::5], x[:, :masked] = -100, -inf
    return {"x": x, "target": target, **more}


_DECODING = {"causal": True, "align": "bottom-right"}


def _late(r, **more):
    return {"x": r(2, 3, 50, 64), "positions": torch.arange(1000, 1050), **more}


# The op, the fault, its cause, and a call on which it shows.
FAULTS = (
    ("attention", "top left", "mask-misplaced", lambda r: _qkv(r, m=3, n=128) | _DECODING),
    ("attention", "long window", "mask-misplaced", lambda r: _qkv(r, m=130) | {"window": 24}),
    ("attention", "other side", "mask-misplaced", lambda r: _qkv(r, m=130) | {"window": 24}),
    ("attention", "tiled", "wrong-pairing", partial(_qkv, heads=(6, 2))),
    ("attention", "no softcap", "step-skipped", lambda r: _qkv(r, scale=3) | {"softcap": 20}),
    ("attention", "stale", "stale-maximum", _qkv),
    ("attention", "tail", "partial-sum", _qkv),
    ("attention", "padding", "padding-counted", _qkv),
    ("attention", "finite", "mask-misplaced", _low_scores),
    ("attention", "empty row", "not-finite", lambda r: _qkv(r, m=40, n=33) | _DECODING),
    ("attention", "unwritten row", "mask-misplaced", lambda r: _qkv(r, m=40, n=33) | _DECODING),
    ("attention", "scale on q", "rounded-early", partial(_qkv, scale=4)),
    ("rope", "halves", "wrong-pairing", partial(_late, interleaved=True)),
    ("rope", "head's width", "wrong-constant", partial(_late, rotary_dim=32)),
    ("rope", "theta", "wrong-constant", partial(_late, theta=500000)),
    ("rope", "half positions", "rounded-early", _late),
    ("rope", "half frequencies", "rounded-early", _late),
    ("rope", "from 0", "index-shifted", _late),
    (
        "matmul",
        "half total",
        "half-accumulation",
        lambda r: {"x": r(40, 4096), "weight": r(4096, 36)},
    ),
    ("matmul", "tail", "partial-sum", lambda r: {"x": r(40, 200), "weight": r(200, 36)}),
    ("matmul", "edge", "tail-unwritten", lambda r: {"x": r(40, 200), "weight": r(200, 36)}),
    ("matmul", "strides", "wrong-stride", lambda r: {"x": r(40, 200), "weight": r(36, 200).T}),
    ("matmul", "first scales", "scale-misplaced", _quantised),
    ("matmul", "no zero", "step-skipped", _quantised),
    ("gelu", "tanh", "wrong-function", lambda r: {"x": r(32, 200, scale=2)}),
    ("gelu", "by exp", "not-finite", lambda r: {"x": r(32, 200, scale=5), "approximate": "tanh"}),
    ("gelu", "swapped", "operands-swapped", lambda r: {"x": r(32, 200), "up": r(32, 200)}),
    ("silu", "swapped", "operands-swapped", lambda r: {"x": r(32, 200), "up": r(32, 200)}),
    ("cross-entropy", "all rows", "wrong-count", _logits),
    ("cross-entropy", "smoothed", "wrong-count", partial(_logits, label_smoothing=0.1)),
    ("cross-entropy", "no guard", "not-finite", partial(_logits, masked=64)),
    ("cross-entropy-backward", "all rows", "wrong-count", _logits),
    ("cross-entropy-backward", "rounded", "rounded-early", _logits),
    (
        "cross-entropy-backward",
        "one dy",
        "mixed-rows",
        lambda r: _logits(r, dy=r(24), reduction="none"),
    ),
    ("cross-entropy-backward", "no guard", "not-finite", partial(_logits, masked=64)),
)
