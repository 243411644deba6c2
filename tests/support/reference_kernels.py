"""References as kernel tests write them, each with sound and faulty kernels.

The kernels share no code with the package. A fault names its cause, and some text of its line.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

F32, F16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
INF = math.inf


class Problem(NamedTuple):
    reference: object
    inputs: object
    """From a function that draws normal values of a shape, in the dtype under test."""
    sound: dict
    faulty: dict


PROBLEMS = {}


class Draw:
    def __init__(self, dtype, seed, outliers=False):
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(seed)
        self.outliers = outliers

    def __call__(self, *shape, scale=1.0):
        values = torch.randn(shape, generator=self.generator) * scale
        if self.outliers and len(shape) > 1:
            values[..., :: max(shape[-1] // 2, 1)] *= 6
        return values.to(self.dtype)

    def ints(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)


def problem(inputs, name=None):
    def register(reference):
        found = PROBLEMS[name or reference.__name__] = Problem(reference, inputs, {}, {})
        reference.sound, reference.faulty = found.sound, found.faulty
        return reference

    return register


def in_float32(function):
    """As a fused kernel does: it loads half precision, computes in float32 and rounds once."""

    def kernel(*inputs):
        floats = [each for each in inputs if each.is_floating_point() and each.element_size() > 1]
        result = function(*(t.float() if t.is_floating_point() else t for t in inputs))
        narrow = min((each.dtype for each in floats), key=lambda dtype: dtype.itemsize)
        return (
            tuple(t.to(narrow) for t in result) if isinstance(result, tuple) else result.to(narrow)
        )

    return kernel


def gradients(function, count):
    """Of the first `count` inputs. The last input is the gradient of the result."""

    def backward(*inputs):
        leaves = [each.detach().requires_grad_() for each in inputs[:count]]
        return torch.autograd.grad(function(*leaves, *inputs[count:-1]), leaves, inputs[-1])

    return backward


# Attention


def flash(
    q,
    k,
    v,
    *,
    block=32,
    window=None,
    softcap=None,
    causal=True,
    scale=None,
    fault=None,
    backwards=False,
):
    dtype, (m, d), n, group = q.dtype, q.shape[-2:], k.shape[-2], q.shape[1] // k.shape[1]
    k, v = (
        t.repeat(1, group, 1, 1) if fault == "tiled" else t.repeat_interleave(group, 1)
        for t in (k, v)
    )
    scale = scale or d**-0.5
    if fault == "scale on q":
        q, scale = q * scale, 1.0
    if fault == "padding":
        k, v = (F.pad(t, (0, 0, 0, -n % block)) for t in (k, v))
    rows = torch.arange(m)[:, None] + (0 if fault == "top left" else n - m)
    top, total = torch.full((*q.shape[:-1], 1), -INF), 0.0
    out = torch.zeros(*q.shape[:-1], v.shape[-1])
    starts = range(0, n - n % block if fault == "tail" else n, block)
    for start in reversed(starts) if backwards else starts:
        keys, values = (
            k[:, :, start : start + block].float(),
            v[:, :, start : start + block].float(),
        )
        s = q.float() @ keys.mT * scale
        s = softcap * torch.tanh(s / softcap) if softcap else s
        behind = rows - torch.arange(start, start + keys.shape[-2]) + (fault == "one more")
        if causal:
            s = s.masked_fill(behind < 0, -5e4 if fault == "finite" else -INF)
        if window:
            s = s.masked_fill(behind >= window, -INF)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        safe = new if fault == "no guard" else new.nan_to_num(neginf=0)
        p, shrink = torch.exp(s - safe), torch.exp(top - safe)
        p = torch.exp2(s - safe) if fault == "exp2" else p
        shrink = torch.exp2(top - safe) if fault == "exp2" else shrink
        total = total * shrink + p.sum(-1, keepdim=True)
        out = (out if fault == "stale" else out * shrink) + p.to(dtype).float() @ values
        top = new
    return (out / total).to(dtype)


@problem(lambda r: (r(2, 6, 40, 32), r(2, 2, 130, 32), r(2, 2, 130, 32)))
def causal_attention(q, k, v):
    m, n, group = q.shape[-2], k.shape[-2], q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    s = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    s = s.masked_fill(~torch.ones(m, n, dtype=torch.bool).tril(n - m), -INF)
    return (s.softmax(-1) @ v.float()).to(q.dtype)


def lower_right(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])


def eager_attention(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~lower_right(q, k), -INF).softmax(-1) @ v


def with_fault(kernel, fault, **keywords):
    return lambda *inputs: kernel(*inputs, fault=fault, **keywords)


causal_attention.sound.update(
    flash=flash,
    backwards=lambda *t: flash(*t, block=16, backwards=True),
    sdpa=lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, lower_right(q, k), enable_gqa=True
    ),
)
causal_attention.faulty.update(
    top_left=(with_fault(flash, "top left"), "mask-misplaced", "masked_fill"),
    one_more_key=(with_fault(flash, "one more"), "mask-misplaced", "masked_fill"),
    no_mask=(lambda *t: flash(*t, causal=False), "mask-misplaced", "masked_fill"),
    tiled_heads=(with_fault(flash, "tiled"), "wrong-pairing", "repeat_interleave"),
    not_rescaled=(with_fault(flash, "stale"), "stale-maximum", "softmax"),
    last_block=(with_fault(flash, "tail"), "partial-sum", "softmax"),
    scale=(lambda *t: flash(*t, scale=0.125), "wrong-constant", "sqrt"),
    exp2=(with_fault(flash, "exp2"), "wrong-function", "softmax"),
    k_for_v=(lambda q, k, v: flash(q, v, k), "operands-swapped", ""),
)


@problem(lambda r: (r(1, 2, 96, 32, scale=3), r(1, 2, 96, 32, scale=2), r(1, 2, 96, 32)))
def window_attention(q, k, v):
    s = torch.einsum("bhmd,bhnd->bhmn", q.float(), k.float()) * q.shape[-1] ** -0.5
    s = 20 * torch.tanh(s / 20)
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    s = torch.where((behind >= 0) & (behind < 24), s, -INF)
    return torch.einsum("bhmn,bhnd->bhmd", s.softmax(-1).to(v.dtype), v)


window_attention.sound.update(flash=lambda *t: flash(*t, window=24, softcap=20))
window_attention.faulty.update(
    long_window=(lambda *t: flash(*t, window=25, softcap=20), "mask-misplaced", "where"),
    no_softcap=(lambda *t: flash(*t, window=24), "step-skipped", "tanh"),
    other_cap=(lambda *t: flash(*t, window=24, softcap=30), "wrong-constant", "tanh"),
    masked_block=(with_fault(flash, "no guard", window=24, softcap=20), "not-finite", "softmax"),
)


@problem(lambda r: (r(2, 2, 33, 48, scale=4), r(2, 2, 130, 48, scale=4), r(2, 2, 130, 48)))
def peaked_attention(q, k, v):
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float()).to(q.dtype)


peaked_attention.sound.update(
    flash=lambda *t: flash(*t, causal=False), sdpa=F.scaled_dot_product_attention
)
peaked_attention.faulty.update(
    scale_on_q=(with_fault(flash, "scale on q", causal=False), "rounded-early", "scaled_dot"),
    scale=(lambda *t: flash(*t, causal=False, scale=0.15), "wrong-constant", "scaled_dot"),
)


@problem(lambda r: (r(2, 2, 33, 32), r(2, 2, 130, 32), r(2, 2, 130, 32)))
def attention_in_numpy(q, k, v):
    q, k, v = (np.asarray(each, dtype=np.float64) for each in (q, k, v))
    s = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    p = np.exp(s - s.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    return p @ v


attention_in_numpy.sound.update(
    flash=lambda *t: flash(*t, causal=False), sdpa=F.scaled_dot_product_attention
)
attention_in_numpy.faulty.update(
    padding=(with_fault(flash, "padding", causal=False), "padding-counted", "p.sum"),
    last_block=(with_fault(flash, "tail", causal=False), "partial-sum", "p.sum"),
    not_rescaled=(with_fault(flash, "stale", causal=False, block=64), "stale-maximum", "s.max"),
)


def plain_causal(q, k, v):
    s = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    s = s + torch.full(s.shape[-2:], -INF).triu(1)
    return (torch.softmax(s, -1) @ v.float()).to(q.dtype)


def flash_backward(q, k, v, dy, fault=None):
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    out = flash(q, k, v).float()
    q, k, v, dy = (each.float() for each in (q, k, v, dy))
    s = (q @ k.mT * scale).masked_fill(~lower_right(q, k), -INF)
    p = torch.exp(s - s.logsumexp(-1, keepdim=True))
    ds = p * (dy @ v.mT - (0 if fault == "no delta" else (dy * out).sum(-1, keepdim=True)))
    ds, p = ds.to(dtype).float(), p.to(dtype).float()
    scale = 1 if fault == "no scale" else scale
    return tuple(t.to(dtype) for t in (ds @ k * scale, ds.mT @ q * scale, p.mT @ dy))


attention_backward = problem(
    lambda r: [r(1, 2, 70, 32, scale=1.5) for _ in range(4)], "attention_backward"
)(gradients(plain_causal, 3))
attention_backward.sound.update(
    flash=flash_backward,
    sdpa=gradients(lambda *t: F.scaled_dot_product_attention(*t, is_causal=True), 3),
)
attention_backward.faulty.update(
    no_delta=(with_fault(flash_backward, "no delta"), "step-skipped", "softmax"),
    no_scale=(with_fault(flash_backward, "no scale"), "step-skipped", "-0.5"),
)


# Rotary embeddings


def rotary(x, positions, theta=10000.0, width=None, fault=None):
    width = width or x.shape[-1]
    steps = torch.arange(0, width, 2) / (x.shape[-1] if fault == "head's width" else width)
    frequencies = torch.exp(-math.log(theta) * steps)
    positions = positions - positions[0] if fault == "from 0" else positions
    positions = positions.to(BF16).float() if fault == "half positions" else positions
    frequencies = frequencies.to(BF16).float() if fault == "half frequencies" else frequencies
    angles = positions[:, None] * frequencies * (-1 if fault == "backwards" else 1)
    first, second = slice(0, width // 2), slice(width // 2, width)
    if fault == "neighbours":
        first, second = slice(0, width, 2), slice(1, width, 2)
    a, b, out = x[..., first].float(), x[..., second].float(), x.clone()
    out[..., first], out[..., second] = (
        a * angles.cos() - b * angles.sin(),
        b * angles.cos() + a * angles.sin(),
    )
    return out


@problem(lambda r: (r(2, 3, 50, 64), torch.arange(1000, 1050)))
def rope(x, positions):
    d = x.shape[-1]
    frequencies = 1.0 / 10000 ** (torch.arange(0, d, 2).float() / d)
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
    a, b = x.float().chunk(2, -1)
    return (x.float() * angles.cos() + torch.cat((-b, a), -1) * angles.sin()).to(x.dtype)


def eager_rope(x, positions):
    angles = (positions[:, None] * 10000 ** -(torch.arange(0, 64, 2) / 64)).repeat(1, 2)
    return x * angles.cos().to(x.dtype) + torch.cat(
        (-x[..., 32:], x[..., :32]), -1
    ) * angles.sin().to(x.dtype)


rope.sound.update(fused=rotary, eager=eager_rope)
rope.faulty.update(
    neighbours=(with_fault(rotary, "neighbours"), "wrong-pairing", "chunk"),
    theta=(lambda *t: rotary(*t, theta=500000.0), "wrong-constant", "10000"),
    odd_theta=(lambda *t: rotary(*t, theta=12345.0), "wrong-constant", "10000"),
    half_positions=(with_fault(rotary, "half positions"), "rounded-early", "positions"),
    half_frequencies=(with_fault(rotary, "half frequencies"), "rounded-early", "frequencies"),
    from_zero=(with_fault(rotary, "from 0"), "index-shifted", "positions"),
    backwards=(with_fault(rotary, "backwards"), "wrong-function", "sin"),
)


@problem(lambda r: (r(2, 50, 64), torch.arange(300, 350)))
def partial_rope_in_numpy(x, positions):
    angles = positions[:, None] * 10000.0 ** (-np.arange(0, 32, 2) / 32)
    out = np.array(x, dtype=np.float32)
    a, b = out[..., :16].copy(), out[..., 16:32].copy()
    out[..., :16] = a * np.cos(angles) - b * np.sin(angles)
    out[..., 16:32] = b * np.cos(angles) + a * np.sin(angles)
    return out


partial_rope_in_numpy.sound.update(fused=lambda *t: rotary(*t, width=32))
partial_rope_in_numpy.faulty.update(
    neighbours=(with_fault(rotary, "neighbours", width=32), "wrong-pairing", "out["),
    heads_width=(with_fault(rotary, "head's width", width=32), "wrong-constant", "10000"),
)


@problem(lambda r: (r(2, 20, 32), torch.arange(100, 120)))
def complex_rope(x, positions):
    angles = torch.outer(positions, 10000 ** -(torch.arange(0, 32, 2) / 32))
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return (
        torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))
        .flatten(-2)
        .to(x.dtype)
    )


complex_rope.sound.update(fused=with_fault(rotary, "neighbours"))
complex_rope.faulty.update(halves=(rotary, "wrong-pairing", "reshape"))


# Products of matrices


def tiled_product(a, b, *, step=32, fault=None, total_dtype=F32):
    if fault == "strides":
        b = b.as_strided(b.shape, (b.shape[1], 1))
    total, k = torch.zeros(a.shape[0], b.shape[1], dtype=total_dtype), a.shape[1]
    for start in range(0, k - k % step if fault == "tail" else k, step):
        total += (a[:, start : start + step].float() @ b[start : start + step].float()).to(
            total_dtype
        )
    if fault == "edge":
        total[32:], total[:, 32:] = 0, 0
    return total.to(a.dtype)


def cut(values, digits):
    fraction, exponent = torch.frexp(values)
    return torch.ldexp(torch.ldexp(fraction, torch.tensor(digits)).trunc(), exponent - digits)


def tensor_core(a, b, step=8):
    """It adds exact products a few at a time, and cuts each total toward zero."""
    total = torch.zeros(a.shape[0], b.shape[1], dtype=torch.float64)
    for start in range(0, a.shape[1], step):
        total = cut(
            total + a[:, start : start + step].double() @ b[start : start + step].double(), 24
        )
    return total.float()


@problem(lambda r: (r(40, 2058), r(36, 2058).T))
def matmul(a, b):
    return a @ b


matmul.sound.update(
    tiled=tiled_product,
    plain=torch.matmul,
    tensor_core=lambda a, b: a @ b if a.dtype == F32 else tensor_core(a, b),
)
matmul.faulty.update(
    half_total=(
        lambda a, b: tiled_product(a, b, total_dtype=BF16 if a.dtype == F32 else a.dtype),
        "half-accumulation",
        "a @ b",
    ),
    tail=(with_fault(tiled_product, "tail"), "partial-sum", "a @ b"),
    edge=(with_fault(tiled_product, "edge"), "tail-unwritten", "a @ b"),
    strides=(with_fault(tiled_product, "strides"), "wrong-stride", "a @ b"),
)


@problem(lambda r: (r(24, 4096).abs(), r(4096, 24).abs() / 64))
def positive_matmul(a, b):
    return a.double() @ b.double()


positive_matmul.sound.update(tiled=tiled_product, tensor_core=matmul.sound["tensor_core"])


def dequantising(x, codes, scales, zeros, fault=None):
    total = 0
    for block in range(4):
        at = slice(block * 128, block * 128 + 128)
        own = 0 if fault == "first" else block
        weights = (
            codes[at].float() - (0 if fault == "no zero" else zeros[block].float())
        ) * scales[own].float()
        total = total + x[:, at].float() @ weights.to(x.dtype).float()
    return total.to(x.dtype)


@problem(
    lambda r: (
        r(20, 512),
        r.ints(0, 16, 512, 24, dtype=torch.uint8),
        r(4, 24).abs() / 50 + 0.01,
        r.ints(6, 10, 4, 24, dtype=torch.uint8),
    )
)
def int4_matmul(x, codes, scales, zeros):
    centred = codes.float() - zeros.float().repeat_interleave(128, 0)
    weights = centred * scales.float().repeat_interleave(128, 0)
    return (x.float() @ weights).to(x.dtype)


int4_matmul.sound.update(tiled=dequantising)
int4_matmul.faulty.update(
    first_scales=(with_fault(dequantising, "first"), "scale-misplaced", "scales"),
    no_zero=(with_fault(dequantising, "no zero"), "step-skipped", "zeros"),
)


def quantising(x, fault=None):
    scale = x.float().abs().amax(-1, keepdim=True) * (1 / (128 if fault == "128" else 127))
    scaled = x.float() * scale.reciprocal()
    return (scaled if fault == "cut" else scaled.round()).clamp(-128, 127).to(torch.int8), scale


@problem(lambda r: (r(64, 300),))
def int8_quantiser(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    codes = torch.round(x.float() / scale)
    return codes.to(torch.int8), scale


int8_quantiser.sound.update(fused=quantising)
int8_quantiser.faulty.update(
    cut=(with_fault(quantising, "cut"), "step-skipped", "round"),
    range=(lambda x: (quantising(x)[0], quantising(x, "128")[1]), "wrong-constant", "127"),
)


@problem(lambda r: (r(32, 256), r(32, 256)))
def float8_swiglu(gate, up):
    y = F.silu(gate.float()) * up.float()
    scale = y.abs().amax(-1, keepdim=True) / 448
    return (y / scale).to(torch.float8_e4m3fn), scale


def float8_kernel(gate, up, most=448):
    y = gate.float() * up.float() / (1 + torch.exp(-gate.float()))
    top = y.abs().amax(-1, keepdim=True)
    return (y * (most / top)).to(torch.float8_e4m3fn), top / most


float8_swiglu.sound.update(fused=float8_kernel)
float8_swiglu.faulty.update(swapped=(lambda g, u: float8_kernel(u, g), "operands-swapped", "silu"))


@problem(
    lambda r: (
        r(30, 64),
        r(96, 64, scale=0.125),
        r(96, 64, scale=0.125),
        r(64, 96, scale=0.1),
        r(64),
    )
)
def mlp(x, gate, up, down, bias):
    hidden = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return F.linear(hidden, down, bias)


mlp.sound.update(fused=in_float32(mlp), plain=mlp)
mlp.faulty.update(
    swapped=(lambda x, g, u, d, b: mlp(x, u, g, d, b), "operands-swapped", "silu"),
    gelu=(lambda x, g, u, d, b: (F.gelu(x @ g.T) * (x @ u.T)) @ d.T + b, "wrong-function", "silu"),
    no_bias=(lambda x, g, u, d, b: mlp(x, g, u, d, None), "step-skipped", "bias"),
    bias_twice=(lambda x, g, u, d, b: mlp(x, g, u, d, b) + b, "applied-twice", "bias"),
    too_large=(
        lambda *t: (in_float32(mlp)(*t).float() * 1.01).to(t[0].dtype),
        "wrong-constant",
        "bias",
    ),
)


@problem(lambda r: (r(2, 20, 9, 9), r(6, 20, 3, 3), r(6)))
def convolution(x, w, b):
    return F.conv2d(x, w, b, padding=1)


convolution.sound.update(
    plain=convolution,
    unfolded=in_float32(
        lambda x, w, b: (w.flatten(1) @ F.unfold(x, 3, padding=1) + b[:, None]).unflatten(2, (9, 9))
    ),
)
convolution.faulty.update(
    flipped=(lambda x, w, b: convolution(x, w.flip(2, 3), b), "wrong-pairing", "conv2d"),
    no_bias=(lambda x, w, b: convolution(x, w, None), "step-skipped", "conv2d"),
    channels=(lambda x, w, b: convolution(x[:, :16], w[:, :16], b), "partial-sum", "conv2d"),
)


# Activations


def tanh_gelu(x, by_exp=False):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return (
        0.5
        * x
        * (
            1
            + ((torch.exp(2 * inner) - 1) / (torch.exp(2 * inner) + 1) if by_exp else inner.tanh())
        )
    )


@problem(lambda r: (r(32, 200, scale=2),))
def gelu(x):
    return F.gelu(x)


gelu.sound.update(plain=gelu, by_erfc=in_float32(lambda x: x * torch.erfc(x * -(0.5**0.5)) / 2))
gelu.faulty.update(
    by_tanh=(in_float32(tanh_gelu), "wrong-function", "gelu"),
    silu=(F.silu, "wrong-function", "gelu"),
)


@problem(lambda r: (r(32, 200, scale=5),))
def gelu_by_hand(x):
    inner = 0.7978845608 * (x.float() + 0.044715 * x.float() ** 3)
    return (0.5 * x.float() * (1 + torch.tanh(inner))).to(x.dtype)


gelu_by_hand.sound.update(fused=lambda x: F.gelu(x, approximate="tanh"))
gelu_by_hand.faulty.update(
    overflow=(in_float32(lambda x: tanh_gelu(x, True)), "not-finite", "tanh"),
    by_erf=(F.gelu, "wrong-function", "tanh"),
    constant=(
        in_float32(lambda x: x * torch.sigmoid(1.5957691 * (x + 0.44715 * x**3))),
        "wrong-constant",
        "0.044715",
    ),
)


@problem(lambda r: (r(24, 256),))
def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


swiglu.sound.update(
    fused=in_float32(lambda x: x[:, :128] * x[:, 128:] / (1 + torch.exp(-x[:, :128]))),
    eager=lambda x: F.silu(x[:, :128]) * x[:, 128:],
)
swiglu.faulty.update(
    swapped=(lambda x: F.silu(x[:, 128:]) * x[:, :128], "operands-swapped", "silu"),
    interleaved=(lambda x: F.silu(x[:, ::2]) * x[:, 1::2], "wrong-pairing", "chunk"),
    no_up=(lambda x: F.silu(x[:, :128]), "step-skipped", "silu"),
)


@problem(lambda r: (r(24, 100),))
def leaky(x):
    return torch.where(x > 0, x, 0.01 * x)


leaky.sound.update(fused=F.leaky_relu)
leaky.faulty.update(slope=(lambda x: F.leaky_relu(x, 0.02), "wrong-constant", "0.01"))


# Losses


def logits_and_targets(r):
    targets = r.ints(0, 300, 24)
    targets[::5] = -100
    logits = r(24, 300, scale=2)
    logits[torch.arange(1, 24, 3), targets[1::3].clamp(0)] += 16
    return logits, targets


def fused_loss(x, targets, smoothing=0.1, fault=None):
    x, kept = x.float(), targets != -100
    targets = targets.roll(-1) if fault == "next" else targets
    kept, lse = targets != -100, x.logsumexp(-1)
    own = x.gather(1, targets.clamp(0)[:, None])[:, 0]
    smooth = smoothing * (lse - x.mean(-1))
    total = (
        (1 - smoothing) * (lse - own) * kept + (smooth if fault == "smoothed" else smooth * kept)
    ).sum()
    return total / (len(x) if fault == "all" else kept.sum())


@problem(logits_and_targets)
def cross_entropy(x, targets):
    return F.cross_entropy(x.float(), targets, label_smoothing=0.1)


cross_entropy.sound.update(fused=fused_loss)
cross_entropy.faulty.update(
    all_rows=(with_fault(fused_loss, "all"), "wrong-count", "cross_entropy"),
    smoothed_padding=(with_fault(fused_loss, "smoothed"), "wrong-count", "cross_entropy"),
    next_target=(with_fault(fused_loss, "next"), "index-shifted", "cross_entropy"),
)


def loss_backward(x, targets, dy, fault=None):
    p = torch.exp(x.float() - x.float().logsumexp(-1, keepdim=True))
    p = p.to(BF16 if x.dtype == F32 else x.dtype).float() if fault == "rounded" else p
    p = p - F.one_hot(targets.clamp(0), x.shape[1])
    return (
        (
            p * (dy[:1] if fault == "one dy" else dy).float()[:, None] * (targets != -100)[:, None]
        ).to(x.dtype),
    )


def per_token_loss(x, targets):
    return F.cross_entropy(x.float(), targets, reduction="none").to(x.dtype)


cross_entropy_backward = problem(
    lambda r: (*logits_and_targets(r), r(24)), "cross_entropy_backward"
)(gradients(per_token_loss, 1))
cross_entropy_backward.sound.update(fused=loss_backward)
cross_entropy_backward.faulty.update(
    rounded=(with_fault(loss_backward, "rounded"), "rounded-early", "cross_entropy"),
    one_dy=(with_fault(loss_backward, "one dy"), "mixed-rows", ""),
)


@problem(lambda r: (r(16, 500, scale=2), r(16, 500, scale=2)))
def divergence(x, y):
    log_p, log_q = F.log_softmax(x.float(), -1), F.log_softmax(y.float(), -1)
    return (log_q.exp() * (log_q - log_p)).sum(-1)


divergence.sound.update(
    fused=lambda x, y: F.kl_div(
        x.float().log_softmax(-1), y.float().softmax(-1), reduction="none"
    ).sum(-1)
)
divergence.faulty.update(swapped=(lambda x, y: divergence(y, x), "operands-swapped", "log_softmax"))


# Norms, scans and routers


def norm_kernel(x, w, b, eps=1e-5, fault=None):
    f, n = x.float(), x.shape[-1]
    centred = f - f.mean(-1, keepdim=True)
    squares = F.pad(f, (0, -n % 128)) - f.mean(-1, keepdim=True) if fault == "padding" else centred
    variance = (squares * squares).sum(-1, keepdim=True) / (n - (fault == "unbiased"))
    rstd = 1 / (variance + eps) if fault == "no root" else torch.rsqrt(variance + eps)
    return (centred * rstd * w.float() + b.float()).to(x.dtype)


@problem(lambda r: (r(32, 72, scale=0.01) + 0.01, r(72), r(72)))
def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


layer_norm.sound.update(plain=layer_norm, fused=norm_kernel)
layer_norm.faulty.update(
    eps=(lambda *t: norm_kernel(*t, eps=1e-6), "wrong-constant", "layer_norm"),
    unbiased=(with_fault(norm_kernel, "unbiased"), "wrong-count", "layer_norm"),
    padding=(with_fault(norm_kernel, "padding"), "padding-counted", "layer_norm"),
    no_root=(with_fault(norm_kernel, "no root"), "wrong-function", "layer_norm"),
)

layer_norm_backward = problem(
    lambda r: (r(40, 96) + 1, r(96), r(96), r(40, 96)), "layer_norm_backward"
)(gradients(layer_norm, 3))
layer_norm_backward.sound.update(
    fused=in_float32(layer_norm_backward), by_hand=gradients(norm_kernel, 3)
)


@problem(lambda r: (r(48, 48, scale=3),))
def softmax(x):
    return torch.softmax(x * 0.3, -1)


softmax.sound.update(
    plain=softmax,
    fused=in_float32(lambda x: torch.exp(x * 0.3 - (x * 0.3).logsumexp(-1, keepdim=True))),
)
softmax.faulty.update(columns=(lambda x: torch.softmax(x * 0.3, 0), "wrong-axis", "softmax"))


@problem(lambda r: (r(3, 40, 16).sigmoid(), r(3, 40, 16)))
def scan(decay, x):
    state, out = torch.zeros_like(x[:, 0], dtype=F32), torch.empty_like(x)
    for t in range(x.shape[1]):
        state = decay[:, t] * state + x[:, t]
        out[:, t] = state
    return out


def parallel_scan(a, x):
    for step in (1, 2, 4, 8, 16, 32):
        x = x + a * F.pad(x, (0, 0, step, 0))[:, :-step]
        a = a * F.pad(a, (0, 0, step, 0), value=1)[:, :-step]
    return x


scan.sound.update(parallel=in_float32(parallel_scan))
scan.faulty.update(late_decay=(lambda a, x: scan(a.roll(1, 1), x), "index-shifted", "decay"))


@problem(lambda r: (r(8, 700),))
def running_sum(x):
    return x.float().cumsum(-1)


running_sum.sound.update(product=lambda x: x.float() @ torch.ones(700, 700).triu())
running_sum.faulty.update(
    no_carry=(
        lambda x: torch.cat([t.float().cumsum(-1) for t in x.split(256, -1)], -1),
        "partial-sum",
        "cumsum",
    )
)


@problem(lambda r: (r(200, 16),))
def router(logits):
    weights, experts = logits.float().softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts


def routing(logits, renormalises=True):
    top, experts = logits.float().flip(-1).topk(2)
    return top.softmax(-1) if renormalises else (
        top - logits.float().logsumexp(-1, keepdim=True)
    ).exp(), 15 - experts


router.sound.update(last_of_equals=routing)
router.faulty.update(not_renormalised=(lambda x: routing(x, False), "step-skipped", "weights.sum"))


def inputs_for(name, dtype, seed=0, outliers=False):
    """For the kernels, and for the reference."""
    tensors = PROBLEMS[name].inputs(Draw(dtype, seed, outliers))
    return tensors, list(map(as_numpy, tensors)) if name.endswith("in_numpy") else tensors


def as_numpy(tensor):
    import ml_dtypes

    is_bfloat = tensor.dtype == BF16
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else tensor.numpy()
    )
