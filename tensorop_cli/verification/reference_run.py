"""`verify` with a reference function: its inputs' axes give the inputs, and it the verdicts."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.result import Result
from tensorop_cli.verification.attempt import Attempt, Caller
from tensorop_cli.verification.hunt import SMALLER_SIZES, run_hunt
from tensorop_cli.verification.job import Saved, Verified
from tensorop_cli.verification.reference_job import ReferenceJob
from tensorop_cli.verification.reference_question import ReferenceQuestion
from tensorop_cli.verification.reference_trials import ReferenceTrial, ReferenceTrials
from tensorop_cli.verification.saving import check_output, command_line, write_failure
from tensorop_cli.verification.signature import Signature


def run_reference_verify(job: ReferenceJob, progress: Progress | None = None) -> Result[Verified]:
    check_output(job.output, job.force, {n for each in job.variants for n in each.inputs}, ["y"])
    with Caller(job.hunt) as caller, np.errstate(all="ignore"):
        return run_hunt(job.hunt, ReferenceSpecification(job, caller.signature), caller, progress)


class ReferenceSpecification:
    def __init__(self, job: ReferenceJob, kernel: Signature) -> None:
        self._job, self.title = job, job.title
        self._variants = [ReferenceTrials(job, each, kernel) for each in job.variants]
        self.warnings: dict[str, None] = {}
        self.not_tried: dict[str, None] = {}
        known = set(chain(*(each.asked_axes for each in self._variants)))
        if unknown := [axis for axis in job.sizes if axis not in known]:
            hint = f"The axes are {format_list(sorted(known))}." if known else None
            raise InputError(f"sizes are given for {unknown[0]!r}, which no input has", hint)

    def planned(self, dtype: DType) -> list[ReferenceTrial]:
        plans = [each.planned(dtype) for each in self._variants]
        self.not_tried |= {text: None for each in self._variants for text in each.not_tried}
        return list(chain(*plans)) if plans[0] else []

    def question(self, trial: ReferenceTrial) -> ReferenceQuestion:
        return trial.trials.question(trial)

    def axes(self, trial: ReferenceTrial) -> int:
        return len(trial.sizes)

    def smaller(self, trial: ReferenceTrial, axis: int) -> Iterator[ReferenceTrial]:
        name = list(trial.sizes)[axis]
        for size in sorted(self._job.sizes.get(name, SMALLER_SIZES)):
            if size < trial.sizes[name]:
                yield trial.trials.resized(trial, {**trial.sizes, name: size})

    def save(self, trial: ReferenceTrial, attempt: Attempt) -> Saved | None:
        if (output := self._job.output) is None:
            return None
        with Runtime(Settings.read({}), in_memory=True) as runtime:
            inputs, gots = write_failure(
                attempt, trial.view, output, self._job.force, self.title, runtime, self.warnings
            )
        return Saved(output, self.command(trial, attempt, inputs, gots) if attempt.wrong else "")

    def command(
        self, trial: ReferenceTrial, attempt: Attempt, inputs: dict[str, str], gots: dict[str, str]
    ) -> str:
        """That judges the saved outputs again."""
        job, binding = self._job, trial.trials.binding
        if job.spec is None:
            self.warnings["no command can load this reference: put it in FILE.py:FUNCTION"] = None
        words = ["check", job.spec or "FILE.py:FUNCTION"]
        names = {name: name for name in binding.by_position} | binding.names
        for theirs, ours in names.items():
            if ours in inputs:
                words += ["--input", f"{theirs}={inputs[ours]}"]
            else:
                words += ["--param", f"{theirs}={attempt.question.params[ours]!r}"]
        for name, ref in gots.items():
            words += ["--got", f"{name}={ref}"]
        flags = {"library": trial.trials.library, "precision": job.precision}
        return command_line(words, flags | job.tolerance._asdict())
