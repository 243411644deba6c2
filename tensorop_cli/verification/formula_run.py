"""`verify` of an op that is a formula: it declares its trials, and `--check` gives the verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorop_cli.api.frameworks import FRAMEWORKS
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.inference import InferredStep, infer_in_memory
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops.formulas import OpTrial
from tensorop_cli.ops.formulas.drawing import drawn, trials_for
from tensorop_cli.ops.step import Step
from tensorop_cli.reference.params import PRECISION
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.verification.attempt import Attempt, Caller
from tensorop_cli.verification.calling import KernelCall
from tensorop_cli.verification.hunt import SMALLER_SIZES, run_hunt
from tensorop_cli.verification.job import Saved, Verified
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.run import OpQuestion, saved_failure
from tensorop_cli.verification.saving import check_output
from tensorop_cli.verification.signature import Signature, bind_by_name
from tensorop_cli.verification.views import View, as_view, views_of

_VIEWS = ("sliced", "stepped", "transposed")


def run_formula_verify(
    job: VerifyJob, sizes: Mapping[str, Sequence[int]], progress: Progress | None = None
) -> Result[Verified]:
    """`sizes` are the only ones to try for some axes."""
    check_output(job.output, job.force, ["x", *(s.name for s in job.op.inputs)], job.op.outputs)
    with (
        Caller(job.hunt) as caller,
        Runtime(job.settings, in_memory=True) as runtime,
        np.errstate(all="ignore"),
    ):
        specification = _Specification(job, sizes, caller.signature, runtime)
        return run_hunt(job.hunt, specification, caller, progress)


class _Planned(NamedTuple):
    group: str
    detail: str
    dtype: DType
    shape: Shape
    elements: int
    trial: OpTrial
    view: tuple[str, View] | None = None

    @property
    def name(self) -> str:
        return f"{self.dtype.short} {self.group} {self.detail}"


class _Specification:
    def __init__(
        self,
        job: VerifyJob,
        sizes: Mapping[str, Sequence[int]],
        signature: Signature,
        runtime: Runtime,
    ) -> None:
        self._job, self._runtime, op = job, runtime, job.op
        self.title, self.not_tried, self.warnings = op.name, dict[str, None](), dict[str, None]()
        keywords = [s.name for s in op.inputs] + [p.name for p in op.params if p is not PRECISION]
        required = [each.name for each in op.inputs if each.required]
        # Kernels of gradients have no usual order of arguments.
        stated, in_order = [*job.fixed.values()], not op.name.endswith("-backward")
        self._binding = bind_by_name(
            signature, op.name, "x", keywords, required, stated, in_order=in_order
        )
        named = set(self._binding.names.values())
        self._needed = named - {
            p.name for p in signature.parameters if p.default is None and not p.is_required
        }
        if missing := [name for name in keywords if name not in named and name not in job.fixed]:
            self.not_tried[f"{format_list(missing)}, which the kernel does not name"] = None
        self._trials = trials_for(op, named, job.fixed, self._needed)
        axes = list(self._trials[0].sizes)
        self._sizes = {axes[-1]: job.widths} if job.widths else {}
        self._sizes |= {axis: tuple(each) for axis, each in sizes.items()}
        if unknown := [axis for axis in sizes if axis not in axes]:
            hint = f"Use {format_list(axes, 'or')}."
            raise InputError(f"--size: {op.name} has no axis {unknown[0]!r}", hint)

    def planned(self, dtype: DType) -> list[_Planned]:
        unset = self._unset()
        first, *others = (self._allowed(each, unset) for each in self._trials)
        plain = self._within_limit(self._planned("probe", first, dtype))
        others += [
            first._replace(name=f"{axis}={size}", sizes={**first.sizes, axis: size})
            for axis, own in self._sizes.items()
            for size in own[1:]
        ]
        found = {repr(plain.trial[2:]): plain}
        for trial in others:
            # The op refuses some, such as a rotary width past a stated head's.
            with suppress(InputError):
                group = "size" if "=" in trial.name else "probe"
                found.setdefault(repr(trial[2:]), self._planned(group, trial, dtype))
        has_views = FRAMEWORKS[self._job.hunt.framework].has_views
        planned = [*found.values(), *(self._views(plain) if has_views else ())]
        return list({each.name: each for each in planned}.values())

    def question(self, planned: _Planned) -> OpQuestion:
        inferred, tensors = self._inputs(planned.trial, planned.dtype)
        if planned.view:
            name, view = planned.view
            tensors[name] = as_view(tensors[name], view)
        call = KernelCall(tensors, inferred.params, self._binding, self._job.op.outputs)
        return OpQuestion(call, inferred, self._job, self.warnings)

    def axes(self, planned: _Planned) -> int:
        return len(planned.trial.sizes)

    def smaller(self, planned: _Planned, axis: int) -> Iterator[_Planned]:
        name, now = list(planned.trial.sizes.items())[axis]
        for size in sorted(self._sizes.get(name) or (1, *SMALLER_SIZES)):
            trial = planned.trial._replace(sizes={**planned.trial.sizes, name: size})
            with suppress(InputError):
                if size < now:
                    yield self._planned(planned.group, trial, planned.dtype)._replace(
                        detail=planned.detail, view=planned.view
                    )

    def save(self, planned: _Planned, attempt: Attempt) -> Saved | None:
        params = planned.trial.params
        return saved_failure(self._job, attempt, planned.view, params, self._runtime, self.warnings)

    def _allowed(self, trial: OpTrial, unset: dict[str, object]) -> OpTrial:
        """With stated sizes, and a value for each parameter that the kernel cannot do without."""
        sizes = {
            axis: min(self._sizes.get(axis, (size,)), key=lambda each, size=size: abs(each - size))  # type: ignore[misc]
            for axis, size in trial.sizes.items()
        }
        if trial is self._trials[0]:
            sizes |= {axis: own[0] for axis, own in self._sizes.items()}
        return trial._replace(sizes=sizes, params=unset | dict(trial.params))

    def _unset(self) -> dict[str, object]:
        """The first value that a trial has for each needed parameter that would be None."""
        first = self._trials[0]
        usual = self._inputs(first, self._job.hunt.dtypes[0])[0].params
        found: dict[str, object] = {}
        for name, value in (pair for trial in self._trials for pair in trial.params.items()):
            if name in self._needed and usual[name] is None and name not in found:
                with suppress(InputError):
                    self._inputs(
                        first._replace(params={**first.params, name: value}),
                        self._job.hunt.dtypes[0],
                    )
                    found[name] = value
        return found

    def _within_limit(self, plain: _Planned) -> _Planned:
        most = self._job.hunt.max_elements
        while most and plain.elements > most:
            halves = (
                each
                for axis, size in sorted(
                    enumerate(plain.trial.sizes.values()), key=lambda pair: -pair[1]
                )
                for each in self.smaller(plain, axis)
                if 2 * list(each.trial.sizes.values())[axis] >= size
            )
            if (smaller := next(halves, None)) is None:
                break
            plain = smaller
        return plain

    def _views(self, plain: _Planned) -> Iterator[_Planned]:
        for name, tensor in self._inputs(plain.trial, plain.dtype)[1].items():
            views = views_of(name, tensor.layout, True, {}) if len(tensor.layout.shape) > 1 else ()
            label = self._job.op.main_input if name == "x" else name
            for view in (each for each in views if each.name in _VIEWS):
                yield plain._replace(group="view", detail=f"{view.name} {label}", view=(name, view))

    def _planned(self, group: str, trial: OpTrial, dtype: DType) -> _Planned:
        tensors = self._inputs(trial, dtype)[1]
        elements = max(each.layout.size for each in tensors.values())
        return _Planned(group, trial.name, dtype, tensors["x"].layout.shape, elements, trial)

    def _inputs(self, trial: OpTrial, dtype: DType) -> tuple[InferredStep, dict[str, Tensor]]:
        op = self._job.op
        tensors = drawn(op, trial, dtype, self._job.hunt.seed)
        step = Step.read(op, {**trial.params, **tensors})
        return infer_in_memory(step, tensors), tensors
