"""What softmax, logsoftmax, their gradients and normalize should return, in long double."""

import numpy as np
from oracle import FLOATS, WIDE, Expected, root_mean_square, widen


def expect(op, x, out_dtype=None, **keywords):
    """The one output. Forward ops get no allowance near zero: each value is held to its own ULP."""
    dtype = np.dtype(out_dtype or (x.dtype if x.dtype in FLOATS else np.float64))
    dims = np.atleast_1d(keywords.pop("dim", -1)).tolist()
    last = list(range(-len(dims), 0))

    def rows(array):
        return widen(np.moveaxis(array, dims, last)).reshape(*kept, -1 if x.size else 0)

    moved = np.moveaxis(x, dims, last).shape
    kept = moved[: -len(dims)]
    keywords |= {"dy": rows(keywords["dy"])} if "dy" in keywords else {}
    with np.errstate(all="ignore"):
        value, terms = _DEFINITIONS[op](rows(x), **keywords)
    value = np.moveaxis(value.reshape(moved), last, dims)
    if not terms and dtype == np.float64:
        terms = [value]
    return Expected(value, dtype, root_mean_square(*terms) if terms else WIDE(0))


def _total(values):
    return values.sum(-1, keepdims=True)


def _exponents(x, scale):
    # The difference first: it is exact where it matters, and the products need not be.
    signed = np.sign(scale) * x
    return abs(WIDE(scale)) * (signed - signed.max(-1, keepdims=True, initial=-np.inf))


def _softmax(x, scale=1):
    terms = np.exp(_exponents(x, scale))
    return terms / _total(terms), []


def _logsoftmax(x, scale=1):
    exponents = _exponents(x, scale)
    ascending = np.sort(np.exp(exponents), axis=-1)
    # The last is the maximum's 1, or else a NaN.
    return exponents - np.log1p(_total(ascending[..., :-1]) * ascending[..., -1:]), []


def _softmax_backward(y, dy, scale=1):
    terms = [scale * y * dy, scale * y * _total(dy * y)]
    return scale * y * (dy - _total(dy * y)), terms


def _logsoftmax_backward(y, dy, scale=1):
    terms = [scale * dy, scale * np.exp(y) * _total(dy)]
    return terms[0] - terms[1], terms


def _normalize(x, p=2, eps=1e-12):
    size = np.abs(x)
    if p == 0:
        norm = _total(widen(size != 0))
    else:
        extreme = np.max if p > 0 else np.min
        norm = extreme(size, axis=-1, keepdims=True, initial=0 if p > 0 else np.inf)
        if np.isfinite(p):
            root = _total((size / norm) ** WIDE(p)) ** (1 / WIDE(p))
            norm = np.where((norm > 0) & (norm < np.inf), norm * root, norm)
    return x / np.maximum(norm, WIDE(eps)), []


_DEFINITIONS = {
    "softmax": _softmax,
    "logsoftmax": _logsoftmax,
    "softmax_backward": _softmax_backward,
    "logsoftmax_backward": _logsoftmax_backward,
    "normalize": _normalize,
}
