"""Softmax and normalize as a device computes them, rightly and with one fault each.

Shares no code with the product. Each works along the last axis in float32, and returns x's dtype.
"""

import numpy as np

F32 = np.float32
LOG2_E = F32(1.4426950408889634)


def _lane_sum(terms, lanes, dtype=F32):
    """Each lane adds every `lanes`-th term in turn, in this dtype."""
    sums = np.zeros((*terms.shape[:-1], lanes), dtype)
    for start in range(0, terms.shape[-1], lanes):
        part = terms[..., start : start + lanes].astype(dtype)
        sums[..., : part.shape[-1]] += part
    return sums.astype(F32).sum(-1, keepdims=True).astype(dtype).astype(F32)


def _finish(x, shifted, total, log):
    return (shifted - np.log(total) if log else np.exp(shifted) / total).astype(x.dtype)


def _logits(x, scale):
    return x.astype(F32) * F32(scale)


def three_passes(x, log=False, scale=1, lanes=8, accumulator=F32):
    shifted = _logits(x, scale) - _logits(x, scale).max(-1, keepdims=True)
    return _finish(x, shifted, _lane_sum(np.exp(shifted), lanes, accumulator), log)


def by_exp2(x, log=False, scale=1, factor=LOG2_E):
    s = x.astype(F32) * (F32(scale) * factor)
    shifted = s - s.max(-1, keepdims=True)
    total = np.exp2(shifted).sum(-1, keepdims=True)
    y = (shifted - np.log2(total)) / factor if log else np.exp2(shifted) * (1 / total)
    return y.astype(x.dtype)


def by_logsumexp(x, log=False, scale=1):
    s = _logits(x, scale)
    top = s.max(-1, keepdims=True)
    y = s - (top + np.log(np.exp(s - top).sum(-1, keepdims=True)))
    return (y if log else np.exp(y)).astype(x.dtype)


def rounding_each_step(x, log=False, scale=1):
    s = _logits(x, scale).astype(x.dtype)
    shifted = s - s.max(-1, keepdims=True)
    total = np.exp(shifted).astype(F32).sum(-1, keepdims=True).astype(x.dtype)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def online(x, log=False, scale=1, block=32, rescales=True, recomputes=True):
    s = _logits(x, scale)
    top = np.full((*x.shape[:-1], 1), -1e30, F32)
    total, stored = np.zeros_like(top), np.empty_like(s)
    for start in range(0, x.shape[-1], block):
        part = s[..., start : start + block]
        risen = np.maximum(top, part.max(-1, keepdims=True))
        stored[..., start : start + block] = part - risen
        total = total * (np.exp(top - risen) if rescales else 1)
        total, top = total + np.exp(part - risen).sum(-1, keepdims=True), risen
    return _finish(x, s - top if recomputes else stored, total, log)


SOUND = (three_passes, by_exp2, by_logsumexp, rounding_each_step, online)


def threads_that_never_rescale(x, log=False, scale=1, threads=32):
    s = _logits(x, scale)
    tops = np.full((*x.shape[:-1], threads), -1e30, F32)
    sums = np.zeros_like(tops)
    for column in range(x.shape[-1]):
        thread = column % threads
        tops[..., thread] = np.maximum(tops[..., thread], s[..., column])
        sums[..., thread] += np.exp(s[..., column] - tops[..., thread])
    top = tops.max(-1, keepdims=True)
    return _finish(x, s - top, (sums * np.exp(tops - top)).sum(-1, keepdims=True), log)


def no_maximum(x, log=False, scale=1, exp_in=F32):
    s = _logits(x, scale)
    terms = np.exp(s.astype(exp_in)).astype(F32)
    total = terms.sum(-1, keepdims=True)
    return (s - np.log(total) if log else terms / total).astype(x.dtype)


def padded_with_zeros(x, log=False, scale=1, block=64):
    padded = np.zeros((*x.shape[:-1], -(-x.shape[-1] // block) * block), x.dtype)
    padded[..., : x.shape[-1]] = x
    return three_passes(padded, log, scale)[..., : x.shape[-1]]


def gradient(y, dy, log=False, scale=1, lanes=8, accumulator=F32):
    wide, slope = y.astype(F32), dy.astype(F32)
    total = _lane_sum(slope if log else slope * wide, lanes, accumulator)
    dx = slope - np.exp(wide) * total if log else wide * slope - wide * total
    return (F32(scale) * dx).astype(y.dtype)


def normalize(x, lanes=8, accumulator=F32, divisor=lambda norm: np.maximum(norm, F32(1e-12))):
    wide = x.astype(F32)
    return (wide / divisor(np.sqrt(_lane_sum(wide * wide, lanes, accumulator)))).astype(x.dtype)
