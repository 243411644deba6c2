"""One input given to a kernel, twice, and what came of it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

import numpy as np

from tensorop_cli.check.results import Cause
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import plural
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.verification.calling import Called, KernelCall, LoadedKernel, count_differences
from tensorop_cli.verification.in_process import ThisProcess
from tensorop_cli.verification.isolation import (
    CRASHED,
    ForkedProcess,
    ForkUnusable,
    KernelProcess,
    NewProcess,
)
from tensorop_cli.verification.job import HuntJob
from tensorop_cli.verification.limits import TIMED_OUT


class Unjudgeable(Exception):
    """An input has no right answer, so it is left out. The text says why."""


class Question(Protocol):
    """One input, and how to judge a kernel's outputs on it."""

    @property
    def call(self) -> KernelCall: ...

    @property
    def params(self) -> Mapping[str, object]:
        """For the report."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """Of the axes that have names."""

    def accepted(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """As they are to be judged. An InputError is the cause `wrong-return`."""

    def wrong(self, outputs: Mapping[str, Tensor]) -> Sequence[str]:
        """It may raise Unjudgeable."""

    def diagnosed(
        self, outputs: Mapping[str, Tensor], wrong: Collection[str]
    ) -> Mapping[str, Checked]:
        """The wrong ones with their causes, which is slow."""


class Attempt(NamedTuple):
    """At most one of `declined`, `misconduct` and `wrong` is set."""

    question: Question
    outputs: Mapping[str, Tensor] = {}
    declined: str | None = None
    misconduct: Cause | None = None
    """A fault that is not in the values."""
    wrong: Sequence[str] = ()
    seconds_a_call: float = 0.0
    is_finite: bool = True
    """Whether the wrong outputs are."""
    checks: Mapping[str, Checked] = {}
    """Of the wrong outputs, once they are diagnosed."""

    @property
    def causes(self) -> Sequence[Cause]:
        return [self.misconduct] if self.misconduct else next(iter(self.checks.values()))[1].causes

    @property
    def fault(self) -> str | None:
        """Equal for attempts that failed in the same way."""
        if self.misconduct:
            return f"{self.misconduct.id} {self.misconduct.figures.get('exception', '')}".strip()
        if not self.wrong:
            return None
        return "values" if self.is_finite else "values that are not finite"

    def diagnosed(self) -> "Attempt":
        """With the causes of its wrong outputs."""
        checks = self.question.diagnosed(self.outputs, self.wrong) if self.wrong else {}
        return self._replace(checks=checks)


class Caller(ExitStack):
    """Chooses the process in which the kernel runs.

    One that is given by name has a new process. A function must run in this one, where its
    closures, thread pools and devices work. So it is first rehearsed in a fork, where that is
    safe, and if it crashes or hangs there it is never called here.
    """

    def __init__(self, job: HuntJob) -> None:
        super().__init__()
        self._job = job
        self._fork: ForkedProcess | None = None
        self._fatal: dict[str, Called] = {}
        self._process: KernelProcess | ThisProcess

    def __enter__(self) -> "Caller":
        with ExitStack() as stack:
            if isinstance(self._job.kernel, str):
                self._process = process = NewProcess(self._job)
                stack.callback(process.close)
                self.signature = process.load()
            else:
                kernel = LoadedKernel(self._job)
                self.signature = kernel.signature
                self._process = stack.enter_context(ThisProcess(kernel, self._job.timeout))
                if self._job.isolate and ForkedProcess.suits(self._job):
                    self._fork = ForkedProcess(self._job, kernel)
                    stack.callback(self._fork.close)
            self.push(stack.pop_all())
        return self

    @property
    def rehearses(self) -> bool:
        return self._fork is not None

    def rehearse(self, name: str, call: KernelCall) -> float | None:
        """The seconds that a call took, or None if no more are to be rehearsed."""
        assert self._fork is not None
        with suppress(ForkUnusable):
            calls = _twice(self._fork, name, call)
            if not (fault := calls[-1].fault) or fault.id not in (CRASHED, TIMED_OUT):
                return min(each.seconds for each in calls)
            # A crash may not happen again, and must be reported all the same.
            self._process, self._fatal[name] = self._fork, calls[-1]
        return None

    def finish(self) -> Cause | None:
        """Ends the kernel's own process, and gives the crash if that was one."""
        return self._process.finish() if isinstance(self._process, NewProcess) else None

    def is_known_fatal(self, name: str) -> bool:
        return name in self._fatal

    def attempt(self, name: str, question: Question) -> Attempt:
        """Raises Unjudgeable; and ForkUnusable, but only once a crash or a hang is found."""
        known = self._fatal.pop(name, None)
        calls = [known] if known else _twice(self._process, name, question.call)
        first, last = calls[0], calls[-1]
        if not last.outputs:
            return Attempt(question, declined=last.declined, misconduct=last.fault)
        try:
            outputs = question.accepted(first.outputs)
        except InputError as error:
            cause = Cause("wrong-return", error.message, error.hint or "")
            return Attempt(question, misconduct=cause)
        misconduct = first.fault or last.fault or _unrepeatable(first.outputs, last.outputs)
        try:
            wrong = question.wrong(outputs)
        except Unjudgeable:
            if not misconduct:
                raise
            wrong = ()
        seconds = min(first.seconds, last.seconds)
        is_finite = all(_is_finite(outputs[name]) for name in wrong)
        misconduct = None if wrong else misconduct
        return Attempt(question, outputs, None, misconduct, wrong, seconds, is_finite)


def _is_finite(tensor: Tensor) -> bool:
    dtype = tensor.layout.dtype
    return not dtype.is_float or bool(np.isfinite(dtype.widened(tensor.load())).all())


def _twice(process: KernelProcess | ThisProcess, name: str, call: KernelCall) -> list[Called]:
    first = process.call(name, call)
    return [first, process.call(name, call)] if first.outputs else [first]


def _unrepeatable(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Cause | None:
    for name, tensor in first.items():
        count = tensor.layout.size
        if name in second and second[name].layout == tensor.layout:
            count = count_differences(tensor.load(), second[name].load())
        if count:
            return Cause(
                "not-repeatable",
                f"two calls on the same input differ in {plural(count, 'element')} of {name}",
                "look for memory that is never written, a race, atomics, or state between calls",
            )
    return None
