"""`verify` of an op: its declaration gives the inputs, and `--check` the verdicts."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorop_cli.api.frameworks import FRAMEWORKS
from tensorop_cli.check.rows import squeezed
from tensorop_cli.core.dtypes import DType, coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.params import flag_of
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.checking import check_job
from tensorop_cli.jobs.inference import InferredStep
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.result import Result
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.verification.attempt import Attempt, Caller
from tensorop_cli.verification.calling import KernelCall
from tensorop_cli.verification.hunt import SMALLER_SIZES, run_hunt
from tensorop_cli.verification.job import Saved, Verified
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.saving import check_output, command_line, write_failure
from tensorop_cli.verification.signature import Signature, bind_by_name
from tensorop_cli.verification.trials import Trial, Trials
from tensorop_cli.verification.views import View


def run_op_verify(job: VerifyJob, progress: Progress | None = None) -> Result[Verified]:
    inputs = ["x", *(side.name for side in job.op.inputs)]
    check_output(job.output, job.force, inputs, job.op.outputs)
    with (
        Caller(job.hunt) as caller,
        Runtime(job.settings, in_memory=True) as runtime,
        np.errstate(all="ignore"),
    ):
        specification = _OpSpecification(job, caller.signature, runtime)
        return run_hunt(job.hunt, specification, caller, progress)


class _OpSpecification:
    def __init__(self, job: VerifyJob, signature: Signature, runtime: Runtime) -> None:
        self._job, self._runtime, op = job, runtime, job.op
        sides, params = [each.name for each in op.inputs], [each.name for each in op.params]
        required = [each.name for each in op.inputs if each.required]
        # An input that changes what the op computes goes only to a kernel that names it.
        rare = {each.name for each in op.inputs if each.on_request} | set(
            op.forward.outputs if op.forward else ()
        )
        self._binding = bind_by_name(
            signature,
            op.name,
            "x",
            sides + params,
            required,
            list(job.fixed.values()),
            [name for name in sides if name not in rare],
        )
        named = set(self._binding.names.values())
        optional = {each.name for each in signature.parameters if each.default is None}
        self._trials = Trials(job, named, optional, runtime)
        self.title, self.not_tried = op.name, self._trials.not_tried
        self.warnings: dict[str, None] = {}
        # What a forward op saves only spares its gradient some work.
        saved = op.forward.outputs if op.forward else ()
        usual = [each.name for each in op.inputs if not each.on_request and each.name not in saved]
        if missing := [name for name in usual if name not in named]:
            self.not_tried[f"{format_list(missing)}, which the kernel does not name"] = None

    def planned(self, dtype: DType) -> list[Trial]:
        return self._trials.planned(dtype, FRAMEWORKS[self._job.hunt.framework].has_views)

    def question(self, trial: Trial) -> "OpQuestion":
        inferred, tensors, params = self._trials.inputs(trial)
        call = KernelCall(tensors, params, self._binding, tuple(inferred.inference.outputs))
        return OpQuestion(call, inferred, self._job, self.warnings)

    def axes(self, trial: Trial) -> int:
        return len(trial.shape)

    def smaller(self, trial: Trial, axis: int) -> Iterator[Trial]:
        before, (now, *after) = trial.shape[:axis], trial.shape[axis:]
        shapes = ((*before, size, *after) for size in SMALLER_SIZES if size < now)
        return filter(self._trials.fits, (trial._replace(shape=shape) for shape in shapes))

    def save(self, trial: Trial, attempt: Attempt) -> Saved | None:
        job, runtime = self._job, self._runtime
        return saved_failure(job, attempt, trial.view, trial.params, runtime, self.warnings)


def saved_failure(
    job: VerifyJob,
    attempt: Attempt,
    view: tuple[str, View] | None,
    params: Mapping[str, object],
    runtime: Runtime,
    warnings: dict[str, None],
) -> Saved | None:
    if job.output is None:
        return None
    inputs, gots = write_failure(
        attempt, view, job.output, job.force, job.op.name, runtime, warnings
    )
    first = [job.op.name]
    for name, ref in inputs.items():
        first += [flag_of(name)] * (name != "x") + [ref]
    last = [word for name, ref in gots.items() for word in ("--check", f"{name}={ref}")]
    flags = {**params, **job.tolerance._asdict()}
    return Saved(job.output, command_line(first, flags, last))


class OpQuestion(NamedTuple):
    call: KernelCall
    inferred: InferredStep
    job: VerifyJob
    warnings: dict[str, None]
    sizes: Mapping[str, int] = {}

    @property
    def params(self) -> Mapping[str, object]:
        return self.inferred.params

    def accepted(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        wanted, accepted = self.inferred.inference.outputs, dict(outputs)
        main, x = next(iter(wanted)), self.call.tensors["x"].layout.dtype
        given = [each.layout.dtype for each in self.call.tensors.values()]
        if main not in outputs:
            self.warnings[f"the kernel gives no {main}, so that was not checked"] = None
        for name, (storage, (dtype, shape, *_)) in outputs.items():
            right = wanted[name]
            assert isinstance(right, Layout)
            # A loss, a statistic or a product of codes may come back in the inputs' dtype.
            is_stated = name == main and self.inferred.step.out_dtype
            least = right.dtype if is_stated else coarser(right.dtype, *given) or x
            if not dtype.is_float or dtype.bits.digits < least.bits.digits:
                problem = f"is {dtype} for {x} input, and should be {right.dtype}"
                fix = "keep the dtype, or state it with --out-dtype"
                raise InputError(f"the kernel's {name} {problem}", fix)
            if name == main and dtype != right.dtype:
                warning = f"for {x} input the kernel's {name} is {dtype}, not {right.dtype}"
                self.warnings[warning] = None
            # Frameworks differ on whether statistics keep their axes of size 1.
            if name != main and squeezed(shape) == squeezed(right.shape):
                accepted[name] = Tensor(storage, Layout.dense(dtype, right.shape))
        return accepted

    def wrong(self, outputs: Mapping[str, Tensor]) -> list[str]:
        return [n for n, each in self._judged(outputs, False).items() if not each.verdict.match]

    def diagnosed(
        self, outputs: Mapping[str, Tensor], wrong: Collection[str]
    ) -> Mapping[str, Checked]:
        return self._judged({name: outputs[name] for name in wrong}, True)

    def _judged(self, outputs: Mapping[str, Tensor], explains: bool) -> Mapping[str, Checked]:
        step, settings, tolerance = self.inferred.step, self.job.settings, self.job.tolerance
        job = check_job(step, self.call.tensors, outputs, settings, tolerance)
        return run_op(job._replace(explains=explains)).found.checks
