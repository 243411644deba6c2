"""The ops that are formulas, an element at a time in 120 bits. It shares no code with the package.

Arrays hold mpmath's numbers. Gradients are differences of the forward ops.
"""

import numpy as np
from mpmath import MPContext

mp = MPContext()
mp.prec = 120


def exact(array):
    return np.vectorize(mp.mpf, [object])(np.asarray(array).astype(float))


def attention(
    q,
    k,
    v,
    mask=None,
    sinks=None,
    causal=False,
    align="top-left",
    window=None,
    scale=None,
    softcap=None,
):
    y, lse = np.empty((*q.shape[:3], v.shape[3]), object), np.empty(q.shape[:3], object)
    (heads, m, d), n = q.shape[1:], k.shape[2]
    for b, h, i in np.ndindex(q.shape[:3]):
        shared, own, powers = h * k.shape[1] // heads, i + (n - m) * (align != "top-left"), []
        for j in range(n):
            s = mp.fdot(q[b, h, i], k[b, shared, j]) * (scale or 1 / mp.sqrt(d))
            s = softcap * mp.tanh(s / softcap) if softcap else s
            is_seen = (j <= own or not (causal or window)) and (not window or own - j < window)
            if mask is not None:
                is_seen, s = (
                    (is_seen and mask[i, j], s) if mask.dtype == bool else (is_seen, s + mask[i, j])
                )
            powers.append(mp.exp(s) if is_seen else mp.zero)
        total = mp.fsum(powers) + (0 if sinks is None else mp.exp(sinks[h]))
        y[b, h, i] = [mp.fdot(powers, column) / (total or 1) for column in v[b, shared].T]
        lse[b, h, i] = mp.log(total)
    return y, lse


def rope(x, positions, theta=10000, interleaved=False, rotary_dim=None):
    y, width = x.copy(), rotary_dim or x.shape[-1]
    for *row, pair in np.ndindex(*x.shape[:-1], width // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + width // 2)
        angle = int(positions[row[0], row[-1]]) * mp.mpf(theta) ** (mp.mpf(-2 * pair) / width)
        turned = mp.mpc(x[*row, a], x[*row, b]) * mp.expj(angle)
        y[*row, a], y[*row, b] = turned.real, turned.imag
    return y


def dequantised(codes, scale=None, zero=None):
    def of_block(blocks, index):
        return blocks[
            tuple(i * own // n for i, own, n in zip(index, blocks.shape, codes.shape, strict=True))
        ]

    values = exact(codes)
    for index in np.ndindex(codes.shape):
        values[index] -= 0 if zero is None else int(of_block(zero, index))
        values[index] *= 1 if scale is None else float(of_block(scale, index))
    return values


def gelu(x, approximate="none"):
    with mp.workprec(2000):  # 1 + tanh cancels.
        if approximate == "tanh":
            return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))
    return x * mp.ncdf(x)


def silu(x):
    return x / (1 + mp.exp(-x))


def cross_entropy(x, target, ignore_index=-100, label_smoothing=0, softcap=None, reduction="mean"):
    losses = []
    for row, own in zip(x, target, strict=True):
        row = [softcap * mp.tanh(each / softcap) for each in row] if softcap else row
        lse = mp.log(mp.fsum(map(mp.exp, row)))
        shares = [
            (1 - label_smoothing) * (c == own) + mp.mpf(label_smoothing) / len(row)
            for c in range(len(row))
        ]
        losses.append(mp.fdot(shares, [lse - each for each in row]) * int(own != ignore_index))
    count = int((target != ignore_index).sum()) if reduction == "mean" else 1
    return np.array(losses) if reduction == "none" else np.array(mp.fsum(losses) / count)


def gradient(function, x, dy):
    found, step = np.empty(x.shape, object), mp.mpf(2) ** -40
    for index in np.ndindex(x.shape):
        above, below = x.copy(), x.copy()
        above[index] += step
        below[index] -= step
        found[index] = np.sum((function(above) - function(below)) * dy) / (2 * step)
    return found
