"""The inputs to try on a kernel, made from the op's declaration."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.probe_values import NARROW, PLAIN, Aim, Elements, Values
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.inference import InferredStep, infer_in_memory
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.probe_design import Designer
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.views import View, as_view, views_of

# Around the sizes of vectors, warps and blocks, and some that models have.
WIDTHS = sorted(
    {2**power + step for power in range(3, 15) for step in (-1, 0, 1)} - {16_385}
    | {1, 2, 3, 4, 100, 1000, 3000, 5120, 12_289}
)
# Past 65,535, which is the limit of a CUDA grid's second axis and of 16-bit indices.
MANY_ROWS = 65_539
_MOST_ELEMENTS = 1 << 23
_LEAST_PLAIN_WIDTH = 8
_GROWTH_WITH_RANK = 6


class Trial(NamedTuple):
    group: str
    detail: str
    dtype: DType
    shape: Shape
    params: Mapping[str, object]
    aim: Aim = PLAIN
    view: tuple[str, View] | None = None
    """The input that is not dense."""
    without: tuple[str, ...] = ()
    """The optional inputs that are left out."""

    @property
    def name(self) -> str:
        return f"{self.dtype.short} {self.group} {self.detail}"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class TrialInputs(NamedTuple):
    inferred: InferredStep
    tensors: dict[str, Tensor]
    params: dict[str, object]
    """For the kernel: as they take effect."""


class Trials:
    """`named` are the op's keywords that the kernel takes, and `optional` default to None."""

    def __init__(
        self, job: VerifyJob, named: Collection[str], optional: Collection[str], runtime: Runtime
    ) -> None:
        self._job, self._named, self._optional, self._runtime = job, named, optional, runtime
        self._free = [p for p in job.op.params if p.name in named and p.name not in job.fixed]
        self._params = {p.name: p.tries[0] for p in self._free if p.tries} | dict(job.fixed)
        self.not_tried: dict[str, None] = {}

    def planned(self, dtype: DType, has_views: bool) -> list[Trial]:
        """The first is the plainest."""
        first = self._first(dtype)
        self.inputs(first)  # Parameters that the op refuses are the caller's error.
        makers = [self._probes, self._widths, self._rows, self._ranks, self._parameters]
        makers += [self._omissions, *[self._views] * has_views]
        others = (trial for make in makers for trial in make(first) if self.fits(trial))
        return list({trial.name: trial for trial in (first, *others)}.values())

    def fits(self, trial: Trial) -> bool:
        """Whether the op takes such an input, and the kernel its width."""
        widths = self._job.widths
        return self._is_inferred(trial) and (
            not widths or self._designer(trial).rows.width in widths
        )

    def inputs(self, trial: Trial) -> TrialInputs:
        designer = self._designer(trial)
        tensors = {name: _held(each) for name, each in self._designed(trial, designer).items()}
        viewed, view = trial.view or (None, None)
        if view and viewed in tensors:
            tensors[viewed] = as_view(tensors[viewed], view)
        if wanted := [name for name in self._sides(trial) if name not in tensors]:
            saved = self._forward_outputs(trial, tensors)
            tensors |= {name: saved[name] for name in wanted if name in saved}
        inferred = infer_in_memory(self._step(trial), tensors)
        shapes = designer.op.probe_shapes(designer.rows)
        implied = {param.name: shapes.get(param.name) for param in self._job.op.params}
        given = {name: each for name, each in inferred.step.params.items() if each is not None}
        return TrialInputs(inferred, tensors, implied | dict(inferred.inference.params) | given)

    def _first(self, dtype: DType) -> Trial:
        """In the op's usual shape, or else in that of a sample that the parameters suit."""
        op, widths = self._job.op, self._job.widths
        usual = Trial("probe", PLAIN.name, dtype, op.probe_shape, self._params)
        others = [usual._replace(shape=each.shape) for each in op.samples]
        others += [usual._replace(shape=_multiple_of(op.probe_shape, self._params))]
        first = next(filter(self._is_inferred, [usual, *others]), usual)
        return self._limited(self._spread(self._resized(first, widths[0])) if widths else first)

    def _limited(self, first: Trial) -> Trial:
        """Within `max_elements`, and if possible so far within that its other ranks are too."""
        most = self._job.hunt.max_elements
        if most is None or not self._is_inferred(first):
            return first
        halved = (self._designer(first).rows.width >> power for power in range(20))
        widths = sorted(self._job.widths, reverse=True) or [
            width for width in halved if width >= _LEAST_PLAIN_WIDTH
        ]
        smaller = (self._spread(self._resized(first, width, 3)) for width in widths)
        options = [first, *filter(self.fits, smaller)]
        roomy = (each for each in options if each.elements * _GROWTH_WITH_RANK <= most)
        return next(roomy, min(options, key=lambda each: each.elements))

    def _is_inferred(self, trial: Trial) -> bool:
        try:
            self._designer(trial)
        except InputError:
            return False
        return True

    def _probes(self, first: Trial) -> Iterator[Trial]:
        faults = self._designer(first).faults(self.inputs(first).tensors)
        for aim in (*(aim for fault in faults for aim in fault.aims), NARROW):
            trial = first._replace(detail=aim.name, aim=aim)
            yield self._resized(trial, aim.width) if aim.width else trial

    def _widths(self, first: Trial) -> Iterator[Trial]:
        for width in self._job.widths or WIDTHS:
            yield self._resized(first._replace(group="width", detail=str(width)), width, 5)

    def _rows(self, first: Trial) -> Iterator[Trial]:
        usual, least = self._designer(first).rows.width, min(self._job.widths, default=8)
        for count, width in ((1, usual), (67, usual), (1031, least), (MANY_ROWS, least)):
            trial = self._resized(first._replace(group="rows", detail=str(count)), width, count)
            if count not in trial.shape and not self._job.widths:
                # The rows are the channels, so it is the samples that grow.
                trial = trial._replace(shape=(count, *trial.shape[1:]))
            if trial.elements <= _MOST_ELEMENTS:
                yield trial
            else:
                self.not_tried[f"{count:,} rows, which at width {width:,} are too large"] = None

    def _ranks(self, first: Trial) -> Iterator[Trial]:
        for rank in range(1, 5):
            yield self._with_rank(first._replace(group="rank", detail=str(rank)), rank)

    def _parameters(self, first: Trial) -> Iterator[Trial]:
        deep = self._with_rank(first._replace(group="parameter"), max(3, len(first.shape)))
        for param in self._free:
            switch = () if param.metavar else (False, True)
            for value in param.tries or param.choices or switch:
                params = {**first.params, param.name: value}
                yield deep._replace(detail=f"{param.name}={value}", params=params)
        free = {param.name for param in self._free}
        for shape, own, *_ in self._job.op.samples:
            if own and own.keys() <= free and math.prod(shape) <= _MOST_ELEMENTS:
                values = " ".join(f"{name}={value}" for name, value in own.items())
                detail = f"{values} on {format_shape(shape)}"
                yield deep._replace(detail=detail, shape=shape, params={**first.params, **own})

    def _omissions(self, first: Trial) -> Iterator[Trial]:
        sides = [side.name for side in self._job.op.inputs if not side.required]
        names = [name for name in sides if name in self._optional]
        # Some come only in pairs.
        for without in filter(None, (*zip(names), *pairwise(names), tuple(names))):
            yield first._replace(group="without", detail=" and ".join(without), without=without)

    def _views(self, first: Trial) -> Iterator[Trial]:
        for name, tensor in self._designed(first, self._designer(first)).items():
            is_written = name in (*self._job.op.outputs, *self._job.hunt.may_change)
            for view in views_of(name, tensor.layout, is_written, self.not_tried):
                yield first._replace(group="view", detail=f"{view.name} {name}", view=(name, view))

    def _resized(self, trial: Trial, width: int, count: int = 7) -> Trial:
        designer = self._designer(trial)
        return trial._replace(shape=designer.op.probe_shapes(designer.resized(width, count))["x"])

    def _spread(self, trial: Trial) -> Trial:
        """The same width over all of a row's axes, since an axis of size 1 shows no stride."""
        designer = self._designer(trial)
        sizes, reduced = list(designer.rows.domain), designer.rows.reduced
        longest = max(reduced, key=lambda axis: sizes[axis])
        for axis in (axis for axis in reduced if sizes[axis] == 1):
            factors = range(2, math.isqrt(sizes[longest]) + 1)
            sizes[axis] = next((each for each in factors if sizes[longest] % each == 0), 1)
            sizes[longest] //= sizes[axis]
        rows = designer.rows._replace(domain=tuple(sizes))
        return trial._replace(shape=designer.op.probe_shapes(rows)["x"])

    def _with_rank(self, trial: Trial, rank: int) -> Trial:
        """Leading axes come and go, or trailing ones if the op has channels."""
        if self._designer(trial).op.channel_axis is None:
            return trial._replace(shape=(2, 2, 3, *trial.shape)[-rank:])
        return trial._replace(shape=(*trial.shape, 3, 2, 2)[:rank])

    def _step(self, trial: Trial) -> Step:
        return Step.read(self._job.op, {**trial.params, **dict.fromkeys(self._sides(trial), "")})

    def _forward_outputs(self, trial: Trial, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if (forward := self._job.op.forward) is None:
            return {}
        steps = (Step.read(forward, {**trial.params, **tensors}),)
        job = OpJob(forward.name, tensors["x"], steps, self._job.settings, in_memory=True)
        return run_op(job).found.outcome.tensors

    def _designer(self, trial: Trial) -> Designer:
        return Designer(self._step(trial), trial.dtype, trial.shape, False, self._runtime)

    def _sides(self, trial: Trial) -> list[str]:
        names = (side.name for side in self._job.op.inputs)
        return [name for name in names if name in self._named and name not in trial.without]

    def _designed(self, trial: Trial, designer: Designer) -> dict[str, Tensor]:
        aim = trial.aim._replace(values=partial(_seeded, trial.aim.values, self._job.hunt.seed))
        return designer.tensors(aim, designer.rows)


def _multiple_of(shape: Shape, params: Mapping[str, object]) -> Shape:
    """Each size but the first, raised until the counts among the parameters divide it."""
    unit = math.lcm(*(each for each in params.values() if isinstance(each, int) and each > 0))
    return (shape[0], -(-shape[1] // unit) * unit, *shape[2:])


def _seeded(values: Values, seed: int, at: Elements) -> HostArray:
    """Seed 0 gives the values that `probe` writes."""
    if seed:
        noise = np.random.default_rng(seed).uniform(-1, 1, at.noise.shape) * math.sqrt(3)
        at = at._replace(noise=noise)
    return values(at)


def _held(tensor: Tensor) -> Tensor:
    return array_tensor(tensor.load(), tensor.layout.dtype)
