"""Forty faulty kernels on twenty references: a blind test of the diagnosis.

The kernels were written by a model that had not seen the diagnosis, and the labels are
model-labelled. Each kernel is sound when `fault` is None and has one fault otherwise. `causes`
holds the ids that would be right, and a rightly blamed line contains one of `lines`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

LOG2E = math.log2(math.e)


class Case(NamedTuple):
    name: str
    reference: Callable
    inputs: Callable
    sound: Callable
    faulty: Callable
    causes: tuple[str, ...]
    lines: tuple[str, ...]


CASES: list[Case] = []


def add(name, reference, inputs, kernel, faults):
    for fault, (causes, lines) in faults.items():
        faulty = partial(kernel, fault=fault)
        CASES.append(Case(f"{name}/{fault}", reference, inputs, kernel, faulty, causes, lines))


def normal(seed, *shape, scale=1.0, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def floats(*tensors):
    return [t.detach().float() for t in tensors]


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


# Attention with ALiBi, float16


def alibi_attention(q, k, v):
    heads, n, d = q.shape[1:]
    slopes = 2.0 ** (-8.0 * torch.arange(1, heads + 1) / heads)
    distance = (torch.arange(n)[:, None] - torch.arange(n)[None, :]).abs()
    scores = q.float() @ k.float().transpose(-1, -2) / math.sqrt(d)
    scores = scores - slopes[:, None, None] * distance
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def alibi_inputs():
    return tuple(normal(s, 2, 8, 48, 32, dtype=torch.float16) for s in (1, 2, 3))


def alibi_kernel(q, k, v, fault=None):
    out = torch.empty_like(q)
    q, k, v = floats(q, k, v)
    batch, heads, n, d = q.shape
    position = torch.arange(n)
    for h in range(heads):
        slope = 2.0 ** (-8.0 * (h if fault == "slopes-from-zero" else h + 1) / heads)
        if fault != "bias-not-in-base-two":
            slope *= LOG2E
        top = torch.full((batch, n, 1), -math.inf)
        total, acc = torch.zeros(batch, n, 1), torch.zeros(batch, n, d)
        for j in range(0, n, 16):
            s = q[:, h] @ k[:, h, j : j + 16].mT * (LOG2E * d**-0.5)
            s -= slope * (position[:, None] - position[j : j + 16]).abs()
            new = torch.maximum(top, s.amax(-1, keepdim=True))
            p, shrink = torch.exp2(s - new), torch.exp2(top - new)
            total = total * shrink + p.sum(-1, keepdim=True)
            acc = acc * shrink + p @ v[:, h, j : j + 16]
            top = new
        out[:, h] = acc / total
    return out


add(
    "alibi",
    alibi_attention,
    alibi_inputs,
    alibi_kernel,
    {
        "slopes-from-zero": (("index-shifted", "wrong-constant"), ("slopes",)),
        "bias-not-in-base-two": (("wrong-constant",), ("slopes",)),
    },
)


# Attention with a learned sink for each head, bfloat16


def sink_attention(q, k, v, sinks):
    logits = torch.einsum("hqd,hkd->hqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    future = torch.ones(logits.shape[1:], dtype=torch.bool).triu(1)
    logits = logits.masked_fill(future, float("-inf"))
    column = sinks.float()[:, None, None].expand(-1, q.shape[1], 1)
    probs = torch.cat([logits, column], dim=-1).softmax(dim=-1)
    return torch.einsum("hqk,hkd->hqd", probs[..., :-1], v.float()).to(q.dtype)


def sink_inputs():
    q, k, v = (normal(s, 4, 40, 32, dtype=torch.bfloat16) for s in (4, 5, 6))
    return q, k, v, torch.tensor([0.5, 2.75, -1.0, 1.875], dtype=torch.bfloat16)


def sink_kernel(q, k, v, sinks, fault=None):
    out = torch.empty_like(q)
    q, k, v, sinks = floats(q, k, v, sinks)
    if fault == "first-sink-for-all-heads":
        sinks = sinks[:1].expand(len(sinks))
    for i in range(q.shape[1]):
        s = (k[:, : i + 1] * q[:, i, None]).sum(-1) / math.sqrt(q.shape[-1])
        top = torch.maximum(s.amax(-1), sinks)
        p = torch.exp(s - top[:, None])
        total = p.sum(-1)
        if fault != "sink-not-in-denominator":
            total += torch.exp(sinks - top)
        out[:, i] = (p[..., None] * v[:, : i + 1]).sum(1) / total[:, None]
    return out


add(
    "sink",
    sink_attention,
    sink_inputs,
    sink_kernel,
    {
        "sink-not-in-denominator": (("step-skipped", "partial-sum"), ("column",)),
        "first-sink-for-all-heads": (("mixed-rows", "wrong-stride"), ("column",)),
    },
)


# Gated delta rule, float32


def gated_delta_rule(q, k, v, g, beta):
    q = F.normalize(q, dim=-1)
    k = F.normalize(k, dim=-1)
    state = q.new_zeros(q.shape[0], q.shape[2], v.shape[2])
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t].exp()[:, None, None]
        error = v[:, t] - torch.einsum("hk,hkv->hv", k[:, t], state)
        state = state + k[:, t, :, None] * (beta[:, t, None] * error)[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", q[:, t], state))
    return torch.stack(outputs, dim=1)


def delta_inputs():
    g, beta = F.logsigmoid(normal(10, 3, 20) + 2), normal(11, 3, 20).sigmoid()
    return normal(7, 3, 20, 16), normal(8, 3, 20, 16), normal(9, 3, 20, 24), g, beta


def delta_kernel(q, k, v, g, beta, fault=None):
    """The chunked form, which solves a triangular system in each chunk."""
    k = k * torch.rsqrt((k * k).sum(-1, keepdim=True))
    if fault != "query-not-normalised":
        q = q * torch.rsqrt((q * q).sum(-1, keepdim=True))
    exp = torch.exp2 if fault == "gate-in-base-two" else torch.exp
    out, state = torch.empty_like(v), torch.zeros(len(q), q.shape[2], v.shape[2])
    for t in range(0, q.shape[1], 8):
        qc, kc, vc, bc = (a[:, t : t + 8] for a in (q, k, v, beta[..., None]))
        run = g[:, t : t + 8].cumsum(1)[..., None]
        decay = exp(run - run.mT).tril()
        system = torch.eye(qc.shape[1]) + (bc * (kc @ kc.mT) * decay).tril(-1)
        u = torch.linalg.solve_triangular(system, bc * (vc - exp(run) * kc @ state), upper=False)
        out[:, t : t + 8] = exp(run) * qc @ state + (qc @ kc.mT * decay) @ u
        state = exp(run[:, -1:]) * state + (kc * exp(run[:, -1:] - run)).mT @ u
    return out


add(
    "delta-rule",
    gated_delta_rule,
    delta_inputs,
    delta_kernel,
    {
        "query-not-normalised": (("step-skipped",), ("F.normalize(q",)),
        "gate-in-base-two": (("wrong-function",), ("g[:, t].exp()",)),
    },
)


# Selective scan, float32


def selective_scan(u, dt, a, b, c, skip):
    dt = F.softplus(dt)
    decay = torch.exp(torch.einsum("dl,dn->dln", dt, a))
    drive = torch.einsum("dl,nl,dl->dln", dt, b, u)
    h, ys = torch.zeros_like(a), []
    for i in range(u.shape[1]):
        h = decay[:, i] * h + drive[:, i]
        ys.append(h @ c[:, i])
    return torch.stack(ys, dim=1) + u * skip[:, None]


def scan_inputs():
    u, dt, a = normal(12, 12, 24), normal(13, 12, 24) - 1.5, -normal(14, 12, 8, scale=0.5).exp()
    return u, dt, a, normal(15, 8, 24), normal(16, 8, 24), normal(17, 12)


def scan_kernel(u, dt, a, b, c, skip, fault=None):
    if fault == "b-and-c-swapped":
        b, c = c, b
    out, h, a2 = torch.empty_like(u), torch.zeros_like(a), a * LOG2E
    for i in range(u.shape[1]):
        step = torch.log1p(torch.exp(dt[:, i, None]))
        h = torch.exp2(step * a2) * h + (step * u[:, i, None]) * b[:, i]
        if fault == "state-in-bfloat16":
            h = h.bfloat16().float()
        out[:, i] = skip * u[:, i] + (h * c[:, i]).sum(-1)
    return out


add(
    "scan",
    selective_scan,
    scan_inputs,
    scan_kernel,
    {
        "b-and-c-swapped": (("operands-swapped",), ("drive = ", "h @ c[:, i]")),
        "state-in-bfloat16": (("rounded-early", "half-accumulation"), ("h = decay",)),
    },
)


# Causal depthwise convolution, a module in bfloat16


class ShortConvolution(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)

    def forward(self, x):
        padded = F.pad(x, (self.weight.shape[-1] - 1, 0))
        y = F.conv1d(padded, self.weight, self.bias, groups=x.shape[1])
        return F.silu(y)


CONV = ShortConvolution(
    normal(18, 24, 1, 4, scale=0.5, dtype=torch.bfloat16), normal(19, 24, dtype=torch.bfloat16)
)


def conv_inputs():
    return (normal(20, 2, 24, 50, dtype=torch.bfloat16),)


def conv_kernel(x, fault=None):
    out = torch.empty_like(x)
    x, weight, bias = floats(x, CONV.weight[:, 0], CONV.bias)
    width = weight.shape[1]
    for t in range(x.shape[2]):
        acc = bias.repeat(len(x), 1)
        for tap in range(width):
            source = t - width + tap + (0 if fault == "window-one-early" else 1)
            if source >= 0:
                acc += x[..., source] * weight[:, -1 - tap if fault == "taps-reversed" else tap]
        out[..., t] = acc * sigmoid(acc)
    return out


add(
    "causal-conv",
    CONV,
    conv_inputs,
    conv_kernel,
    {
        "taps-reversed": (("wrong-pairing",), ("F.conv1d",)),
        "window-one-early": (("index-shifted", "mask-misplaced"), ("F.pad", "F.conv1d")),
    },
)


# The pooling mixer of PoolFormer, float16


def pool_mixer(x):
    pooled = F.avg_pool2d(x.float(), 3, stride=1, padding=1, count_include_pad=False)
    return (pooled - x.float()).to(x.dtype)


def pool_inputs():
    return (normal(21, 2, 13, 11, 6, dtype=torch.float16).permute(0, 3, 1, 2),)


def pool_kernel(x, fault=None):
    n, c, h, w = x.shape
    if fault == "channels-last-read-as-dense":
        x = x.permute(0, 2, 3, 1).reshape(n, c, h, w)
    out = torch.empty(x.shape, dtype=x.dtype)
    for i in range(h):
        for j in range(w):
            window = x[..., max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].float()
            count = 9 if fault == "border-divided-by-nine" else window[0, 0].numel()
            out[..., i, j] = window.sum((-1, -2)) / count - x[..., i, j].float()
    return out


add(
    "pool",
    pool_mixer,
    pool_inputs,
    pool_kernel,
    {
        "border-divided-by-nine": (("padding-counted", "wrong-count"), ("avg_pool2d",)),
        "channels-last-read-as-dense": (("wrong-stride",), ("avg_pool2d", "pooled - x")),
    },
)


# Routing to experts and combining their results, bfloat16


def mixture_of_experts(x, router_logits, experts):
    probs = router_logits.float().softmax(dim=-1)
    weights, chosen = probs.topk(2, dim=-1)
    weights = weights / weights.sum(dim=-1, keepdim=True)
    results = torch.einsum("td,tkde->tke", x.float(), experts.float()[chosen])
    return (results * weights[..., None]).sum(dim=1).to(x.dtype)


def moe_inputs():
    x = normal(22, 37, 32, dtype=torch.bfloat16)
    return x, normal(23, 37, 8), normal(24, 8, 32, 24, scale=0.2, dtype=torch.bfloat16)


def moe_kernel(x, router_logits, experts, fault=None):
    chosen = router_logits.argsort(-1, descending=True)[:, :2]
    e = torch.exp(router_logits - router_logits.amax(-1, keepdim=True))
    gates = e.gather(1, chosen)
    gates = gates / (e if fault == "not-renormalised" else gates).sum(-1, keepdim=True)
    if fault == "experts-sorted-without-gates":
        chosen = chosen.sort(-1).values
    acc = torch.zeros(len(x), experts.shape[2])
    for expert, matrix in enumerate(experts):
        token, slot = torch.where(chosen == expert)
        acc[token] += gates[token, slot, None] * (x[token].float() @ matrix.float())
    return acc.to(x.dtype)


add(
    "moe",
    mixture_of_experts,
    moe_inputs,
    moe_kernel,
    {
        "not-renormalised": (("step-skipped",), ("weights / weights.sum",)),
        "experts-sorted-without-gates": (
            ("wrong-pairing",),
            ("topk", "[chosen]", "results * weights"),
        ),
    },
)


# LoRA, a module in float16


class LoraLinear(torch.nn.Module):
    def __init__(self, weight, down, up, alpha):
        super().__init__()
        self.weight, self.down, self.up = map(torch.nn.Parameter, (weight, down, up))
        self.scaling = alpha / len(down)

    def forward(self, x):
        base = F.linear(x, self.weight)
        hidden = F.linear(x, self.down)
        update = F.linear(hidden, self.up)
        return base + update * self.scaling


LORA = LoraLinear(
    normal(25, 40, 96, scale=0.1, dtype=torch.float16),
    normal(26, 24, 96, scale=0.1, dtype=torch.float16),
    normal(27, 40, 24, scale=0.1, dtype=torch.float16),
    alpha=16,
)


def lora_inputs():
    return (normal(28, 19, 96, dtype=torch.float16),)


def lora_kernel(x, fault=None):
    wide, weight, down, up = floats(x, LORA.weight, LORA.down, LORA.up)
    rank = len(down)
    scale = 16 / (math.sqrt(rank) if fault == "scaled-by-root-of-rank" else rank)
    acc = wide @ weight.T
    for r in range(0, 16 if fault == "rank-capped-at-one-tile" else rank, 16):
        acc += (scale * (wide @ down[r : r + 16].T)) @ up[:, r : r + 16].T
    return acc.to(x.dtype)


add(
    "lora",
    LORA,
    lora_inputs,
    lora_kernel,
    {
        "scaled-by-root-of-rank": (("wrong-constant",), ("self.scaling",)),
        "rank-capped-at-one-tile": (("partial-sum",), ("update = ",)),
    },
)


# A step of AdamW, float32


def adamw_step(p, grad, m, v, step=3, lr=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.1):
    p = p * (1 - lr * decay)
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad * grad
    m_hat = m / (1 - beta1**step)
    v_hat = v / (1 - beta2**step)
    return p - lr * m_hat / (v_hat.sqrt() + eps), m, v


def adamw_inputs():
    v = normal(32, 1100, scale=0.004).square() + 1e-6
    return normal(29, 1100), normal(30, 1100, scale=0.1), normal(31, 1100, scale=0.02), v


def adamw_kernel(p, grad, m, v, fault=None):
    new_p, new_m, new_v = (torch.zeros_like(p) for _ in range(3))
    size = 1e-2 / (1 - 0.9**3)
    root = 1.0 if fault == "second-moment-uncorrected" else math.sqrt(1 - 0.999**3)
    blocks = len(p) // 256 if fault == "grid-rounded-down" else -(-len(p) // 256)
    for block in range(blocks):
        at = slice(256 * block, 256 * block + 256)
        new_m[at] = m[at] + 0.1 * (grad[at] - m[at])
        new_v[at] = v[at] + 0.001 * (grad[at].square() - v[at])
        new_p[at] = p[at] - 1e-3 * p[at] - size * new_m[at] / (new_v[at].sqrt() / root + 1e-8)
    return new_p, new_m, new_v


add(
    "adamw",
    adamw_step,
    adamw_inputs,
    adamw_kernel,
    {
        "second-moment-uncorrected": (("step-skipped",), ("v_hat = ",)),
        "grid-rounded-down": (("tail-unwritten",), ("return p", "m = beta1", "v = beta2")),
    },
)


# Jensen-Shannon distillation, float32


def jsd_loss(student, teacher, temperature=2.0):
    log_q = F.log_softmax(student / temperature, dim=-1)
    log_p = F.log_softmax(teacher / temperature, dim=-1)
    log_m = torch.log(0.5 * (log_p.exp() + log_q.exp()))
    from_p = F.kl_div(log_m, log_p, reduction="batchmean", log_target=True)
    from_q = F.kl_div(log_m, log_q, reduction="batchmean", log_target=True)
    return 0.5 * (from_p + from_q)


def jsd_inputs():
    return normal(33, 14, 200, scale=2.0), normal(34, 14, 200, scale=3.0)


def jsd_kernel(student, teacher, fault=None):
    total = torch.zeros(())
    for s, t in zip(student, teacher, strict=True):
        s, t = s * 0.5, t if fault == "teacher-not-softened" else t * 0.5
        q, p = torch.exp(s - s.max()), torch.exp(t - t.max())
        q, p = q / q.sum(), p / p.sum()
        mid = (p + q) / 2
        total += (p * torch.log(p / mid) + q * torch.log(q / mid)).sum() / 2
    return total / (student.numel() if fault == "mean-over-elements" else len(student))


add(
    "jsd",
    jsd_loss,
    jsd_inputs,
    jsd_kernel,
    {
        "teacher-not-softened": (("wrong-temperature", "step-skipped"), ("teacher / temperature",)),
        "mean-over-elements": (("wrong-count",), ("batchmean", "from_p + from_q")),
    },
)


# DPO from logits in bfloat16; chosen answers come first, then rejected ones


def dpo_loss(logits, tokens, prompt_lengths, frozen, beta=0.1):
    logps = logits[:, :-1].float().log_softmax(dim=-1)
    picked = logps.gather(-1, tokens[:, 1:, None]).squeeze(-1)
    answer = torch.arange(1, tokens.shape[1]) >= prompt_lengths[:, None]
    ratios = (picked * answer).sum(dim=-1) - frozen
    chosen, rejected = ratios.chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected))


def dpo_inputs():
    tokens = torch.randint(96, (12, 14), generator=torch.Generator().manual_seed(35))
    logits = normal(36, 12, 14, 96, scale=2.0, dtype=torch.bfloat16)
    return logits, tokens, torch.tensor([3, 5, 4, 7, 2, 6] * 2), normal(37, 12, scale=3.0) - 60


def dpo_kernel(logits, tokens, prompt_lengths, frozen, fault=None):
    ratios = -frozen
    for t in range(1, tokens.shape[1]):
        row = logits[:, t - 1].float()
        top, total = torch.full((len(row),), -math.inf), torch.zeros(len(row))
        for block in row.split(32, dim=1):
            new = torch.maximum(top, block.amax(1))
            if fault != "sum-not-rescaled":
                total *= torch.exp(top - new)
            total += torch.exp(block - new[:, None]).sum(1)
            top = new
        logp = row[torch.arange(len(row)), tokens[:, t]] - top - total.log()
        position = t - 1 if fault == "answer-mask-not-shifted" else t
        ratios = ratios + torch.where(position >= prompt_lengths, logp, 0.0)
    pairs = len(ratios) // 2
    return torch.log1p(torch.exp(0.1 * (ratios[pairs:] - ratios[:pairs])))


add(
    "dpo",
    dpo_loss,
    dpo_inputs,
    dpo_kernel,
    {
        "sum-not-rescaled": (("stale-maximum",), ("log_softmax",)),
        "answer-mask-not-shifted": (("mask-misplaced", "index-shifted"), ("answer",)),
    },
)


# Quantising groups of 32 to int8 and back, from float16


def fake_quantise(x):
    groups = x.float().reshape(x.shape[0], -1, 32)
    scales = groups.abs().amax(dim=-1, keepdim=True) / 127
    codes = torch.round(groups / scales).clamp(-127, 127)
    return (codes * scales).reshape(x.shape), scales.squeeze(-1)


def quantise_inputs():
    return ((normal(38, 20, 128) * normal(39, 20, 1, scale=0.5).exp()).half(),)


def quantise_kernel(x, fault=None):
    out, scales = torch.empty(x.shape), torch.empty(len(x), x.shape[1] // 32)
    for g, block in enumerate(x.float().split(32, dim=1)):
        peak = block.amax(1)
        if fault != "maximum-without-abs":
            peak = torch.maximum(peak, -block.amin(1))
        scales[:, g] = peak / 127
        level = (block / scales[:, g, None]).clamp(-127, 127)
        codes = (level if fault == "cast-truncates" else level.round()).to(torch.int8)
        out[:, 32 * g : 32 * g + 32] = codes * scales[:, g, None]
    return out, scales


add(
    "quantise",
    fake_quantise,
    quantise_inputs,
    quantise_kernel,
    {
        "maximum-without-abs": (("step-skipped",), ("groups.abs()",)),
        "cast-truncates": (("wrong-function",), ("torch.round",)),
    },
)


# Merging attention states by their log-sum-exp, float16


def merge_states(outputs, lses):
    merged_lse = torch.logsumexp(lses, dim=0)
    shares = torch.exp(lses - merged_lse)
    merged = (outputs.float() * shares.unsqueeze(-1)).sum(dim=0)
    return {"output": merged.to(outputs.dtype), "lse": merged_lse}


def merge_inputs():
    lses = normal(41, 3, 10, 4, scale=1.5) + normal(42, 10, 4, scale=25.0) + 55
    return normal(40, 3, 10, 4, 32, dtype=torch.float16), lses


def merge_kernel(outputs, lses, fault=None):
    splits, tokens, heads = lses.shape
    if fault == "lse-read-head-major":
        lses = lses.reshape(splits, heads, tokens).mT
    top = torch.zeros(tokens, heads) if fault == "maximum-not-subtracted" else lses.amax(0)
    acc, total = torch.zeros(outputs.shape[1:]), torch.zeros(tokens, heads)
    for part, lse in zip(outputs, lses, strict=True):
        weight = torch.exp(lse - top)
        acc += weight[..., None] * part.float()
        total += weight
    return {"output": (acc / total[..., None]).to(outputs.dtype), "lse": top + total.log()}


add(
    "merge",
    merge_states,
    merge_inputs,
    merge_kernel,
    {
        "lse-read-head-major": (("wrong-stride",), ("torch.logsumexp", "shares = ")),
        "maximum-not-subtracted": (("not-finite",), ("torch.logsumexp", "shares = ")),
    },
)


# The gradients of weight normalisation, through autograd, float32


def weight_norm_gradients(direction, gain, upstream):
    direction, gain = direction.detach().requires_grad_(), gain.detach().requires_grad_()
    length = direction.square().sum(dim=1, keepdim=True).sqrt()
    weight = gain[:, None] * direction / length
    return torch.autograd.grad(weight, (direction, gain), upstream)


def weight_norm_inputs():
    return normal(43, 32, 32), normal(44, 32, scale=0.3) + 1, normal(45, 32, 32)


def weight_norm_kernel(direction, gain, upstream, fault=None):
    d_direction, d_gain = torch.empty_like(direction), torch.empty_like(gain)
    dots = (direction * upstream).sum(0 if fault == "dot-down-columns" else 1)
    for i, row in enumerate(direction):
        inverse = torch.rsqrt(row @ row)
        d_gain[i] = dots[i] * inverse
        along = 0 if fault == "length-held-constant" else row * dots[i] * inverse**2
        d_direction[i] = gain[i] * inverse * (upstream[i] - along)
    return d_direction, d_gain


add(
    "weight-norm-grad",
    weight_norm_gradients,
    weight_norm_inputs,
    weight_norm_kernel,
    {
        "length-held-constant": (("step-skipped",), ("length", "autograd.grad")),
        "dot-down-columns": (("wrong-axis",), ("length", "autograd.grad")),
    },
)


# Sigmoid focal loss, from bfloat16 logits


def focal_loss(logits, targets, alpha=0.25, gamma=2.0):
    p = torch.sigmoid(logits.float())
    ce = F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
    p_t = p * targets + (1 - p) * (1 - targets)
    alpha_t = alpha * targets + (1 - alpha) * (1 - targets)
    return (alpha_t * ce * (1 - p_t) ** gamma).sum(dim=-1)


def focal_inputs():
    return normal(46, 30, 80, scale=2.0, dtype=torch.bfloat16), (normal(47, 30, 80) > 1).float()


def focal_kernel(logits, targets, fault=None):
    spare = -logits.shape[1] % 32
    x, positive = F.pad(logits.float(), (0, spare)), F.pad(targets, (0, spare)) > 0
    hit, miss = (0.75, 0.25) if fault == "alpha-on-negatives" else (0.25, 0.75)
    z = torch.where(positive, -x, x)
    terms = sigmoid(z).square() * (z.clamp(min=0) + torch.log1p(torch.exp(-z.abs())))
    terms *= torch.where(positive, hit, miss)
    if fault != "spare-lanes-summed":
        terms[:, logits.shape[1] :] = 0
    return sum(block.sum(1) for block in terms.split(32, dim=1))


add(
    "focal",
    focal_loss,
    focal_inputs,
    focal_kernel,
    {
        "alpha-on-negatives": (("operands-swapped", "wrong-constant"), ("alpha_t = ",)),
        "spare-lanes-summed": (("padding-counted",), (".sum(dim=-1)",)),
    },
)


# The mean of an embedding bag, NumPy in float16


def embedding_bag(table, indices):
    valid = indices >= 0
    rows = table[np.maximum(indices, 0)].astype(np.float32)
    totals = (rows * valid[..., None]).sum(axis=1)
    means = totals / valid.sum(axis=1, keepdims=True)
    return means.astype(table.dtype)


def bag_inputs():
    rng = np.random.default_rng(48)
    indices = rng.integers(0, 300, (6, 900))
    indices[np.arange(900) >= np.array([900, 610, 745, 380, 820, 512])[:, None]] = -1
    return rng.uniform(0, 1, (300, 16)).astype(np.float16), indices


def bag_kernel(table, indices, fault=None):
    kind = np.float16 if fault == "summed-in-float16" else np.float32
    out = np.empty((len(indices), table.shape[1]), table.dtype)
    for b, bag in enumerate(indices):
        acc, members = np.zeros(table.shape[1], kind), bag[bag != -1]
        for index in members:
            acc += table[index]
        out[b] = acc.astype(np.float32) / len(bag if fault == "divided-by-width" else members)
    return out


add(
    "embedding-bag",
    embedding_bag,
    bag_inputs,
    bag_kernel,
    {
        "summed-in-float16": (("half-accumulation",), ("totals = ",)),
        "divided-by-width": (("wrong-count", "padding-counted"), ("means = ",)),
    },
)


# Gathering an int8 paged cache with a scale for each page, NumPy in float32


def gather_pages(cache, page_scales, block_table, lengths):
    pages = cache[block_table].astype(np.float32)
    pages = pages * page_scales[block_table][:, :, None, None]
    keys = pages.reshape(len(block_table), -1, cache.shape[-1])
    live = np.arange(keys.shape[1]) < lengths[:, None]
    return np.where(live[..., None], keys, 0)


def pages_inputs():
    rng = np.random.default_rng(49)
    cache = rng.integers(-127, 128, (24, 8, 16), dtype=np.int8)
    scales = rng.uniform(0.005, 0.04, 24).astype(np.float32)
    return cache, scales, rng.permutation(24)[:20].reshape(4, 5), np.array([37, 12, 26, 19])


def pages_kernel(cache, page_scales, block_table, lengths, fault=None):
    _, size, width = cache.shape
    out = np.zeros((len(lengths), block_table.shape[1] * size, width), np.float32)
    for s, length in enumerate(lengths):
        for t in range(length):
            logical, slot = divmod(t, size)
            page = block_table[0 if fault == "first-table-for-all" else s, logical]
            scale = page_scales[logical if fault == "scale-of-logical-page" else page]
            out[s, t] = scale * cache[page, slot].astype(np.float32)
    return out


add(
    "paged-gather",
    gather_pages,
    pages_inputs,
    pages_kernel,
    {
        "scale-of-logical-page": (("scale-misplaced",), ("page_scales[block_table]",)),
        "first-table-for-all": (("mixed-rows",), ("[block_table]",)),
    },
)


# Linear resizing of a signal with half-pixel centres, NumPy in float32


def resize_linear(x, size=700):
    n = x.shape[-1]
    source = (np.arange(size) + 0.5) * (n / size) - 0.5
    source = np.clip(source, 0, n - 1)
    left = np.floor(source).astype(np.int64)
    right = np.minimum(left + 1, n - 1)
    fraction = (source - left).astype(x.dtype)
    return x[:, left] * (1 - fraction) + x[:, right] * fraction


def resize_inputs():
    return (np.random.default_rng(50).standard_normal((5, 175), dtype=np.float32),)


def resize_kernel(x, fault=None):
    out, last = np.empty((len(x), 700), np.float32), x.shape[1] - 1
    ratio, centre = np.float32(x.shape[1] / 700), 0 if fault == "no-half-pixel" else 0.5
    for j in range(700):
        at = min(max(ratio * np.float32(j + centre) - np.float32(centre), 0), last)
        low = int(at)
        a, b = x[:, low], x[:, min(low + 1, last)]
        if fault == "neighbours-swapped":
            a, b = b, a
        out[:, j] = a + np.float32(at - low) * (b - a)
    return out


add(
    "resize",
    resize_linear,
    resize_inputs,
    resize_kernel,
    {
        "no-half-pixel": (("step-skipped", "index-shifted", "wrong-constant"), ("+ 0.5",)),
        "neighbours-swapped": (("operands-swapped",), ("1 - fraction",)),
    },
)


# A nucleus filter for sampling, NumPy in float32


def top_p_probabilities(logits, temperature=0.7, top_p=0.8):
    scaled = logits / temperature
    probs = np.exp(scaled - scaled.max(axis=-1, keepdims=True))
    probs = probs / probs.sum(axis=-1, keepdims=True)
    order = np.argsort(-probs, axis=-1)
    ranked = np.take_along_axis(probs, order, axis=-1)
    keep = np.cumsum(ranked, axis=-1) - ranked < top_p
    kept = probs * np.take_along_axis(keep, np.argsort(order, axis=-1), axis=-1)
    return kept / kept.sum(axis=-1, keepdims=True)


def top_p_inputs():
    return (np.random.default_rng(51).standard_normal((12, 60), dtype=np.float32),)


def top_p_kernel(logits, fault=None):
    out = np.zeros_like(logits)
    factor = np.float32(0.7 if fault == "multiplied-by-temperature" else 1 / 0.7)
    for row, target in zip(logits, out, strict=True):
        e = np.exp((row - row.max()) * factor)
        mass, budget = np.float32(0), np.float32(0.8) * e.sum()
        for token in np.argsort(row)[::-1]:
            if mass + (e[token] if fault == "crossing-token-dropped" else 0) >= budget:
                break
            target[token] = e[token]
            mass += e[token]
        target /= mass
    return out


add(
    "top-p",
    top_p_probabilities,
    top_p_inputs,
    top_p_kernel,
    {
        "multiplied-by-temperature": (
            ("wrong-temperature", "wrong-constant", "wrong-function"),
            ("logits / temperature",),
        ),
        "crossing-token-dropped": (("mask-misplaced", "step-skipped"), ("keep = ",)),
    },
)


# A product with packed FP4 weights and power-of-two scales, NumPy in float16

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def mxfp4_linear(x, packed, exponents):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    scales = np.exp2(exponents.astype(np.float32) - 127)
    weight = FP4[codes] * np.repeat(scales, 32, axis=1)
    return (x.astype(np.float32) @ weight.T).astype(x.dtype)


def mxfp4_inputs():
    rng = np.random.default_rng(52)
    x = rng.standard_normal((7, 128)).astype(np.float16)
    packed = rng.integers(0, 256, (24, 64), dtype=np.uint8)
    return x, packed, rng.integers(121, 126, (24, 4), dtype=np.uint8)


def mxfp4_kernel(x, packed, exponents, fault=None):
    acc = np.zeros((len(x), len(packed)), np.float32)
    bias = 128 if fault == "exponent-bias-128" else 127
    for g in range(exponents.shape[1]):
        odd, even = np.divmod(packed[:, 16 * g : 16 * g + 16], 16)
        if fault == "high-nibble-first":
            odd, even = even, odd
        tile = x[:, 32 * g : 32 * g + 32].astype(np.float32)
        dot = tile[:, ::2] @ FP4[even].T + tile[:, 1::2] @ FP4[odd].T
        acc += np.ldexp(dot, exponents[:, g].astype(np.int32) - bias)
    return acc.astype(x.dtype)


add(
    "mxfp4",
    mxfp4_linear,
    mxfp4_inputs,
    mxfp4_kernel,
    {
        "high-nibble-first": (("wrong-pairing", "operands-swapped"), ("codes = ",)),
        "exponent-bias-128": (("wrong-constant",), ("- 127",)),
    },
)
