"""A plain float32 kernel of each normalisation and of softmax, and faults in each of its stages.

It imports nothing of the product. A fault replaces one step, with sizes that are drawn at random.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from device_kernels import BF16, F16, F32

FORWARD = ("layernorm", "rmsnorm", "groupnorm")
BACKWARD = tuple(f"{op}-backward" for op in FORWARD)
ROWWISE = ("layernorm", "rmsnorm")
ROWWISE_BACKWARD = BACKWARD[:2]
ONE_SUM = ("softmax", "logsoftmax", "normalize")
ONE_SUM_BACKWARD = ("softmax-backward", "logsoftmax-backward")
ROUNDINGS = {F32: 2.0**-21, F16: 2.0**-11, BF16: 2.0**-8}
WIDTHS = (64, 96, 128, 256, 320, 768, 1000, 1024, 2048, 4096)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def keep(value):
    return value


class Steps(NamedTuple):
    """Tensors are (rows, width). Each step is given the right value, and returns the one used."""

    for_statistics: object = keep
    for_values: object = keep
    dy: object = keep
    total: object = lambda terms: terms.sum(-1, keepdims=True)
    count: object = keep
    mean: object = keep
    rstd: object = keep
    weight: object = keep
    bias: object = keep
    gradient_total: object = lambda terms: terms.sum(-1, keepdims=True)
    dx: object = lambda t: t.rstd * (t.g - t.g_mean - t.h * t.gh_mean)
    summand: object = lambda t: t.dy * t.h
    rows_summed: object = keep
    stored: object = keep


class Trial(NamedTuple):
    op: str
    tensors: dict
    flags: dict
    outputs: dict
    size: float
    """The largest error, over what a sound kernel may leave in the largest value."""

    def __str__(self):
        ((name, got),) = self.outputs.items()
        return f"{name} of {self.op} {got.dtype} {got.shape} {self.flags}"


class Fault(NamedTuple):
    """`id` is None for a fault that has no name. `make` returns the steps that it replaces."""

    id: str | None
    stages: tuple
    ops: tuple
    make: object
    output: str | None = None


def problem(rng, op, dtype, widths=WIDTHS, rows=(5, 12, 32, 64, 200)):
    width, count, flags = pick(rng, *widths), pick(rng, *rows), {}
    shape, channels = (count, width), width
    if op.startswith("group"):
        groups, each = pick(rng, 2, 4, 8), pick(rng, 2, 4, 8)
        shape, channels = (max(2, count // groups), groups * each, width // each), groups * each
        flags = {"groups": groups}
    elif count % 4 == 0 and rng.random() < 0.3:
        shape = (4, count // 4, width)
    lines = (*shape[:-1], 1)
    scale = pick(rng, 0.1, 1, 1, 5) * rng.uniform(0.5, 2, lines) ** rng.integers(2)
    tensors = {
        "x": (rng.normal(size=shape) + pick(rng, 0, 0.5, 2) * rng.normal(1, 0.3, lines)) * scale
    }
    if op in ONE_SUM_BACKWARD:
        logs = tensors["x"] - np.log(np.exp(tensors["x"]).sum(-1, keepdims=True))
        tensors["x"] = logs if op.startswith("log") else np.exp(logs)
    if op in FORWARD + BACKWARD:
        tensors["weight"] = rng.normal(1, 0.3, channels)
    if op in ("layernorm", "groupnorm"):
        tensors["bias"] = rng.normal(0, 0.3, channels)
    if op.endswith("backward"):
        tensors["dy"] = rng.normal(pick(rng, 0, 0.3), 1, shape)
    tensors = {name: each.astype(dtype) for name, each in tensors.items()}
    as_rows = (shape[0] * flags["groups"], -1) if flags else (-1, width)
    rows, width = tensors["x"].reshape(as_rows).shape
    return SimpleNamespace(op=op, tensors=tensors, flags=flags, rows=rows, width=width, stored={})


def run(p, steps):
    shape, dtype, centred = p.tensors["x"].shape, p.tensors["x"].dtype, "rms" not in p.op

    def as_rows(name, step=keep):
        values = step(p.tensors[name].astype(F32)) if name in p.tensors else np.float32(0)
        per_channel = values[:, None] if p.flags and values.ndim == 1 else values
        return np.broadcast_to(per_channel, shape).reshape(p.rows, p.width)

    if p.op in ONE_SUM + ONE_SUM_BACKWARD:
        name, values = with_one_sum(p.op, steps, as_rows)
        return {name: steps.stored(values).reshape(shape).astype(dtype)}
    t = SimpleNamespace(weight=as_rows("weight", steps.weight), n=np.float32(p.width))
    x, count = as_rows("x", steps.for_statistics), np.float32(steps.count(p.width))
    t.mean = steps.total(x) / count * centred
    t.rstd = steps.rstd(1 / np.sqrt(steps.total((x - t.mean) ** 2) / count + np.float32(1e-5)))
    t.x = as_rows("x", steps.for_values)
    t.h = (t.x - steps.mean(t.mean)) * t.rstd
    if p.op in FORWARD:
        y = t.h * t.weight + as_rows("bias", steps.bias)
        return {"y": steps.stored(y).reshape(shape).astype(dtype)}
    t.dy = as_rows("dy", steps.dy)
    t.g = t.dy * t.weight
    t.g_mean = steps.gradient_total(t.g) / t.n * centred
    t.gh_mean = steps.gradient_total(t.g * t.h) / t.n
    outputs = {"dx": steps.stored(steps.dx(t)).reshape(shape)}
    for name, terms in {"dweight": steps.summand(t), "dbias": t.dy}.items():
        terms = terms.reshape(shape)
        by_channel = terms.swapaxes(1, 2) if p.flags else terms
        if centred or name == "dweight":
            outputs[name] = steps.rows_summed(by_channel.reshape(-1, by_channel.shape[-1])).sum(0)
    return {name: each.astype(dtype) for name, each in outputs.items()}


def with_one_sum(op, steps, as_rows):
    measured, x = as_rows("x", steps.for_statistics), as_rows("x", steps.for_values)
    if op == "normalize":
        return "y", x * steps.rstd(1 / np.sqrt(steps.total(measured**2)))
    if op in ONE_SUM:
        top = measured.max(-1, keepdims=True)
        inverse = steps.rstd(1 / steps.total(np.exp(measured - top)))
        return "y", np.exp(x - top) * inverse if op == "softmax" else x - top + np.log(inverse)
    dy = as_rows("dy", steps.dy)
    if op == "softmax-backward":
        return "dx", x * (dy - steps.gradient_total(dy * measured))
    return "dx", dy - np.exp(x) * steps.gradient_total(dy)


def trial(rng, *faults, dtypes=(F32, F16, BF16), **sizes):
    ops = [op for op in faults[0].ops if all(op in fault.ops for fault in faults)]
    p = problem(rng, pick(rng, *ops), pick(rng, *dtypes), **sizes)
    changes = {name: step for fault in faults for name, step in fault.make(rng, p).items()}
    with np.errstate(all="ignore"):
        outputs, sound = run(p, Steps(**changes)), run(p, Steps())
    name = faults[0].output or next(iter(outputs))
    got, want = outputs[name], sound[name].astype(float)
    error = np.nan_to_num(np.abs(got.astype(float) - want), nan=np.inf).max()
    size = error / np.abs(want).max() / ROUNDINGS[got.dtype]
    return Trial(p.op, p.tensors | p.stored, p.flags, {name: got}, size)


def some_columns(rng, n):
    j, threads, vector = np.arange(n), pick(rng, 64, 128, 256), pick(rng, 1, 1, 4, 8)
    thread, block = j // vector % threads, pick(rng, *(b for b in (32, 64, 256, 512) if 2 * b <= n))
    ways = (thread // 32 != rng.integers(2), thread < 32, thread % 32 < 16, thread % 2 == 0)
    ways += (j < block, j >= n - block, j // block != 1)
    return pick(rng, *(each for each in ways if 0 < each.sum() < n))


def partial(step):
    def make(rng, p):
        taken = some_columns(rng, p.width)
        return {step: lambda terms: terms[:, taken].sum(-1, keepdims=True)}

    return make


def in_shards(rng, p):
    length = p.width // pick(rng, 2, 4, 8)

    def total(terms):
        sums = terms.reshape(p.rows, -1, length).sum(-1)
        return np.repeat(sums, length, axis=1) * np.float32(p.width / length)

    return {"total": total, "gradient_total": total}


def another_count(rng, p):
    count = pick(rng, 1, p.width // 2, p.width // 4)
    return {"count": lambda _: count}


def other_rows(rng, p):
    r, block = np.arange(p.rows), pick(rng, 2, 4, 8)
    return pick(rng, r // block * block, np.maximum(r - 1, 0), r % min(block, 4), 0 * r)


def statistics_of_other_rows(rng, p):
    source = other_rows(rng, p)
    return dict.fromkeys(pick(rng, ("rstd",), ("mean", "rstd")), lambda each: each[source])


def pooled(step):
    def make(rng, p):
        block = np.arange(p.rows) // pick(rng, 2, 4)
        share = (block[:, None] == block) / (
            np.bincount(block)[block, None] if step == "total" else 1
        )
        return {step: lambda terms: (share @ terms.sum(-1, keepdims=True)).astype(F32)}

    return make


def misplaced(rng, p):
    c = np.arange(len(p.tensors["weight"]))
    index = pick(
        rng, c % (len(c) // 2), c % (len(c) // 4), np.roll(c, 1), c[::-1], c ^ 1, rng.permutation(c)
    )
    return dict.fromkeys(pick(rng, ("weight",), ("weight", "bias")), lambda each: each[index])


def strided(name, steps):
    def make(rng, p):
        values = p.tensors[name]
        n = values.shape[-1]
        if rng.random() < 0.25:
            p.stored[name] = np.asfortranarray(values)
            misread = values.ravel("F").reshape(values.shape)
        else:
            wide = rng.normal(size=(*values.shape[:-1], 3 * n)).astype(values.dtype)
            start, stop, step = pick(rng, (0, n, 1), (n, 2 * n, 1), (0, 2 * n, 2))
            wide[..., start:stop:step] = values
            p.stored[name] = wide, f"[...,{start}:{stop}:{step}]"
            misread = wide.ravel()[start : start + values.size].reshape(values.shape)
            misread = wide[..., :n] if step == 2 and rng.random() < 0.5 else misread
        return dict.fromkeys(pick(rng, *steps), lambda _: misread.astype(F32))

    return make


def written_apart(rng, p):
    pitch = pick(rng, p.width + 8, 2 * p.width)

    def stored(y):
        buffer = np.zeros((p.rows, pitch), F32)
        buffer[:, : p.width] = y
        return buffer.ravel()[: y.size]

    return {"stored": stored}


def wrong_term(rng, p):
    def dx(direct=lambda t: t.g, first=lambda t: t.g_mean, second=lambda t: t.h * t.gh_mean):
        return lambda t: t.rstd * (direct(t) - first(t) - second(t))

    ways = [dx(second=lambda t, k=k: k * t.h * t.gh_mean) for k in (0, -1, 2, 0.5)]
    ways += [
        dx(second=lambda t: t.h * (t.dy * t.h).mean(-1, keepdims=True)),
        dx(direct=lambda t: t.dy),
    ]
    ways += [dx(second=lambda t: t.x * t.gh_mean), lambda t: t.g - t.g_mean - t.h * t.gh_mean]
    return {"dx": pick(rng, *ways)}


def rows_left_out(rng, p):
    def rows_summed(terms):
        r = np.arange(len(terms))
        ways = (
            r < len(r) - 1,
            r % 4 != 3,
            r % 2 == 0,
            r < len(r) // 2,
            r >= len(r) // 4 * 3,
            r < 4,
        )
        return terms[ways[way]]

    way = rng.integers(6)
    return {"rows_summed": rows_summed}


def not_stored(places):
    def make(rng, p):
        filler, rows, columns = (
            pick(rng, 0, np.nan, -7),
            np.arange(p.rows)[:, None],
            np.arange(p.width),
        )
        where = pick(rng, *places(rows, columns, p))
        return {"stored": lambda y: np.where(where, filler, y)}

    return make


def noisy(step, shape, spread=0.1):
    def make(rng, p):
        factors = rng.uniform(1.02, 1 + 3 * spread, shape(p)).astype(F32)
        return {step: lambda each: each * factors}

    return make


EVERY = FORWARD + BACKWARD
BOTH_PASSES = ("for_statistics", "for_values")
FAULTS = {
    "x read with other strides": Fault(
        "wrong-stride", ("addressing",), EVERY, strided("x", (BOTH_PASSES,))
    ),
    "in one pass": Fault(
        "wrong-stride", ("addressing",), ROWWISE, strided("x", (BOTH_PASSES[:1], BOTH_PASSES[1:]))
    ),
    "dy read with other strides": Fault(
        "wrong-stride", ("addressing",), BACKWARD, strided("dy", (("dy",),))
    ),
    "rows written apart": Fault("wrong-stride", ("addressing",), ROWWISE, written_apart),
    "partial statistics": Fault("partial-sum", ("statistics",), FORWARD, partial("total")),
    "partial gradient sums": Fault(
        "partial-sum", ("gradient",), BACKWARD, partial("gradient_total")
    ),
    "shards alone": Fault(
        "split-rows", ("statistics", "gradient"), ROWWISE + ROWWISE_BACKWARD, in_shards
    ),
    "another count": Fault("wrong-count", ("statistics",), FORWARD, another_count),
    "another row's statistics": Fault(
        "mixed-rows", ("statistics",), EVERY, statistics_of_other_rows
    ),
    "pooled statistics": Fault("mixed-rows", ("statistics",), ROWWISE, pooled("total")),
    "pooled gradient sums": Fault("mixed-rows", ("gradient",), BACKWARD, pooled("gradient_total")),
    "weight misplaced": Fault("weight-misplaced", ("affine",), EVERY, misplaced),
    "weight twice": Fault(
        "applied-twice", ("affine",), EVERY, lambda rng, p: {"weight": np.square}
    ),
    "gradient sums not divided": Fault(
        "wrong-count",
        ("gradient",),
        BACKWARD,
        lambda rng, p: {"gradient_total": lambda terms: terms.sum(-1, keepdims=True) * p.width},
    ),
    "a term of dx": Fault("gradient-term", ("gradient",), BACKWARD, wrong_term),
    "dweight's summand": Fault(
        "gradient-term",
        ("gradient",),
        BACKWARD,
        lambda rng, p: {
            "summand": pick(rng, lambda t: t.dy * t.x, lambda t: t.g * t.h, lambda t: t.dy)
        },
        "dweight",
    ),
    "rows left out of dweight": Fault(
        "rows-dropped", ("accumulation",), BACKWARD, rows_left_out, "dweight"
    ),
    "rows left out of dbias": Fault(
        "rows-dropped", ("accumulation",), BACKWARD[::2], rows_left_out, "dbias"
    ),
    "weight ignored": Fault(
        "weight-ignored", ("affine",), EVERY, lambda rng, p: {"weight": np.ones_like}
    ),
    "last columns not stored": Fault(
        "tail-unwritten", ("coverage",), ROWWISE, not_stored(lambda r, c, p: [c >= p.width - 8])
    ),
    "any rstd": Fault(None, ("statistics",), FORWARD, noisy("rstd", lambda p: (p.rows, 1))),
    "any weight": Fault(
        None, ("affine",), FORWARD, noisy("weight", lambda p: len(p.tensors["weight"]))
    ),
    "any gradient sums": Fault(
        None,
        ("gradient",),
        BACKWARD,
        lambda rng, p: {"gradient_total": lambda terms: np.abs(terms).max(-1, keepdims=True) * 40},
    ),
    "rows summed twice": Fault(
        None,
        ("accumulation",),
        BACKWARD,
        lambda rng, p: {"rows_summed": lambda terms: np.vstack([terms, terms[: len(terms) // 2]])},
        "dweight",
    ),
    "gaps not stored": Fault(
        None,
        ("coverage",),
        ROWWISE,
        not_stored(lambda r, c, p: [r % 2 == 0, c % 4 == 1, c // 16 == 1]),
    ),
    "results out of order": Fault(
        None,
        ("addressing",),
        ROWWISE,
        lambda rng, p: {
            "stored": pick(
                rng, lambda y: y[:, ::-1], lambda y: np.roll(y, 1, 0), lambda y: np.roll(y, 3, 1)
            )
        },
    ),
}
FAULTS |= {
    f"{name}, with one sum": FAULTS[name]._replace(ops=ops)
    for name, ops in {
        "x read with other strides": ONE_SUM,
        "dy read with other strides": ONE_SUM_BACKWARD,
        "partial statistics": ONE_SUM,
        "partial gradient sums": ONE_SUM_BACKWARD,
        "another row's statistics": ONE_SUM,
        "pooled gradient sums": ONE_SUM_BACKWARD,
        "any rstd": ONE_SUM,
        "any gradient sums": ONE_SUM_BACKWARD,
        "gaps not stored": ONE_SUM + ONE_SUM_BACKWARD,
    }.items()
}
PAIRS = [
    ("partial statistics", "weight ignored"),
    ("another count", "weight twice"),
    ("x read with other strides", "weight ignored"),
    ("x read with other strides", "another count"),
    ("last columns not stored", "partial statistics"),
    ("last columns not stored", "weight ignored"),
    ("another row's statistics", "weight misplaced"),
    ("any rstd", "any weight"),
]
