"""Trying every input on a kernel, then diagnosing and shrinking what failed."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Generic, NamedTuple, Protocol, TypeVar

from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_few, plural
from tensorop_cli.jobs.result import Described, Result, result
from tensorop_cli.verification.attempt import Attempt, Caller, Question, Unjudgeable
from tensorop_cli.verification.isolation import CRASHED, ForkUnusable
from tensorop_cli.verification.job import Finding, HuntJob, Saved, Tried, Verified
from tensorop_cli.verification.limits import TIMED_OUT, Clock

SMALLER_SIZES = sorted({2**power + step for power in range(1, 17) for step in (0, 1)})
"""To shrink an axis to. Faults begin at a power of two, or just past one."""
_MOST_DIAGNOSES_A_GROUP = 3
_MOST_ELEMENTS_DIAGNOSED, _MOST_DIAGNOSES = 1 << 17, 16
"""In shrinking one failure."""
_MOST_CRASHES = 3
"""After each, the kernel's process takes seconds to start again."""
_MOST_ELEMENTS_KEPT = 1 << 23
"""Of the rehearsal's inputs, which then need not be made again."""
_MOST_NAMED = 4


class AnyTrial(Protocol):
    """The description of one input. `name` is unique within a plan, and stays as it shrinks."""

    @property
    def name(self) -> str: ...
    @property
    def group(self) -> str: ...
    @property
    def detail(self) -> str: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def elements(self) -> int:
        """Of its largest tensor."""


_Trial = TypeVar("_Trial", bound=AnyTrial)


class Specification(Protocol[_Trial]):
    """What a kernel is meant to compute, and the inputs to try it on."""

    title: str
    not_tried: dict[str, None]
    warnings: dict[str, None]

    def planned(self, dtype: DType) -> list[_Trial]:
        """The first is the plain input, which should fit `max_elements` and cannot be declined."""

    def question(self, trial: _Trial) -> Question:
        """It may raise Unjudgeable."""

    def axes(self, trial: _Trial) -> int:
        """How many sizes it has that may shrink."""

    def smaller(self, trial: _Trial, axis: int) -> Iterator[_Trial]:
        """The smallest first."""

    def save(self, trial: _Trial, attempt: Attempt) -> Saved | None:
        """The first fault's input, if that was asked for."""


class _Failure(NamedTuple, Generic[_Trial]):
    trial: _Trial
    attempt: Attempt

    @property
    def causes(self) -> list[Cause]:
        return list(self.attempt.causes)

    @property
    def ids(self) -> list[tuple[object, ...]]:
        return [(self.attempt.fault, each.id, each.stage, each.source) for each in self.causes]

    @property
    def is_certain(self) -> bool:
        return self.causes[0].id != UNKNOWN and not self.causes[0].tie

    def finding(self) -> Finding:
        question = self.attempt.question
        layouts = {name: each.layout for name, each in question.call.tensors.items()}
        inputs = {n: Described(n, each, not each.contiguous) for n, each in layouts.items()}
        params = {name: _plain(each) for name, each in question.params.items()}
        return Finding(
            self.trial.name, self.causes, inputs, params, self.attempt.checks, question.sizes
        )


def run_hunt(
    job: HuntJob, specification: Specification[_Trial], caller: Caller, progress: Progress | None
) -> Result[Verified]:
    start, hunt = perf_counter(), _Hunt(job, specification, caller)
    tried = hunt.try_all(progress or (lambda done, total: None))
    if not tried:
        raise InputError(f"no input could be judged: {next(iter(hunt.left_out.values()))}")
    failures = hunt.shrunk_failures()
    if (crash := caller.finish()) and not failures:
        failures = [hunt.blame_last(crash)]
        tried[-1] = tried[-1]._replace(outcome="mismatch", reason=crash.id, evidence=crash.evidence)
    saved = specification.save(*failures[0]) if failures else None
    warnings = list(specification.warnings)
    if hunt.untried_for_time and not failures:
        warnings.append(f"the timeout left {plural(hunt.untried_for_time, 'input')} untried")
    outcomes = {each.outcome for each in tried}
    is_doubtful = "declined" in outcomes or bool(warnings)
    match = "ok" in outcomes and not failures and not (job.strict and is_doubtful)
    reasons, first = defaultdict(list), dict[str, str]()
    for name, reason in hunt.left_out.items():
        # Messages that differ only in their sizes give one reason.
        reasons[first.setdefault(re.sub(r"\d+", "", reason), reason)].append(name)
    not_tried = [f"{format_few(names, _MOST_NAMED)}: {why}" for why, names in reasons.items()]
    found = Verified(
        specification.title,
        job.framework,
        job.seed,
        job.strict,
        match,
        tried,
        [*specification.not_tried, *not_tried],
        hunt.left_out,
        [each.finding() for each in failures],
        saved,
        {"total_s": perf_counter() - start},
    )
    return result("verify", found, warnings, match)


class _Hunt(Generic[_Trial]):
    """A diagnosis is slow, so a failure is put under an earlier one that accounts for it."""

    def __init__(self, job: HuntJob, specification: Specification[_Trial], caller: Caller) -> None:
        self._job, self._specification, self._caller = job, specification, caller
        self._diagnosed: list[_Failure[_Trial]] = []
        self._passed: _Trial | None = None
        self._faults = Counter[str | None]()
        self._explained: dict[tuple[str, str, str | None], _Failure[_Trial]] = {}
        self._kept: dict[str, Question] = {}
        self.left_out: dict[str, str] = {}
        self.untried_for_time = 0
        plans = list(filter(None, map(specification.planned, job.dtypes)))
        self._plain = [plan[0] for plan in plans]
        self._planned = self._within_limits([trial for plan in plans for trial in plan])

    def try_all(self, progress: Progress) -> list[Tried]:
        rehearsed = len(self._planned) * self._caller.rehearses
        total = rehearsed + len(self._planned)
        if rehearsed:
            self._rehearse(lambda done: progress(done, total))
        self._clock = Clock(self._job.timeout)
        tried: list[Tried] = []
        for number, trial in enumerate(self._planned, rehearsed + 1):
            objection = tried and self._objection(trial)
            if objection and not self._caller.is_known_fatal(trial.name):
                self.left_out[trial.name] = objection
            else:
                try:
                    tried.append(self._tried(trial))
                except Unjudgeable as reason:
                    self.left_out[trial.name] = str(reason)
                except ForkUnusable:
                    self.left_out[trial.name] = "it is not safe to call the kernel again"
            progress(number, total)
        return tried

    def shrunk_failures(self) -> list[_Failure[_Trial]]:
        """One for each cause, the surest first."""
        chosen: list[_Failure[_Trial]] = []
        for each in sorted(
            self._diagnosed, key=lambda f: (not f.is_certain, f.causes[0].id == UNKNOWN)
        ):
            if not any(name in other.ids for other in chosen for name in each.ids):
                chosen.append(each)
        with suppress(ForkUnusable):
            has_time = not (self._clock.is_over or self._faults[TIMED_OUT])
            if chosen and has_time and not self._is_spoilt():
                return list(map(self._shrunk, chosen))
        return chosen

    def blame_last(self, cause: Cause) -> _Failure[_Trial]:
        last = [each for each in self._planned if each.name not in self.left_out][-1]
        return _Failure(last, Attempt(self._specification.question(last), misconduct=cause))

    def _within_limits(self, planned: Sequence[_Trial]) -> list[_Trial]:
        most = self._job.max_elements or max(each.elements for each in planned)
        if (least := max(each.elements for each in self._plain)) > most:
            problem = f"{most:,} leaves nothing to try, since the plain input has {least:,}"
            raise InputError(f"--max-elements: {problem}")
        large = f"over the limit of {plural(most, 'element')}"
        self.left_out |= {each.name: large for each in planned if each.elements > most}
        kept = [each for each in planned if each.elements <= most]
        if self._job.timeout:
            # So that the time goes on many small inputs, of every dtype, before a few large ones.
            kept.sort(key=lambda each: (each not in self._plain, self._size(each)))
        return kept

    def _size(self, trial: _Trial) -> int:
        """Below the plain input's, a call's time says little of the time for each element."""
        return max(trial.elements, self._plain[0].elements)

    def _rehearse(self, progress: Callable[[int], None]) -> None:
        clock, elements = Clock(self._job.timeout and self._job.timeout / 2), 0
        for number, trial in enumerate(self._planned):
            progress(number)
            if trial is self._planned[0] or not clock.objection(self._size(trial)):
                try:
                    question = self._specification.question(trial)
                except Unjudgeable:
                    continue
                elements += trial.elements
                if elements <= _MOST_ELEMENTS_KEPT:
                    self._kept[trial.name] = question
                if (seconds := self._caller.rehearse(trial.name, question.call)) is None:
                    return
                clock.note(self._size(trial), seconds)

    def _objection(self, trial: _Trial) -> str | None:
        if self._faults[TIMED_OUT]:
            return "the hunt stops after a hang"
        if self._faults[CRASHED] >= _MOST_CRASHES:
            return f"the hunt stops after {_MOST_CRASHES} crashes"
        objection = self._clock.objection(self._size(trial))
        self.untried_for_time += bool(objection)
        return objection

    def _attempt(self, trial: _Trial) -> Attempt | None:
        with suppress(Unjudgeable):
            return self._caller.attempt(trial.name, self._specification.question(trial))
        return None

    def _tried(self, trial: _Trial) -> Tried:
        start = perf_counter()
        question = self._kept.pop(trial.name, None) or self._specification.question(trial)
        attempt = self._caller.attempt(trial.name, question)
        self._clock.note(self._size(trial), attempt.seconds_a_call)
        self._faults[attempt.fault] += 1
        head = trial.name, trial.group, trial.detail, trial.dtype, trial.shape
        if attempt.declined and trial in self._plain:
            attempt = Attempt(attempt.question, misconduct=_plain_declined(attempt.declined))
        if attempt.declined:
            return Tried(*head, "declined", attempt.declined, None, perf_counter() - start)
        if not attempt.fault:
            self._passed = self._passed or trial
            return Tried(*head, "ok", None, None, perf_counter() - start)
        failure = self._accounted_for(trial, attempt)
        if failure is None:
            self._diagnosed.append(failure := _Failure(trial, attempt.diagnosed()))
        if failure.is_certain:
            self._explained[trial.group, trial.detail, attempt.fault] = failure
        cause = attempt.misconduct or failure.causes[0]
        return Tried(*head, "mismatch", cause.id, cause.evidence, perf_counter() - start)

    def _accounted_for(self, trial: _Trial, attempt: Attempt) -> _Failure[_Trial] | None:
        """By a fault that even the plainest input shows, or one like this input does."""
        earlier = [each for each in self._diagnosed if each.trial.dtype == trial.dtype]
        earlier = [each for each in earlier if each.attempt.fault == attempt.fault]
        if earlier and earlier[0].trial in self._plain and earlier[0].is_certain:
            return earlier[0]
        # Each probe is aimed at another fault.
        if trial.group == "probe":
            return None
        group = [each for each in earlier if each.trial.group == trial.group]
        if group and (group[-1].is_certain or len(group) == _MOST_DIAGNOSES_A_GROUP):
            return group[-1]
        return self._explained.get((trial.group, trial.detail, attempt.fault))

    def _is_spoilt(self) -> bool:
        """After an illegal access CUDA fails every call, so that any smaller input would do."""
        if self._passed is None or not any(each.attempt.misconduct for each in self._diagnosed):
            return False
        return (again := self._attempt(self._passed)) is None or again.fault is not None

    def _shrunk(self, failure: _Failure[_Trial]) -> _Failure[_Trial]:
        """Each axis in turn takes the least size that fails with the same causes."""
        diagnosed: list[int] = []
        for axis in range(self._specification.axes(failure.trial)):
            for trial in self._specification.smaller(failure.trial, axis):
                is_dear = failure.attempt.wrong and len(diagnosed) >= _MOST_DIAGNOSES
                if is_dear or sum(diagnosed) > _MOST_ELEMENTS_DIAGNOSED or self._clock.is_over:
                    return failure
                attempt = self._attempt(trial)
                if attempt is None or attempt.fault != failure.attempt.fault:
                    continue
                diagnosed.append(trial.elements)
                if (smaller := _Failure(trial, attempt.diagnosed())).ids == failure.ids:
                    failure = smaller
                    break
        return failure


def _plain(value: object) -> object:
    """A reference's keyword may be anything, and a record holds only what JSON does."""
    if isinstance(value, list | tuple) and not isinstance(value, DType):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | DType | None) else repr(value)


def _plain_declined(reason: str) -> Cause:
    fix = "take this input, or state the dtypes and sizes that the kernel is for"
    return Cause("raised", f"the kernel declined the plain input, with {reason}", fix)
