"""Checking kernels, on the user's own machine, against the array code on NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, FLOAT32, FLOAT64, HALVES, DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.params import flag_words
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops import OPS
from tensorop_cli.ops.op import Op, OpSample
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor

_FLOAT64_ERROR = 1e-13
_STATISTICS_ERROR = 1e-6


class SampleCall(NamedTuple):
    op: Op
    sample: OpSample
    dtype: DType

    def job(self, settings: Settings, seed: int = 0) -> OpJob:
        rng, sample = np.random.default_rng(seed), self.sample

        def drawn(shape: Shape, mean: float, scale: float = 1.0, signed: bool = True) -> Tensor:
            values = np.empty(shape, self.dtype.carrier)
            normal = rng.normal(mean, 2, shape) * scale
            self.dtype.round_into(values, normal if signed else abs(normal))
            return array_tensor(values, self.dtype)

        x = drawn(sample.shape, 3, sample.scale)
        signed = {side.name: not side.non_negative for side in self.op.inputs}
        sides = {name: drawn(shape, 1, signed=signed[name]) for name, shape in sample.sides.items()}
        for name, count in sample.indices.items():
            sides[name] = array_tensor(
                rng.integers(count, size=sample.sides[name]), DTYPES["int64"]
            )
        if self.op.forward and self.op.main_input != "x":
            forward = (Step.read(self.op.forward, sample.params),)
            job = OpJob(self.op.name, x, forward, Settings.read({}), in_memory=True)
            x = run_op(job).found.outcome.tensors[self.op.main_input]
        step = Step.read(self.op, {**sample.params, **sides})
        return OpJob(self.op.name, x, (step,), settings, in_memory=True)

    def __str__(self) -> str:
        flags = {**self.sample.params, "memory": self.sample.memory}
        words = [word for name, value in flags.items() for word in flag_words(name, value)]
        return " ".join([self.op.name, self.dtype.short, format_shape(self.sample.shape), *words])


class Difference(NamedTuple):
    case: str
    output: str
    excess: float
    """The largest, as a multiple of what is allowed."""


SAMPLE_CALLS = tuple(
    SampleCall(op, each, dtype)
    for op in OPS.values()
    for each in op.samples
    for dtype in each.dtypes
)
CASES = tuple(call for call in SAMPLE_CALLS if not call.op.layout_only)


def check_kernels(
    kernels: Sequence[Settings], progress: Progress | None = None
) -> list[list[Difference]]:
    """For each of the settings, the outputs that are not those of the array code."""
    differences: list[list[Difference]] = [[] for _ in kernels]
    for number, case in enumerate(CASES):
        job = case.job(Settings.read({"kernel": "array"}), number)
        wanted = run_op(job).found.outcome.tensors
        for settings, found in zip(kernels, differences, strict=True):
            settings = settings._replace(memory=case.sample.memory or settings.memory)
            got = run_op(job._replace(settings=settings)).found.outcome.tensors
            excesses = {name: _excess(got[name], want, case.dtype) for name, want in wanted.items()}
            found += [
                Difference(str(case), n, each) for n, each in excesses.items() if not each <= 1
            ]
        if progress:
            progress(number + 1, len(CASES))
    return differences


def _excess(got: Tensor, want: Tensor, input_dtype: DType) -> float:
    """Each side may be as far from the exact result as the accuracy promise allows."""
    dtype = want.layout.dtype
    values = dtype.widened(want.load())
    allowed = _promised_error(values, dtype)
    if dtype == FLOAT32 and input_dtype in HALVES:
        allowed = np.maximum(allowed, _STATISTICS_ERROR * abs(values))
    return float((abs(dtype.widened(got.load()) - values) / (2 * allowed)).max())


def _promised_error(values: HostArray, dtype: DType) -> HostArray:
    largest = abs(values).max()
    rms = largest * np.sqrt(np.mean(np.square(values / largest)))
    if dtype == FLOAT64:
        return np.asarray(_FLOAT64_ERROR * np.maximum(abs(values), rms))
    _, exponent = np.frexp(np.maximum(abs(values), rms / 1024))
    return np.asarray(np.maximum(np.ldexp(1.0, exponent - dtype.bits.digits), dtype.bits.smallest))
