"""The ops once more, element by element: rational sums, and roots and powers to 300 bits.

Slow, and for finite inputs only. It exists to check `oracle.py`, and shares no code with it.
Each function returns its outputs as flat lists in C order.
"""

from collections import defaultdict
from fractions import Fraction

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.prec = 300


def real(fraction):
    return mp.mpf(fraction.numerator) / fraction.denominator


def fractions(array):
    array = np.asarray(array)
    values = array if array.dtype.kind in "iub" else array.astype(np.float64)
    return [Fraction(value) for value in values.ravel().tolist()]


def evaluate(op, x, out_dtype=None, **keywords):
    return norm(x, **keywords) if op == "norm" else normalise(op, x, **keywords)


def norm(x, p=2, dim=-1, keepdims=True):
    axes = range(x.ndim) if isinstance(dim, str) else [d % x.ndim for d in np.atleast_1d(dim)]
    rows = defaultdict(list)
    for index, value in zip(np.ndindex(x.shape), fractions(x), strict=True):
        rows[tuple(i for axis, i in enumerate(index) if axis not in axes)].append(real(abs(value)))

    def reduce(row):
        if p == 0:
            return mp.mpf(sum(value != 0 for value in row))
        if mp.isinf(p):
            return max(row) if p > 0 else min(row)
        if p < 0 and min(row) == 0:
            return mp.zero
        return mp.fsum(value ** mp.mpf(p) for value in row) ** (1 / mp.mpf(p))

    return {"y": [reduce(rows[key]) for key in sorted(rows)]}


def membership(op, shape, axis=-1, normalized_shape=None, groups=None, format="nchw"):
    """For each element: the number of its row or group, and of its weight."""
    at = 1 if format == "nchw" else -1
    if op.startswith("batchnorm"):
        return [(i[at], i[at]) for i in np.ndindex(shape)]
    if op.startswith(("groupnorm", "instancenorm")):
        groups = shape[at] if op.startswith("instancenorm") else groups or 1
        return [(i[0] * groups + i[at] * groups // shape[at], i[at]) for i in np.ndindex(shape)]
    width = int(np.prod(shape[axis:] if normalized_shape is None else normalized_shape))
    return [divmod(i, width) for i in range(int(np.prod(shape)))]


def normalise(
    op,
    x,
    weight=None,
    bias=None,
    dy=None,
    mean=None,
    rstd=None,
    eps=1e-5,
    residual=None,
    dsum=None,
    weight_offset=0,
    running_mean=None,
    running_var=None,
    training=False,
    momentum=0.1,
    **geometry,
):
    centred = not op.startswith("rmsnorm")
    frozen = running_mean is not None and not training
    row_of, weight_of = zip(*membership(op, x.shape, **geometry), strict=True)
    rows = [[i for i in range(x.size) if row_of[i] == r] for r in range(max(row_of) + 1)]
    weights = range(max(weight_of) + 1)
    w = [Fraction(1) for _ in weights]
    if weight is not None:
        w = [value + Fraction(weight_offset) for value in fractions(weight)]
    b = [Fraction(0) for _ in weights] if bias is None else fractions(bias)
    xs = fractions(x)
    if residual is not None:
        xs = [one + other for one, other in zip(xs, fractions(residual), strict=True)]

    def row_means(values):
        return [sum(values[i] for i in row) / len(row) for row in rows]

    zeros = [Fraction(0) for _ in rows]
    if frozen and rstd is None:
        mean = running_mean
    means = fractions(mean) if mean is not None else row_means(xs) if centred else zeros
    deviations = [value - means[r] for value, r in zip(xs, row_of, strict=True)]
    variances = fractions(running_var) if frozen else row_means([d * d for d in deviations])
    if rstd is None:
        rstds = [1 / mp.sqrt(real(variance + Fraction(eps))) for variance in variances]
    else:
        rstds = [real(value) for value in fractions(rstd)]
    h = [real(d) * rstds[r] for d, r in zip(deviations, row_of, strict=True)]

    if not op.endswith("_backward"):
        y = [h[i] * real(w[k]) + real(b[k]) for i, k in enumerate(weight_of)]
        outputs = {"y": y, **({"mean": list(map(real, means))} if centred else {}), "rstd": rstds}
        if residual is not None:
            outputs["sum"] = list(map(real, xs))
        if running_mean is not None and training:
            share, count = Fraction(momentum), len(rows[0])
            unbiased = [variance * count / (count - 1) for variance in variances]
            for name, olds, news in [
                ("running_mean", running_mean, means),
                ("running_var", running_var, unbiased),
            ]:
                pairs = zip(fractions(olds), news, strict=True)
                outputs[name] = [real(old + share * (new - old)) for old, new in pairs]
        return outputs

    dys = fractions(dy)
    g = [dys[i] * w[k] for i, k in enumerate(weight_of)]
    mean_g = row_means(g) if centred and not frozen else zeros
    mean_gh = [0] * len(rows) if frozen else row_means([real(g[i]) * h[i] for i in range(x.size)])
    dx = [rstds[r] * (real(g[i] - mean_g[r]) - h[i] * mean_gh[r]) for i, r in enumerate(row_of)]
    if dsum is not None:
        dx = [value + real(added) for value, added in zip(dx, fractions(dsum), strict=True)]
    if weight is None:
        return {"dx": dx}
    dweight, dbias = [mp.zero for _ in weights], [Fraction(0) for _ in weights]
    for i, k in enumerate(weight_of):
        dweight[k] += real(dys[i]) * h[i]
        dbias[k] += dys[i]
    return {"dx": dx, "dweight": dweight, **({"dbias": list(map(real, dbias))} if centred else {})}
