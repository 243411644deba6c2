"""Forty faulty normalisation and softmax kernels, each with the stage that holds its fault.

Twenty are rebuilt in NumPy from the public threads that they cite: the fault is the thread's, the
code, shapes and data are not. Twenty change one line of a plain kernel. The stages are
model-labelled, and were fixed before any diagnosis was seen.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
EPS = 1e-5
BLOCK = 128
WARP = 32


class Unseen(NamedTuple):
    name: str
    stage: str
    source: str
    make: Callable


def memory(tensor):
    """The flat float32 buffer behind an input, and its strides in elements."""
    base = tensor[0] if isinstance(tensor, tuple) else tensor
    return base.ravel("K").astype(F32), [s // base.itemsize for s in base.strides]


def load(buffer, at, mask=True, other=0):
    """A masked load. Memory outside the buffer holds `other` too."""
    inside = mask & (at >= 0) & (at < buffer.size)
    return np.where(inside, buffer.take(at, mode="clip"), F32(other))


def grid(rows, n, block=BLOCK):
    """Row numbers, and column numbers padded to whole blocks."""
    return np.arange(rows)[:, None], np.arange(-(-n // block) * block)


def total(values):
    return values.sum(-1, keepdims=True)


def norm(m, op, t, shape, groups):
    rows, n = shape
    row, col = grid(rows, n)
    mask = col < n
    buffer, (stride, step) = memory(t["x"])
    start = row * m("row-stride-is-width", stride, n)
    x = load(buffer, start + col * step, mask)
    again = load(buffer, start + col * m("second-pass-unit-stride", step, 1), mask)
    if "residual" in t:
        residual = load(memory(t["residual"])[0], m("residual-no-row", row * n + col, col), mask)
        x, again = x + residual, again + residual
    mean = total(x) / n if op == "layernorm" else 0
    centred = m("variance-unmasked", np.where(mask, x - mean, 0), x - mean)
    squares = (centred * centred).reshape(rows, -1, BLOCK).sum(-1)
    var = 0
    for block in range(squares.shape[1]):
        var = m("squares-assigned", var, 0) + squares[:, block, None] / n
    rstd = 1 / np.sqrt(var + EPS)
    w = load(memory(t["weight"])[0], m("weight-no-block-offset", col, col % BLOCK), mask)
    y = (again - mean) * rstd * m("unit-offset-twice", w, w + 1)
    if "bias" in t:
        b = load(memory(t["bias"])[0], col, mask)
        y = m("bias-subtracted", y + b, y - b)
    out = np.zeros(rows * n + BLOCK, F32)
    stored = col < m("store-rounded-up-to-word", n, n + n % 2)
    for r in reversed(range(m("grid-capped", rows, min(rows, 48)))):
        out[r * n + col[stored]] = y[r, stored]
    return {"y": out[: rows * n].reshape(shape)}


def groupnorm(m, op, t, shape, groups):
    batch, channels, height, width = shape
    hw, size = height * width, channels // groups
    n = size * hw
    row, col = grid(batch * groups, n, 1)
    buffer = memory(t["x"])[0]
    lanes = np.arange(m("padding-channels-unmasked", size, 1 << (size - 1).bit_length()) * hw)
    mask = row % groups * size + lanes // hw < channels
    x = load(buffer, row * n + lanes, mask)
    padding = m("tile-padding-counted", 0, size * (-hw % WARP))
    mean = total(x) / (n + padding)
    var = (total(np.where(mask, x - mean, 0) ** 2) + padding * mean**2) / (n + padding)
    rstd = 1 / m("sqrt-dropped", np.sqrt(var + EPS), var + EPS)
    channel = row % groups * size + m("channel-modulo", col // hw, col % size)
    channel = m("affine-per-group", channel, row % groups)
    w, b = memory(t["weight"])[0][channel], memory(t["bias"])[0][channel]
    y = ((buffer[row * n + col] - mean) * rstd * w + b).reshape(shape)
    return {"y": m("saved-channels-last", y, y.transpose(0, 2, 3, 1))}


def softmax(m, op, t, shape, groups):
    rows, n = shape
    row, col = grid(rows, n)
    at = row * m("row-stride-short", n, n - 1) + col
    x = load(memory(t["x"])[0], at, m("load-mask-inclusive", col < n, col <= n), -np.inf)
    warps = x.reshape(rows, -1, 16).max(-1)
    top = m("max-of-first-subgroups", warps, warps[:, :16]).max(-1, keepdims=True)
    lanes = x.reshape(rows, -1, WARP)
    lane_top = m("lane-sums-not-rescaled", top[:, None], lanes.max(1, keepdims=True))
    shifted = (lanes - lane_top).reshape(rows, -1)
    shifted = m("last-tile-unshifted", shifted, np.where(col < (n - 1) // WARP * WARP, shifted, x))
    sums = np.exp(shifted).reshape(lanes.shape).sum(1)
    offset = WARP // 2
    while offset > m("shuffle-stops-early", 0, 1):
        sums = sums[:, :offset] + sums[:, offset : 2 * offset]
        offset //= 2
    s = sums[:, :1]
    y = np.exp(x - top) / s if op == "softmax" else x - top - np.log(s)
    out = np.zeros(shape, F32)
    end = m("store-blocks-floored", n, n // BLOCK * BLOCK)
    out[:, :end] = y[:, :end]
    return {"y": out}


def column_sums(m, terms, programs=16):
    """Each program adds up a run of rows, and a second pass adds up the programs."""
    rows = len(terms)
    run = m("rows-per-program-floored", -(-rows // programs), rows // programs)
    stop = m("row-range-inclusive", run, run + 1)
    partials = np.stack([terms[p * run : p * run + stop].sum(0) for p in range(programs)])
    return m("half-wave-reduced", partials, partials[: programs // 2]).sum(0)


def norm_backward(m, op, t, shape, groups):
    rows, n = shape
    row, col = grid(rows, n, 1)
    centred = op == "layernorm-backward"
    x = memory(t["x"])[0][row * n + col]
    buffer, (stride, step) = memory(t["dy"])
    dy = buffer[m("dy-assumed-contiguous", row * stride + col * step, row * n + col)]
    w = memory(t["weight"])[0]
    mean = total(x) / n if centred else 0
    rstd = 1 / np.sqrt(total((x - mean) ** 2) / n + EPS)
    rstd = rstd[m("rstd-of-first-row", row, 0 * row), 0]
    xhat, g = (x - mean) * rstd, dy * w
    c1 = total(m("row-sum-without-weight", g, dy) * xhat) / n
    c2 = total(g) / n if centred else 0 * c1
    if m("row-sums-over-whole-tile", False, True):
        c1, c2 = (total(c.reshape(-1, 4)).repeat(4, 0) for c in (c1, c2))
    if m("row-sum-broadcast-across", False, True):
        c1 = c1[row // n * n + col, 0]
    dx = (g - xhat * c1 - m("mean-term-sign", c2, -c2)) * rstd
    if m("inverse-with-wrong-column", False, True):
        b, other = np.linspace(-0.2, 0.2, n, dtype=F32), col // WARP * WARP + row % WARP
        xhat = (xhat * w + b - load(b, other)) / load(w, other, other=1)
    dweight = column_sums(m, m("dweight-of-weighted-dy", dy, g) * xhat)
    dbias = column_sums(m, m("dy-overwritten-by-dx", dy, np.where(row < rows // 2, dy, dx)))
    return {"dx": dx, "dweight": dweight, "dbias": dbias}


def groupnorm_backward(m, op, t, shape, groups):
    batch, channels, height, width = shape
    hw, size = height * width, channels // groups
    n = size * hw
    row, col = grid(batch * groups, n, 1)
    x, dy = (memory(t[name])[0][row * n + col] for name in ("x", "dy"))
    mean = total(x) / n
    rstd = 1 / np.sqrt(total((x - mean) ** 2) / n + EPS)
    group = m("group-by-division", row % groups, row // batch)
    xhat, g = (x - mean) * rstd, dy * memory(t["weight"])[0][group * size + col // hw]
    dx = (g - (xhat * total(g * xhat) + total(g)) / m("count-is-plane", n, hw)) * rstd
    end = m("plane-is-last-axis", hw, width)
    dweight, dbias = (
        v.reshape(batch, channels, hw)[..., :end].sum((0, 2)) for v in (dy * xhat, dy)
    )
    return {"dx": dx.reshape(shape), "dweight": dweight, "dbias": dbias}


def softmax_backward(m, op, t, shape, groups):
    rows, n = shape
    row, col = grid(rows, n)
    buffer, (stride, _) = memory(t["x"])
    y = load(buffer, row * m("output-assumed-contiguous", stride, n) + col, col < n)
    dy = load(memory(t["dy"])[0], row * n + col, col < n)
    dot = total(dy * m("dot-of-wrong-operand", y, dy))
    return {"dx": (y * (dy - dot))[:, :n]}


PLAIN = {
    "layernorm": norm,
    "rmsnorm": norm,
    "groupnorm": groupnorm,
    "softmax": softmax,
    "logsoftmax": softmax,
    "layernorm-backward": norm_backward,
    "rmsnorm-backward": norm_backward,
    "groupnorm-backward": groupnorm_backward,
    "softmax-backward": softmax_backward,
}


def inputs(rng, op, dtype, shape, scale=1.5, residual=False, fortran=None, pad=0):
    t = {"x": scale * rng.normal(size=shape) + rng.normal(0.5, 0.5, (*shape[:-1], 1))}
    if op == "softmax-backward":
        t["x"] = np.exp(t["x"]) / total(np.exp(t["x"]))
    if "norm" in op:
        t["weight"] = rng.normal(1, 0.3, shape[1])
    if op in ("layernorm", "groupnorm"):
        t["bias"] = rng.normal(0, 0.3, shape[1])
    if residual:
        t["residual"] = rng.normal(size=shape)
    if op.endswith("backward"):
        t["dy"] = rng.normal(0.1, 1, shape)
    t = {name: value.astype(dtype) for name, value in t.items()}
    if fortran:
        t[fortran] = np.asfortranarray(t[fortran])
    if pad:
        beside = rng.choice(t["x"].ravel(), (shape[0], pad))
        t["x"] = (np.concatenate([t["x"], beside], 1), f"[:, :{shape[1]}]")
    return t


def run(fault, op, output, dtype, shape, rng, groups=None, **options):
    def m(name, right, wrong):
        return wrong if name == fault else right

    tensors = inputs(rng, op, dtype, shape, **options)
    with np.errstate(all="ignore"):
        result = PLAIN[op](m, op, tensors, shape, groups)[output].astype(dtype, order="C")
    return op, tensors, {"groups": groups} if groups else {}, {output: result}


def case(name, stage, op, output, dtype, shape, thread=None, **options):
    source = f"https://github.com/{thread}" if thread else "mutation"
    return Unseen(name, stage, source, partial(run, name, op, output, dtype, shape, **options))


LN, RMS, GN, SM, LSM = "layernorm", "rmsnorm", "groupnorm", "softmax", "logsoftmax"
LNB, RMSB, GNB, SMB = (f"{op}-backward" for op in (LN, RMS, GN, SM))

KERNELS = [
    case(
        "second-pass-unit-stride",
        "addressing",
        RMS,
        "y",
        F16,
        (64, 512),
        "ModelTC/LightLLM/pull/1468",
        fortran="x",
    ),
    case(
        "row-stride-is-width",
        "addressing",
        RMS,
        "y",
        BF16,
        (32, 1536),
        "vllm-project/vllm-xpu-kernels/pull/397",
        pad=576,
    ),
    case(
        "store-rounded-up-to-word", "addressing", RMS, "y", F16, (7, 769), "ROCm/aiter/issues/5044"
    ),
    case(
        "grid-capped", "coverage", RMS, "y", BF16, (128, 1024), "vllm-project/vllm-ascend/pull/5012"
    ),
    case("unit-offset-twice", "affine", RMS, "y", F32, (10, 3840), "utensils/mold/pull/1078"),
    case(
        "padding-channels-unmasked",
        "statistics",
        GN,
        "y",
        F32,
        (2, 48, 32, 32),
        "flagos-ai/FlagGems/pull/4985",
        groups=16,
    ),
    case(
        "tile-padding-counted",
        "statistics",
        GN,
        "y",
        BF16,
        (2, 256, 10, 20),
        "tenstorrent/tt-metal/issues/50682",
        groups=32,
    ),
    case(
        "affine-per-group",
        "affine",
        GN,
        "y",
        F32,
        (2, 128, 13, 19),
        "Oneflow-Inc/oneflow/pull/4848",
        groups=32,
    ),
    case(
        "lane-sums-not-rescaled",
        "statistics",
        SM,
        "y",
        F32,
        (64, 768),
        "KarhouTam/cuda-kernels/issues/1",
    ),
    case(
        "max-of-first-subgroups",
        "statistics",
        SM,
        "y",
        F32,
        (64, 1024),
        "ggml-org/llama.cpp/pull/24451",
        scale=120,
    ),
    case(
        "last-tile-unshifted",
        "statistics",
        LSM,
        "y",
        BF16,
        (32, 2000),
        "tenstorrent/tt-metal/issues/51278",
    ),
    case(
        "output-assumed-contiguous",
        "addressing",
        SMB,
        "dx",
        F32,
        (48, 197),
        "pytorch/pytorch/pull/139740",
        pad=59,
    ),
    case(
        "row-sums-over-whole-tile",
        "gradient",
        LNB,
        "dx",
        F16,
        (128, 256),
        "flagos-ai/FlagGems/pull/59",
    ),
    case(
        "inverse-with-wrong-column",
        "affine",
        LNB,
        "dweight",
        F32,
        (128, 1024),
        "deepspeedai/DeepSpeed/pull/692",
    ),
    case(
        "half-wave-reduced",
        "accumulation",
        LNB,
        "dweight",
        F32,
        (256, 512),
        "ROCm/pytorch/pull/3407",
    ),
    case(
        "dy-overwritten-by-dx",
        "addressing",
        LNB,
        "dbias",
        F32,
        (64, 384),
        "tillahoffmann/jax-mps/pull/168",
    ),
    case(
        "row-sum-broadcast-across",
        "gradient",
        RMSB,
        "dx",
        F32,
        (2048, 32),
        "BobMcDear/attorch/issues/17",
    ),
    case(
        "row-sum-without-weight", "gradient", RMSB, "dx", F32, (64, 768), "karpathy/llm.c/pull/763"
    ),
    case(
        "dy-assumed-contiguous",
        "addressing",
        RMSB,
        "dx",
        BF16,
        (96, 1024),
        "flagos-ai/FlagGems/pull/1084",
        fortran="dy",
    ),
    case(
        "plane-is-last-axis",
        "accumulation",
        GNB,
        "dbias",
        F16,
        (4, 32, 16, 16),
        "linkedin/Liger-Kernel/issues/1375",
        groups=8,
    ),
    case("residual-no-row", "addressing", LN, "y", F16, (48, 768), residual=True),
    case("variance-unmasked", "statistics", LN, "y", F32, (50, 320)),
    case("weight-no-block-offset", "affine", LN, "y", BF16, (32, 1280)),
    case("bias-subtracted", "affine", LN, "y", F16, (77, 512)),
    case("squares-assigned", "statistics", RMS, "y", BF16, (16, 2048), residual=True),
    case("sqrt-dropped", "statistics", GN, "y", F16, (4, 64, 14, 14), groups=8),
    case("channel-modulo", "affine", GN, "y", BF16, (3, 32, 15, 15), groups=4),
    case("saved-channels-last", "dump", GN, "y", F16, (2, 32, 32, 32), groups=8),
    case("row-stride-short", "addressing", LSM, "y", F16, (24, 1000)),
    case("load-mask-inclusive", "statistics", SM, "y", F16, (96, 77)),
    case("shuffle-stops-early", "statistics", LSM, "y", F32, (8, 8192)),
    case("store-blocks-floored", "coverage", SM, "y", BF16, (40, 577)),
    case("rows-per-program-floored", "accumulation", RMSB, "dweight", BF16, (200, 896)),
    case("row-range-inclusive", "accumulation", LNB, "dbias", F16, (192, 640)),
    case("rstd-of-first-row", "statistics", RMSB, "dx", F16, (64, 128)),
    case("mean-term-sign", "gradient", LNB, "dx", BF16, (48, 384)),
    case("dweight-of-weighted-dy", "gradient", RMSB, "dweight", F16, (80, 2048)),
    case("group-by-division", "affine", GNB, "dx", F32, (4, 64, 12, 12), groups=16),
    case("count-is-plane", "gradient", GNB, "dx", BF16, (2, 96, 16, 16), groups=12),
    case("dot-of-wrong-operand", "gradient", SMB, "dx", F16, (128, 256)),
]
