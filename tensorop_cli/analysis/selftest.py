"""Checking kernels, on the user's own machine, against the array code on NumPy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.in_memory import compute
from tensorop_cli.engine.pipeline import Link
from tensorop_cli.engine.settings import Settings
from tensorop_cli.kernels.rounding import round_into, widened
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import Step
from tensorop_cli.store.memory import array_tensor
from tensorop_cli.store.tensor import HostArray, Tensor

# The bits after the point, and the spacing of the subnormal numbers.
_PRECISION = {"float16": (10, 2.0**-24), "bfloat16": (7, 2.0**-133), "float32": (23, 2.0**-149)}
_FLOAT64_ERROR = 1e-13
_STATISTICS_ERROR = 1e-6


class Case(NamedTuple):
    op: str
    dtype: DType
    shape: Shape
    params: Mapping[str, object]
    memory: int | None = None
    """A budget so small that a row is split between tiles."""
    scale: float = 1.0

    def __str__(self) -> str:
        flags = {**self.params, "memory": self.memory}
        words = [f"--{name.replace('_', '-')} {v}" for name, v in flags.items() if v is not None]
        return " ".join([self.op, self.dtype.short, format_shape(self.shape), *words])


class Failure(NamedTuple):
    case: str
    output: str
    excess: float
    """The largest difference, as a multiple of what is allowed."""


def _cases() -> Iterator[Case]:
    """Between them they reach every loop of the CPU kernels and every variant of the GPU's."""
    nhwc = {"format": "nhwc"}
    normalisations: list[tuple[str, Shape, dict[str, object]]] = [
        ("layernorm", (9, 768), {}),
        ("layernorm", (70, 37), {}),
        ("layernorm", (2, 4104), {}),
        ("layernorm", (2, 8200), {}),
        ("rmsnorm", (5, 1001), {}),
        ("groupnorm", (2, 12, 8, 8), {"groups": 3}),
        ("groupnorm", (2, 7, 5, 64), {"groups": 8, **nhwc}),
    ]
    for dtype in FLOATS:
        for direction in ("", "-backward"):
            for op, shape, params in normalisations:
                yield Case(op + direction, dtype, shape, params)
            yield Case("layernorm" + direction, dtype, (2, 1500), {}, memory=128 << 10)
        for p in (0, 1, 2, 2.5, 3, math.inf, -math.inf):
            yield Case("norm", dtype, (3, 1003), {"p": p})
            yield Case("norm", dtype, (70, 24), {"p": p, "dim": 0})
        yield Case("rmsnorm", FLOAT64, (3, 37), {"out_dtype": dtype.name})
    for direction in ("", "-backward"):
        # One group that no GPU holds on chip.
        yield Case("groupnorm" + direction, FLOAT32, (1, 2, 33_000), {"groups": 1})
    yield Case("norm", FLOAT32, (40_000,), {"p": 2})
    yield Case("layernorm", FLOAT32, (3, 40), {"eps": 0.0}, scale=1e-37)
    yield Case("norm", FLOAT32, (3, 40), {"p": 1}, scale=1e-42)
    yield Case("layernorm", FLOAT64, (3, 40), {}, scale=1e300)


CASES = tuple(_cases())


def check_kernels(
    kernels: Sequence[Settings], progress: Callable[[int, int], None] | None = None
) -> list[list[Failure]]:
    """For each of the settings, the outputs that are not those of the array code."""
    failures: list[list[Failure]] = [[] for _ in kernels]
    reference = Settings.read({"kernel": "array"})
    for number, case in enumerate(CASES):
        x, link = _prepared(case, np.random.default_rng(number))
        wanted, _ = compute(x, link, reference)
        for settings, found in zip(kernels, failures, strict=True):
            got, _ = compute(x, link, settings._replace(memory=case.memory or settings.memory))
            for name, want in wanted.items():
                excess = _excess(
                    got[name], want, name in ("mean", "rstd") and case.dtype.itemsize == 2
                )
                if not excess <= 1:
                    found.append(Failure(str(case), name, excess))
        if progress:
            progress(number + 1, len(CASES))
    return failures


def _prepared(case: Case, rng: np.random.Generator) -> tuple[Tensor, Link]:
    def drawn(shape: Shape, mean: float, scale: float = 1.0) -> Tensor:
        values = np.empty(shape, case.dtype.carrier)
        round_into(values, rng.normal(mean, 2, shape) * scale)
        return array_tensor(values, case.dtype)

    op = OPS[case.op]
    channels_second = case.op.startswith("groupnorm") and "format" not in case.params
    channels = (case.shape[1 if channels_second else -1],)
    shapes = {"weight": channels, "bias": channels, "dy": case.shape}
    x = drawn(case.shape, 3, case.scale)
    sides = {side.name: drawn(shapes[side.name], 1) for side in op.inputs if side.name in shapes}
    layouts = {name: tensor.layout for name, tensor in {"x": x, **sides}.items()}
    return x, Link(Step.read(op, {**case.params, **sides}).infer(layouts, {}), sides)


def _excess(got: Tensor, want: Tensor, statistic_of_halves: bool) -> float:
    """Each side may be as far from the exact result as the accuracy promise allows."""
    values = widened(want.load())
    allowed = _promised_error(values, want.layout.dtype)
    if statistic_of_halves:
        allowed = np.maximum(allowed, _STATISTICS_ERROR * abs(values))
    return float((abs(widened(got.load()) - values) / (2 * allowed)).max())


def _promised_error(values: HostArray, dtype: DType) -> HostArray:
    largest = abs(values).max()
    rms = largest * np.sqrt(np.mean(np.square(values / largest)))
    if dtype == FLOAT64:
        return np.asarray(_FLOAT64_ERROR * np.maximum(abs(values), rms))
    bits, smallest = _PRECISION[dtype.name]
    _, exponent = np.frexp(np.maximum(abs(values), rms / 1024))
    return np.asarray(np.maximum(np.ldexp(1.0, exponent - 1 - bits), smallest))
