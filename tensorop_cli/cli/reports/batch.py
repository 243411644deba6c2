"""What a batch prints as its jobs finish, and its summary."""

import io
import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple, TextIO

from tensorop_cli.batch.tasks import HeadersRead, Printing, skip_reason
from tensorop_cli.cli.junit import JunitCase, write_junit
from tensorop_cli.cli.parsing import Given
from tensorop_cli.cli.reports import report_of
from tensorop_cli.cli.terminal import (
    Report,
    console_for,
    print_json,
    print_message,
    print_report,
    printable,
    wrapped,
)
from tensorop_cli.core.packed import PackedList
from tensorop_cli.core.text import format_list, format_seconds, plural
from tensorop_cli.jobs.inspect import Inspected
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Failure, Result, result

_MAX_LISTED = 20
_OUTCOMES = {
    "ok": "ok",
    "done": "already done",
    "mismatch": "mismatched",
    "error": "failed",
    "input_failed": "skipped",
    "not_checked": "partly checked",
}


class BatchSummary(NamedTuple):
    exit_code: int
    counts: Mapping[str, int]
    lines: Mapping[str, list[str]]
    """The first few with each outcome that is not good, each with its tensor."""
    checks: int
    not_shown: Mapping[str, int]
    """For each cause, in how many of the checks the input could not show it."""
    not_run: int | None
    stopped: bool
    dry_run: bool
    total_s: float


class BatchPrinter(ExitStack):
    """`total` is None where the lines come from a pipe."""

    def __init__(self, total: int | None, given: Given, shows_progress: bool) -> None:
        super().__init__()
        self.exit_code = 0
        self._total, self._given = total, given
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, list[str]] = {}
        self._checks, self._not_shown = 0, Counter[str]()
        self._cases = PackedList[JunitCase]()
        self._own_warnings = 0
        self._mentioned: Counter[str] = Counter()
        self._bar: Any = None
        # Records that go to the terminal show the progress themselves.
        if shows_progress and not (given["json"] and sys.stdout.isatty()):
            self._start_bar()

    def finished(self, line: int, result: Result[Any], printing: Printing) -> None:
        outcome, found, place = skip_reason(result) or result.status, result.found, f"line {line}"
        self._counts[outcome] += 1
        self.exit_code = max(self.exit_code, result.exit_code)
        for warning in result.warnings:
            self._mention("warning", f"{place}: {warning}")
        if isinstance(found, Failure):
            print_message("error", f"{place}: {found.message}", found.hint)
        elif outcome in ("input_failed", "not_checked"):
            self._mention("skipped", f"{place}: {found.message}")
        if outcome not in ("ok", "done") and self._counts[outcome] <= _MAX_LISTED:
            names = ", ".join(_tensors_at_fault(result, printing.subject))
            self._lines.setdefault(outcome, []).append(f"{line} ({names})" if names else str(line))
        if isinstance(found, OpRun) and found.checks:
            self._checks += 1
            self._not_shown.update(found.not_shown)
        if self._given["junit"]:
            self._cases.append(_junit_case(line, result, printing.subject))
        worth_reading = outcome == "mismatch" or isinstance(found, Inspected)
        if self._given["json"] or printing.json:
            print_json(result.fields() | {"line": line}, self._output())
        elif worth_reading and not (self._given["quiet"] or printing.quiet):
            print_report([f"{place}: {result.command}", *report_of(result), ""], self._output())
        self._show_progress()

    def warn(self, message: str) -> None:
        self._own_warnings += 1
        self._mention("warning", message)

    def conclude(self, suite: str) -> None:
        """Applies --strict to the batch as a whole, and writes --junit."""
        faults = {
            "a batch with no jobs": not self._counts,
            plural(self._own_warnings, "warning"): self._own_warnings,
            "lines that were only partly checked": self._counts["not_checked"],
        }
        if self._given["strict"] and any(faults.values()):
            message = f"--strict fails on {format_list(each for each in faults if faults[each])}"
            print_message("warning", message)
            self._cases.append(JunitCase("the batch", "failure", message))
            self.exit_code = max(self.exit_code, 1)
        if self._given["junit"]:
            write_junit(self._given["junit"], suite, self._cases)

    def summary(self, stopped: bool, seconds: float) -> Result[BatchSummary]:
        left = None if self._total is None else self._total - self._counts.total()
        dry_run = bool(self._given["dry_run"])
        found = BatchSummary(
            *(self.exit_code, self._counts, self._lines, self._checks, self._not_shown),
            *(left, stopped, dry_run, seconds),
        )
        return result("batch", found, ())

    def _mention(self, label: str, message: str) -> None:
        self._mentioned[label] += 1
        if self._mentioned[label] <= _MAX_LISTED:
            print_message(label, message)
        elif self._mentioned[label] == _MAX_LISTED + 1:
            print_message(label, "more of these follow, which only --json lists")

    def _output(self) -> TextIO:
        # While the bar is up, Rich prints what goes to standard error above it.
        return sys.stderr if self._bar is not None and sys.stdout.isatty() else sys.stdout

    def _start_bar(self) -> None:
        from rich import progress

        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("jobs{task.description}"),
            progress.TimeRemainingColumn(),
        )
        console = console_for(sys.stderr)
        bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar = self.enter_context(bar)
        self._task = bar.add_task("", total=self._total)

    def _show_progress(self) -> None:
        if self._bar is not None:
            bad = self._counts["error"] + self._counts["mismatch"]
            note = f", {bad:,} failed" if bad else ""
            self._bar.update(self._task, completed=self._counts.total(), description=note)


def _tensors_at_fault(result: Result[Any], subject: str) -> list[str]:
    """The job's first input, with the first dump or key that does not match."""
    found = result.found
    if isinstance(found, OpRun):
        wrong = (each.got.ref for each in found.checks.values() if not each.verdict.match)
        return [subject, *(f"dump {ref}" for ref in islice(wrong, 1))]
    if result.command == "compare" and hasattr(found, "tensors"):
        keys = (each.key for each in found.tensors if each.key and not each.match)
        return [subject, *(f"key {key}" for key in islice(keys, 1))]
    return [subject] if subject else []


def _junit_case(line: int, result: Result[Any], subject: str) -> JunitCase:
    found, name = result.found, " ".join(filter(None, (f"line {line}:", result.command, subject)))
    seconds = getattr(found, "total_s", getattr(found, "timing", {}).get("total_s", 0.0))
    if isinstance(found, Failure):
        return JunitCase(name, "error", found.message, found.hint or "")
    if result.status == "skipped":
        return JunitCase(name, "skipped", found.message)
    if result.status == "ok":
        return JunitCase(name, "passed", seconds=seconds)
    report = io.StringIO()
    print_report([] if isinstance(found, HeadersRead) else report_of(result), report)
    details = report.getvalue() + "".join(f"warning: {each}\n" for each in result.warnings)
    verdicts = [each for each in details.splitlines() if each.startswith(("MISMATCH", "cause"))]
    message = "; ".join(" ".join(each.split()) for each in verdicts[:2]) or result.warnings[-1]
    return JunitCase(name, "failure", message, details, seconds)


def report(found: BatchSummary) -> Report:
    width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    counts, jobs = found.counts, sum(found.counts.values())
    for outcome, lines in found.lines.items():
        more = counts[outcome] - len(lines)
        listed = format_list([*lines, f"{more:,} more"] if more else lines)
        text = f"{_OUTCOMES[outcome]}: {'line' if len(lines) == 1 else 'lines'} {printable(listed)}"
        yield wrapped(text, width, later="  ") if width else text
    causes: dict[int, list[str]] = {}
    for cause, count in found.not_shown.items():
        causes.setdefault(count, []).append(cause)
    for count, names in sorted(causes.items(), reverse=True):
        inputs = f"the input of {count:,} of {plural(found.checks, 'check')}"
        text = f"not shown by {inputs}: {', '.join(names)} (see: tensorop probe)"
        yield wrapped(text, width, later="  ") if width else text
    parts = [f"{counts[name]:,} {text}" for name, text in _OUTCOMES.items() if name in counts]
    verb = "checked in" if found.dry_run else "in"
    summary = f"{plural(jobs, 'job')} {verb} {format_seconds(found.total_s)}"
    yield f"{summary}: {', '.join(parts)}" if parts else summary
    if found.stopped and found.not_run != 0:
        rest = "the rest" if found.not_run is None else plural(found.not_run, "job")
        yield f"--fail-fast left {rest} unrun"
