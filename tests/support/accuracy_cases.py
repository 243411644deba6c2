"""One table of inputs, for every test that holds a kernel to the accuracy promise.

    for case in CASES:  # or QUICK
        x, keywords = case.arguments()
        oracle.check(case.op, x, keywords, getattr(tensorop_cli, case.op)(x, **keywords))

A case is a recipe, seeded by its id, so importing the table builds no array.
"""

import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np
import oracle
from accuracy_values import DTYPES, draw, rearrange

WIDTHS = (*range(1, 10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 1000, 4099)
LONG = 2**18 + 3
PS = (0, 1, 2, 3, 2.5, 0.5, 0.01, 100, -1, -2.5, math.inf, -math.inf)
FORWARD = ("layernorm", "rmsnorm", "groupnorm")
BACKWARD = tuple(f"{op}_backward" for op in FORWARD)


class Case(NamedTuple):
    family: str
    op: str
    dtype: str
    shape: tuple
    """Of x; channels come second here, even when the format puts them last."""
    flags: dict
    """The op's keywords that are not arrays."""
    x: str = "normal"
    """The kind of values, as `accuracy_values.draw` names them."""
    dy: str = "normal"
    """A kind, a dtype, or both as "kind:dtype". The dtype is that of x unless given."""
    weight: str | None = "normal"
    bias: str | None = "normal"
    saved: str | None = None
    """Saved statistics: "true" ones, or "other" ones, which must be used all the same."""
    storage: str = "contiguous"
    residual: str | None = None
    """A recipe as for dy, or "cancels" for one that nearly undoes x."""
    dsum: str | None = None
    running: str | None = None
    """A recipe for the running statistics."""

    @property
    def has_channels(self):
        return self.op.startswith(("groupnorm", "instancenorm", "batchnorm"))

    @property
    def id(self):
        changed = [
            f"{name}={getattr(self, name)}"
            for name, default in self._field_defaults.items()
            if getattr(self, name) != default
        ]
        flags = [f"{name}={value}".replace(" ", "") for name, value in self.flags.items()]
        shape = "x".join(map(str, self.shape))
        return "-".join([self.family, self.op, self.dtype, shape, *flags, *changed])

    @property
    def size(self):
        return math.prod(self.shape)

    def arguments(self):
        """x, and the keywords to call the op with."""
        rng = np.random.default_rng(zlib.crc32(self.id.encode()))
        x, keywords = self._like_x(self.x, rng), dict(self.flags)
        if self.op == "norm":
            return x, keywords
        backward = self.op.endswith("_backward")
        has_bias = not backward and self.op != "rmsnorm"
        shape = self.shape[1:2] if self.has_channels else self.shape[self._axis() :]
        for name, recipe in {"weight": self.weight, "bias": has_bias and self.bias}.items():
            if recipe:
                values = self._draw(recipe, rng, 1, math.prod(shape)).reshape(shape)
                keywords[name] = rearrange(values, self.storage)
        if backward:
            keywords["dy"] = self._like_x(self.dy, rng)
        if self.residual == "cancels":
            keywords["residual"] = np.where(rng.random(x.shape) < 0.5, -x, x)
            keywords["residual"][0] = -x[0]
        elif self.residual:
            keywords["residual"] = self._like_x(self.residual, rng)
        if self.dsum and backward:
            keywords["dsum"] = self._like_x(self.dsum, rng)
        if self.running:
            mean, variance = self._draw(self.running, rng, 2, shape[0])
            keywords |= {"running_mean": mean, "running_var": abs(variance)}
        if self.saved:
            given = {k: v for k, v in keywords.items() if k not in ("dy", "dsum")}
            forward = oracle.expect(self.op.removesuffix("_backward"), x, **given)
            for name in (each for each in ("mean", "rstd") if each in forward):
                value = forward[name].value * (1 if self.saved == "true" else 1.25)
                keywords[name] = rearrange(value.astype(forward[name].dtype), self.storage)
        return x, keywords

    def _axis(self):
        if "normalized_shape" in self.flags:
            return -len(self.flags["normalized_shape"])
        return self.flags.get("axis", -1)

    def _draw(self, recipe, rng, count, width):
        kind, dtype = "normal", self.dtype
        for part in recipe.split(":"):
            kind, dtype = (kind, part) if part in DTYPES else (part, dtype)
        return draw(kind, rng, count, width, DTYPES.get(dtype) or np.dtype(dtype))

    def _like_x(self, recipe, rng):
        """A tensor in which each set of elements that is reduced together is one drawn row."""
        rank = len(self.shape)
        if self.op == "norm":
            dim = self.flags.get("dim", -1)
            axes = list(range(rank)) if dim == "all" else list(np.atleast_1d(dim) % rank)
        elif "batchnorm" in self.op:
            axes = [0, *range(2, rank)]
        else:
            axes = list(range(1 if self.has_channels else self._axis() % rank, rank))
        order = [axis for axis in range(rank) if axis not in axes] + axes
        sizes = [self.shape[axis] for axis in order]
        groups = self.shape[1] if "instancenorm" in self.op else self.flags.get("groups", 1)
        count, width = math.prod(sizes[: rank - len(axes)]), math.prod(sizes[rank - len(axes) :])
        rows = self._draw(recipe, rng, count * groups, width // groups)
        array = rows.reshape(sizes).transpose(np.argsort(order))
        if self.flags.get("format") == "nhwc":
            array = np.moveaxis(array, 1, -1)
        return rearrange(array, self.storage)


def _normalisations(ops=FORWARD + BACKWARD):
    """Each op and format on a small tensor, whose rows are vectors and a tail."""
    for op in ops:
        if "groupnorm" in op:
            yield op, (2, 6, 19), {"groups": 2}
            yield op, (2, 18, 3), {"groups": 2, "format": "nhwc"}
        else:
            yield op, (3, 37), {}


def _norms(ps=PS):
    """Each p along rows and down columns, which are different loops."""
    for p in ps:
        yield "norm", (3, 37), {"p": p}
        yield "norm", (7, 19), {"p": p, "dim": 0}


def _vary(family, bases, variants, dtypes=DTYPES):
    """Every base, in every dtype, with every variant: a dict of fields and flags."""
    for (op, shape, flags), dtype, variant in itertools.product(bases, dtypes, variants):
        fields = {name: value for name, value in variant.items() if name in Case._field_defaults}
        more = {name: value for name, value in variant.items() if name not in fields}
        yield Case(family, op, dtype, shape, flags | more, **fields)


def _widths():
    for width, dtype in itertools.product(WIDTHS, DTYPES):
        for op in FORWARD + BACKWARD:
            if "groupnorm" in op:
                yield Case("width", op, dtype, (1, 4, width), {"groups": 2})
                groups = next((g for g in (4, 3) if width % g == 0), 1)
                yield Case("width", op, dtype, (1, width, 3), {"groups": groups, "format": "nhwc"})
            else:
                yield Case("width", op, dtype, (3, width), {})
    # Every p meets every width, and every p meets every dtype.
    for (i, width), (j, p) in itertools.product(enumerate(WIDTHS), enumerate(PS)):
        dtype = list(DTYPES)[(i + j) % 4]
        yield Case("width", "norm", dtype, (2, width), {"p": p})
        yield Case("width", "norm", dtype, (3, width), {"p": p, "dim": 0})


def _long():
    for op in ("layernorm", "layernorm_backward"):
        yield from _vary("long", [(op, (1, LONG), {})], [{"x": "offset"}])
        yield Case("long", op, "f64", (1, LONG), {}, x="outlier-first")
    for dtype in ("f32", "f64"):
        yield Case("long", "rmsnorm", dtype, (1, LONG), {}, x="one-ulp")
        yield Case("long", "rmsnorm_backward", dtype, (1, LONG), {}, x="offset", dy="offset")
        # Many rows make a long sum for the weight's gradients.
        yield Case("long", "layernorm_backward", dtype, (LONG // 4, 3), {}, dy="offset")
        for op, format in itertools.product(("groupnorm", "groupnorm_backward"), ("nchw", "nhwc")):
            yield Case("long", op, dtype, (1, 2, LONG // 4), {"format": format}, x="ramp")
        for p in (1, 2, 3):
            yield Case("long", "norm", dtype, (LONG,), {"p": p}, x="offset")
            yield Case("long", "norm", dtype, (LONG // 4, 2), {"p": p, "dim": 0}, x="offset")
    # More rows than a lane sums at once, and more columns than one sweep takes.
    for dtype, p in zip(DTYPES, (2, 1, math.inf, 2.5), strict=True):
        yield Case("long", "norm", dtype, (70, 4099), {"p": p, "dim": 0})
        for op in ("groupnorm", "groupnorm_backward"):
            yield Case("long", op, dtype, (1, 36, 133), {"groups": 3, "format": "nhwc"})
    yield Case("long", "norm", "f16", (LONG,), {"p": 2})
    yield Case("long", "norm", "bf16", (LONG,), {"p": 0})


def _shapes():
    trailing = [
        ((7,), {}),
        ((2, 3, 4, 5), {"axis": 0}),
        ((2, 3, 4, 5), {"axis": 1}),
        ((2, 3, 4, 5), {"axis": -2}),
        ((2, 3, 4, 5), {"normalized_shape": (3, 4, 5)}),
        ((2, 1, 4), {"normalized_shape": (1, 4)}),
        ((70, 5), {}),
    ]
    grouped = [
        (shape, {"groups": groups, "format": format})
        for format in ("nchw", "nhwc")
        for shape, groups in [
            ((3, 6), 2),
            ((2, 35), 5),
            ((3, 5, 1, 1), 5),
            ((2, 7, 3, 3), 7),
            ((2, 9, 2, 5), 1),
            ((1, 15, 2, 3, 2), 3),
            ((2, 64, 5, 5), 32),
        ]
    ]
    for op in FORWARD + BACKWARD:
        bases = [(op, *base) for base in (grouped if "groupnorm" in op else trailing)]
        yield from _vary("shape", bases, [{}], ("f32", "f64"))
    dims = (0, 1, -1, (0, 2), (3, 1), (0, 3), (1, 2), "all")
    for (i, dim), (j, p) in itertools.product(enumerate(dims), enumerate(PS)):
        flags = {"p": p, "dim": dim, "keepdims": i % 2 == j // 4 % 2}
        yield Case("shape", "norm", list(DTYPES)[(i + j) % 4], (3, 2, 4, 5), flags)


def _operands():
    affine = [{"weight": None}, {"bias": None}, {"weight": None, "bias": None}]
    affine += [{"weight": "f16", "bias": "f64"}, {"weight": "f32", "bias": "bf16"}]
    yield from _vary("operands", _normalisations(FORWARD), affine)
    gradients = [{"weight": None}, {"saved": "true"}, {"saved": "other", "weight": None}]
    gradients += [{"weight": "f64", "dy": "f16"}, {"weight": "bf16", "dy": "f64"}]
    gradients += [{"weight": "f32"}, {"dy": "f32"}, {"saved": "true", "x": "offset"}]
    yield from _vary("operands", _normalisations(BACKWARD), gradients)
    yield Case("operands", BACKWARD[0], "f32", (3, 4096), {}, x="outlier-first", weight="f64")
    everything = [*_normalisations(), *_norms((2, 3))]
    rounded = [("f64", "float16"), ("f32", "bfloat16"), ("f16", "float32"), ("f32", "float64")]
    for dtype, out_dtype in rounded:
        yield from _vary("out-dtype", everything, [{"out_dtype": out_dtype}], [dtype])
    floats = [{"weight": "f32", "bias": "f32", "dy": "f64"}]
    integers = ("bool", "int8", "uint8", "int16", "int32", "int64", "uint64")
    yield from _vary("integers", everything, floats, integers)
    yield from _vary("integers", everything, [floats[0] | {"x": "offset"}], ["uint32"])
    storages = ("fortran", "reversed", "stepped", "padded", "unaligned", "broadcast")
    yield from _vary("storage", everything, [{"storage": s} for s in storages], ["f32"])
    saved = [{"storage": s, "saved": "true"} for s in ("fortran", "stepped")]
    yield from _vary("storage", _normalisations(BACKWARD), saved, ["bf16"])


def _values():
    kinds = ["offset", "offset-huge", "outlier-first", "offset-after-zero", "constant"]
    kinds += ["constant-huge", "huge", "tiny", "any-exponent", "tiny-then-large"]
    variants = [{"x": kind} for kind in kinds]
    variants += [{"x": kind, "eps": 0.0} for kind in ("one-ulp", "tiny", "constant", "rows-differ")]
    variants += [{"x": "subnormal", "eps": 0.0, "dy": "subnormal"}]
    variants += [{"x": "subnormal", "eps": 5e-324}, {"x": "constant", "eps": 1e-60}]
    variants += [{"x": "huge", "eps": 1e308}]
    yield from _vary("values", _normalisations(), variants)
    affine = [{"weight": "huge", "bias": "huge"}, {"weight": "subnormal", "bias": "tiny"}]
    affine += [{"x": "subnormal", "weight": "large", "bias": None}]
    affine += [{"x": "huge", "weight": "tiny", "bias": None}]
    yield from _vary("values", _normalisations(FORWARD), affine)
    gradients = [{"dy": kind} for kind in ("offset", "large", "tiny", "subnormal")]
    gradients += [{"dy": "huge", "x": "huge"}, {"dy": "huge", "x": "huge", "saved": "true"}]
    gradients += [{"dy": "large", "x": "huge", "weight": "large"}]
    gradients += [{"dy": "tiny", "x": "tiny", "weight": "tiny", "eps": 0.0}]
    yield from _vary("values", _normalisations(BACKWARD), gradients)
    kinds = ["huge", "large", "subnormal", "any-exponent", "tiny-then-large", "sparse"]
    yield from _vary("values", _norms(), [{"x": kind} for kind in kinds], ("f32", "f64"))
    yield from _vary("values", _norms(), [{"x": "large"}, {"x": "subnormal"}], ("f16", "bf16"))


def _non_finite():
    for dtype, kind in zip(DTYPES, ("nan", "inf", "-inf", "both-infs"), strict=True):
        kinds = dict.fromkeys((kind, "nan", "inf") if dtype in ("f32", "f64") else (kind,))
        bases = [*_normalisations(), *_norms()]
        yield from _vary("non-finite", bases, [{"x": k} for k in kinds], [dtype])
        yield from _vary("non-finite", _normalisations(BACKWARD), [{"dy": kind}], [dtype])


def _empty():
    bases = [("norm", (0, 5), {"p": p}) for p in PS]
    bases += [("norm", (3, 0), {"p": p}) for p in (0, 0.5, 1, 2, 3)]
    bases += [("norm", (0, 2, 3), {"dim": dim}) for dim in (0, 1, (0, 2), "all")]
    for op in FORWARD + BACKWARD:
        if "groupnorm" in op:
            for shape, format in itertools.product([(0, 4, 3), (2, 4, 0)], ("nchw", "nhwc")):
                bases.append((op, shape, {"groups": 2, "format": format}))
        else:
            bases += [(op, shape, {}) for shape in [(0, 5), (2, 0, 5), (3, 0)]]
    yield from _vary("empty", bases, [{}], ["f32"])


def _residuals():
    ops = [op for op in FORWARD + BACKWARD if "groupnorm" not in op]
    both = {"residual": "normal", "dsum": "normal"}
    widths = [(op, (3, width), {}) for op in ops for width in (1, 16, 129, 4099)]
    yield from _vary("residual", widths, [both | {"weight_offset": 1.0}])
    pairs = [("offset", "normal"), ("normal", "offset"), ("huge", "huge"), ("huge", "cancels")]
    pairs += [("offset", "offset"), ("any-exponent", "any-exponent"), ("nan", "inf")]
    pairs += [("constant-huge", "cancels"), ("normal", "f64"), ("normal", "both-infs")]
    variants = [{"x": x, "residual": residual} for x, residual in pairs]
    # The residual is far below the last place of x, and is all of the spread.
    variants += [{"x": "constant", "residual": "tiny:f32", "eps": 0.0}]
    variants += [{"x": "subnormal", "residual": "subnormal", "eps": 0.0, "dy": "subnormal"}]
    variants += [both | {"weight": None, "bias": None}, both | {"storage": "stepped"}]
    variants += [both | {"out_dtype": "float16"}, {"weight_offset": -0.5, "weight": "bf16"}]
    yield from _vary("residual", _normalisations(ops), variants)
    gradients = [{"dsum": "normal"}, {"dsum": "large"}, both | {"saved": "true", "x": "offset"}]
    yield from _vary("residual", _normalisations(ops[2:]), gradients)
    yield from _vary("residual", _normalisations(ops), [{"weight_offset": 1e300}], ["f64"])
    for op in ("layernorm", "rmsnorm_backward"):
        yield Case("residual-long", op, "f32", (1, LONG), {}, x="offset", **both)


def _channels():
    layouts = [((3, 4, 37), {}), ((2, 19, 5), {"format": "nhwc"})]
    for op in ("instancenorm", "instancenorm_backward"):
        yield from _vary("channels", [(op, *each) for each in layouts], [{}, {"x": "offset"}])
    modes = [{}, {"running": "normal"}, {"running": "f32", "training": True}]
    kinds = ["offset", "outlier-first", "constant", "huge", "tiny", "any-exponent", "nan", "inf"]
    hard = [mode | {"x": kind} for kind in kinds for mode in modes[1:]]
    hard += [{"running": kind, "x": kind} for kind in ("offset", "huge", "subnormal")]
    hard += [{"running": "normal", "training": True, "momentum": 0.7, "weight": None}]
    hard += [{"running": "f64", "training": True}, {"storage": "fortran"}]
    shapes = [(5, 35), (2, 3, 1, 1), (70, 2, 3), (2, 3, 7, 7), (2, 2, 1100), (1, 3, 2, 4, 8)]
    for op in ("batchnorm", "batchnorm_backward"):
        yield from _vary("channels", [(op, *each) for each in layouts], modes + hard)
        yield from _vary("channels", [(op, shape, {}) for shape in shapes], modes[1:])
        yield from _vary("channels", [(op, (0, 3, 2), {}), (op, (2, 0, 2), {})], [{}], ["f32"])
        for dtype, format in zip(("f32", "f64"), ("nchw", "nhwc"), strict=True):
            flags = {"format": format, "training": True}
            yield Case(
                "channels-long", op, dtype, (3, 2, LONG // 8), flags, x="ramp", running=dtype
            )
    # Many small planes are written 1,024 columns at a time, and one plane here straddles that.
    yield from _vary("channels", [("batchnorm", (17, 23, 7, 7), {})], modes + hard[:2])
    saved = [mode | {"saved": "other"} for mode in modes]
    yield from _vary("channels", [("batchnorm_backward", *each) for each in layouts], saved)


def _one_of_each(cases):
    """One case for each family, op, format, dtype and loop, picked evenly by hashing."""
    picked = {}
    for case in sorted(cases, key=lambda case: zlib.crc32(case.id.encode())):
        loop = case.flags.get("format"), case.flags.get("dim") == 0
        picked.setdefault((case.family, case.op, case.dtype, loop), case)
    return sorted(picked.values(), key=lambda case: case.id)


def _in_two_dtypes(cases):
    """Of cases that differ only in dtype: float64, whose arithmetic is its own, and one more."""
    picked = {}
    for case in sorted(cases, key=lambda case: zlib.crc32(case.id.encode())):
        picked.setdefault((case._replace(dtype="").id, case.dtype == "f64"), case)
    return sorted(picked.values(), key=lambda case: case.id)


CASES = [*_widths(), *_long(), *_shapes(), *_operands(), *_values(), *_non_finite(), *_empty()]
CASES += [*_residuals(), *_channels()]
QUICK = _one_of_each(case for case in CASES if case.size <= 500)
IN_TWO_DTYPES = _in_two_dtypes(CASES)
