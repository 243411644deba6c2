"""The inputs on which softmax, its relatives and normalize are held to the accuracy promise."""

import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np
import oracle
import softmax_oracle
from accuracy_values import DTYPES, draw, rearrange

FORWARD = ("softmax", "logsoftmax")
BACKWARD = ("softmax_backward", "logsoftmax_backward")
OPS = (*FORWARD, *BACKWARD, "normalize")


class Case(NamedTuple):
    family: str
    op: str
    dtype: str
    shape: tuple
    flags: dict
    x: str = "normal"
    """For a gradient, the kind of the logits from which y is made."""
    dy: str = "normal"
    storage: str = "contiguous"

    @property
    def size(self):
        return math.prod(self.shape)

    def arguments(self):
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))
        x = self._tensor(self.x, rng)
        if self.op not in BACKWARD:
            return rearrange(x, self.storage), dict(self.flags)
        dim = self.flags.get("dim", -1)
        y = softmax_oracle.expect(self.op.removesuffix("_backward"), x, dim=dim)
        with np.errstate(over="ignore"):
            y = y.value.astype(np.float64).astype(y.dtype)
        return rearrange(y, self.storage), self.flags | {"dy": self._tensor(self.dy, rng)}

    def check(self, run, *settings):
        """`run(op, x, **keywords)` is called once with each dict of settings."""
        x, keywords = self.arguments()
        expected = softmax_oracle.expect(self.op, x, **keywords)
        if self.op in BACKWARD:
            expected = expected._replace(tainted=~np.isfinite(expected.value))
        for each in settings:
            oracle.assert_accurate(run(self.op, x, **keywords, **each), expected, f"{self} {each}")

    def _tensor(self, kind, rng):
        dims = np.atleast_1d(self.flags.get("dim", -1)).tolist()
        last = list(range(-len(dims), 0))
        moved = np.moveaxis(np.broadcast_to(0, self.shape), dims, last).shape
        count, width = math.prod(moved[: -len(dims)]), math.prod(moved[-len(dims) :])
        rows = _rows(kind, rng, count, width, DTYPES.get(self.dtype) or np.dtype(self.dtype))
        return np.array(np.moveaxis(rows.reshape(moved), last, dims), order="C")


def _rows(kind, rng, count, width, dtype):
    values = rng.normal(0.5, 2, (count, width))
    match kind:
        case "spread":  # Results reach the subnormal values, and 0.
            values *= {2: 3 if dtype == np.float16 else 20, 4: 20, 8: 150}[dtype.itemsize]
        case "confident":  # The logarithm of the largest probability is near 0.
            values[:, width // 2] += np.resize([8, 14, 20, 45, 80], count)
        case "ties":
            values = np.round(values)
        case "masked":  # Whole parts of a row are -inf, and so is all of the last row.
            values[0, : width - 1] = values[1, 2:] = values[-1] = -np.inf
            values[rng.random(values.shape) < 0.01] = -np.inf
        case "one-hot":  # As cross-entropy gives it. With a confident y, the terms cancel.
            values = np.zeros((count, width)) - (np.arange(width) == width // 2)
        case _:
            return draw(kind, rng, count, width, dtype)
    return values.astype(dtype)


def _vary(family, ops, bases, variants, dtypes=DTYPES):
    for op, (shape, dim), variant, dtype in itertools.product(ops, bases, variants, dtypes):
        fields = {name: value for name, value in variant.items() if name in Case._field_defaults}
        flags = {name: value for name, value in variant.items() if name not in fields}
        yield Case(family, op, dtype, shape, {"dim": dim, **flags}, **fields)


def _kinds(*names, of="x"):
    return [{of: name} for name in names]


def _cases():
    both_walks = [((5, 37), -1), ((37, 19), 0)]
    for width in (1, 2, 7, 15, 16, 17, 33, 64, 129, 1100):
        yield from _vary("width", OPS, [((3, width), -1), ((3, width), 0)], [{}])
    shapes = [((70, 33), -1), ((7,), 0), ((2, 3, 4, 5), 1), ((2, 3, 4, 5), -2), ((3, 5, 1), 1)]
    yield from _vary("shape", OPS, [*shapes, ((0, 5), 1), ((3, 0), 1)], [{}], ["f32"])
    axes = [((3, 4, 5), (1, 2)), ((3, 4, 5), (0, 1)), ((3, 4, 5), (0, 2))]
    yield from _vary("shape", ["normalize"], axes, [{}, {"p": 3}], ["f32"])
    yield from _vary("long", OPS, [((2**18 + 3,), 0), ((40_000, 2), 0)], [{}], ["f32", "f64"])
    yield from _vary("long", FORWARD, [((70_000,), 0)], _kinds("ties"), ["f16", "bf16"])
    extreme = ("offset", "constant", "huge", "subnormal", "any-exponent", "ramp")
    special = ("nan", "inf", "-inf", "both-infs")
    logits = _kinds(*extreme, *special, "spread", "confident", "ties", "masked")
    yield from _vary("values", FORWARD, both_walks, logits)
    gradients = _kinds("offset", "huge", "subnormal", "any-exponent", "nan", "inf", of="dy")
    gradients += [*_kinds("spread", "masked"), {"x": "confident", "dy": "one-hot"}]
    yield from _vary("values", BACKWARD, both_walks, gradients)
    scales = [{"scale": each} for each in (0.3, 4096, 1e-7, 1e30, 0, -1.5)]
    yield from _vary("scale", FORWARD + BACKWARD, both_walks[:1], scales)
    cancelling = [{"scale": 1e-308, "x": "huge"}, {"scale": 2**-12, "x": "huge"}]
    yield from _vary("scale", FORWARD, both_walks, [*cancelling, {"scale": 0.3, "x": "offset"}])
    # Float32 rows have a kernel of their own while scale * x is below about 2,800.
    edges = [{"x": "ramp", "scale": each} for each in (0.003, 0.55, 0.6)]
    edges += [{"x": kind, "scale": 0.7} for kind in ("constant", "spread", "ties")]
    yield from _vary("scale", FORWARD, [((7, 3001), -1)], edges, ["f32"])
    ps = [{"p": p} for p in (0, 1, 3, 0.5, 0.01, -2.5, math.inf, -math.inf)]
    yield from _vary("p", ["normalize"], both_walks, ps)
    rows = _kinds("huge", "subnormal", "tiny-then-large", "sparse", "nan", "inf")
    rows = [each | more for each in rows for more in ({}, {"eps": 0.0}, {"p": 2.5, "eps": 1e-320})]
    yield from _vary("values", ["normalize"], both_walks, [*rows, {"eps": 13.0}])
    storages = _kinds("fortran", "reversed", "stepped", "padded", "broadcast", of="storage")
    yield from _vary("storage", OPS, both_walks, storages, ["f32"])
    for dtype, out in [("f64", "float16"), ("f32", "bfloat16"), ("f16", "float32"), ("f32", "f8")]:
        yield from _vary("dtype", OPS, both_walks, [{"out_dtype": np.dtype(out).name}], [dtype])
    yield from _vary("dtype", [*FORWARD, "normalize"], both_walks, [{}], ["bool", "int8"])


def grouped(cases):
    groups = {}
    for case in cases:
        groups.setdefault(f"{case.family}-{case.op}", []).append(case)
    return groups


CASES = list(_cases())
