"""A command's result, as a test sees it."""

from collections.abc import Callable
from functools import cached_property
from io import StringIO
from typing import Any

from tensorop_cli.check.results import Cause
from tensorop_cli.cli.reports import report_of
from tensorop_cli.cli.terminal import print_report, printable
from tensorop_cli.core.records import Record, as_record
from tensorop_cli.jobs.result import Result


class CheckReport:
    """True on a match. Its text is the command's report."""

    def __init__(self, match: bool, result: Callable[[], Result[Any]]) -> None:
        """`result` is called at most once, when more than the verdict is asked for."""
        self.match, self._result = match, result

    @classmethod
    def of(cls, result: Result[Any]) -> "CheckReport":
        return cls(result.status == "ok", lambda: result)

    @cached_property
    def result(self) -> Result[Any]:
        return self._result()

    @property
    def causes(self) -> list[Cause]:
        """Of the first thing that is wrong, best first."""
        return [] if self.match else list(getattr(self.result.found, "causes", ()))

    @cached_property
    def record(self) -> Record:
        """What the command prints with --json."""
        record: Record = as_record(self.result)
        return record

    def assert_match(self) -> None:
        """Raises an AssertionError that opens with the cause, and whose `report` is this."""
        __tracebackhide__ = True
        if not self.match:
            # Layouts and the list of inputs that were tried come after what was found.
            parts = sorted(str(self).split("\n\n"), key=lambda part: "\ncause " not in part)
            error = AssertionError("\n\n".join([*self._reason(), *parts]))
            error.report = self  # type: ignore[attr-defined]
            raise error

    def _reason(self) -> list[str]:
        """One line, which is all that pytest's summary shows. Else the verdict has to serve."""
        if self.causes:
            cause = self.causes[0]
            place = f", at {cause.source}" if cause.source else ""
            return [printable(f"{cause.id}: {cause.evidence}{place}")]
        if getattr(self.result.found, "strict", False) and self.result.warnings:
            return [printable(f"under strict, a warning fails: {self.result.warnings[0]}")]
        return []

    def __bool__(self) -> bool:
        return self.match

    def __str__(self) -> str:
        text = StringIO()
        warnings = [f"warning: {printable(each)}" for each in self.result.warnings]
        print_report([*report_of(self.result), *warnings], text)
        return text.getvalue().rstrip("\n")

    def __repr__(self) -> str:
        causes = "".join(f" {each.id}" for each in self.causes)
        return f"<CheckReport: {'match' if self.match else 'MISMATCH'}{causes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (self.result,)
