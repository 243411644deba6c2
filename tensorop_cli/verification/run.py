"""`verify`: try every input, then diagnose, shrink and save what failed."""

from collections.abc import Iterator
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.probe_values import PLAIN
from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.result import Described, Result, result
from tensorop_cli.verification.attempt import Attempt, Caller
from tensorop_cli.verification.job import Finding, Tried, Verified, VerifyJob
from tensorop_cli.verification.kernel import BoundKernel
from tensorop_cli.verification.saving import check_output, save
from tensorop_cli.verification.trials import Trial, Trials

# Faults begin at a power of two, or just past one.
_SIZES = sorted({2**power + step for power in range(1, 17) for step in (0, 1)})
_MOST_DIAGNOSES_A_GROUP = 3
_MOST_ELEMENTS_DIAGNOSED = 1 << 17
"""In shrinking one failure."""


class _Failure(NamedTuple):
    trial: Trial
    attempt: Attempt

    @property
    def causes(self) -> list[Cause]:
        return list(self.attempt.causes)

    @property
    def ids(self) -> list[tuple[str, str | None]]:
        return [(each.id, each.stage) for each in self.causes]

    @property
    def is_certain(self) -> bool:
        return self.causes[0].id != UNKNOWN and not self.causes[0].tie

    def finding(self) -> Finding:
        inferred, tensors, _ = self.attempt.inputs
        inputs = {n: Described(n, t.layout, not t.layout.contiguous) for n, t in tensors.items()}
        return Finding(self.trial.name, self.causes, inputs, inferred.params, self.attempt.wrong)


def run_verify(job: VerifyJob, progress: Progress | None = None) -> Result[Verified]:
    start, kernel = perf_counter(), BoundKernel(job.kernel, job.op)
    with Runtime(job.settings, in_memory=True) as runtime, np.errstate(all="ignore"):
        check_output(job)
        caller, trials, planned = Caller(job, kernel), Trials(job, kernel, runtime), []
        for dtype in job.dtypes:
            caller.check_dtype(dtype)
            planned += trials.planned(dtype, caller.framework.has_views)
        hunt, tried = _Hunt(trials, caller), []
        for trial in planned:
            tried.append(hunt.tried(trial))
            if progress:
                progress(len(tried), len(planned))
        failures, warnings, saved = hunt.shrunk_failures(), list(caller.warnings), None
        if job.output and failures:
            saved = save(job, failures[0].trial, failures[0].attempt, runtime, warnings)
    declined = sum(each.outcome == "declined" for each in tried)
    match = not (failures or declined == len(tried) or (job.strict and (declined or warnings)))
    findings, timing = [each.finding() for each in failures], {"total_s": perf_counter() - start}
    head = job.op.name, job.framework, job.seed, job.strict, match
    found = Verified(*head, tried, list(trials.not_tried), findings, saved, timing)
    return result("verify", found, warnings, match)


class _Hunt:
    """A diagnosis is slow, so a failure is put under an earlier one that accounts for it."""

    def __init__(self, trials: Trials, caller: Caller) -> None:
        self._trials, self._caller = trials, caller
        self._diagnosed: list[_Failure] = []

    def tried(self, trial: Trial) -> Tried:
        start = perf_counter()
        attempt = self._caller.attempt(self._trials.inputs(trial))
        head = trial.name, trial.group, trial.detail, trial.dtype, trial.shape
        if attempt.declined:
            return Tried(*head, "declined", attempt.declined, perf_counter() - start)
        if not attempt.fault:
            return Tried(*head, "ok", None, perf_counter() - start)
        failure = self._accounted_for(trial, attempt)
        if failure is None:
            self._diagnosed.append(failure := self._diagnose(trial, attempt))
        return Tried(*head, "mismatch", failure.causes[0].id, perf_counter() - start)

    def shrunk_failures(self) -> list[_Failure]:
        """One for each cause, the surest first."""
        chosen: list[_Failure] = []
        for each in sorted(
            self._diagnosed, key=lambda f: (not f.is_certain, f.causes[0].id == UNKNOWN)
        ):
            if not any(name in other.ids for other in chosen for name in each.ids):
                chosen.append(each)
        return list(map(self._shrunk, chosen))

    def _accounted_for(self, trial: Trial, attempt: Attempt) -> _Failure | None:
        """By a fault that even the plainest input shows, or by one of the same group of inputs."""
        earlier = [each for each in self._diagnosed if each.trial.dtype == trial.dtype]
        earlier = [each for each in earlier if each.attempt.fault == attempt.fault]
        if earlier and earlier[0].trial.detail == PLAIN.name and earlier[0].is_certain:
            return earlier[0]
        # Each probe is aimed at another fault.
        group = [each for each in earlier if each.trial.group == trial.group != "probe"]
        if group and (group[-1].is_certain or len(group) == _MOST_DIAGNOSES_A_GROUP):
            return group[-1]
        return None

    def _diagnose(self, trial: Trial, attempt: Attempt) -> _Failure:
        return _Failure(trial, self._caller.diagnosed(attempt))

    def _shrunk(self, failure: _Failure) -> _Failure:
        """Each axis in turn takes the least size that fails with the same causes."""
        diagnosed = 0
        for axis in range(len(failure.trial.shape)):
            for trial in self._smaller(failure.trial, axis):
                if diagnosed > _MOST_ELEMENTS_DIAGNOSED:
                    return failure
                attempt = self._caller.attempt(self._trials.inputs(trial))
                if attempt.fault != failure.attempt.fault:
                    continue
                diagnosed += prod(trial.shape)
                if (smaller := self._diagnose(trial, attempt)).ids == failure.ids:
                    failure = smaller
                    break
        return failure

    def _smaller(self, trial: Trial, axis: int) -> Iterator[Trial]:
        before, (now, *after) = trial.shape[:axis], trial.shape[axis:]
        sizes = (size for size in _SIZES if size < now)
        return filter(
            self._trials.fits, (trial._replace(shape=(*before, n, *after)) for n in sizes)
        )
