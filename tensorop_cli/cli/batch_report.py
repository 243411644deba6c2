"""What a batch prints as its jobs finish, and its summary."""

import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TextIO

from tensorop_cli.cli.command import Given, Report
from tensorop_cli.cli.commands import load_command
from tensorop_cli.cli.terminal import (
    console_for,
    print_json,
    print_message,
    print_report,
    wrapped,
)
from tensorop_cli.core.text import format_list, format_seconds, plural
from tensorop_cli.engine.record import Record, exit_code, new_record

_MAX_LISTED = 20
_OUTCOMES = {
    "ok": "ok",
    "done": "already done",
    "mismatch": "mismatched",
    "error": "failed",
    "input_failed": "skipped",
    "not_checked": "partly checked",
}


class Tally(ExitStack):
    """`total` is None where the lines come from a pipe."""

    def __init__(self, total: int | None, given: Given, shows_progress: bool) -> None:
        super().__init__()
        self.exit_code = 0
        self._total, self._given = total, given
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}
        self._mentioned: Counter[str] = Counter()
        self._bar: Any = None
        # Records that go to the terminal show the progress themselves.
        if shows_progress and not (given["json"] and sys.stdout.isatty()):
            self._start_bar()

    def finished(self, record: Record, given: Mapping[str, object]) -> None:
        """`given` has the line's own --json and --quiet."""
        outcome = record["skip"]["reason"] if "skip" in record else record["status"]
        self._counts[outcome] += 1
        self.exit_code = max(self.exit_code, exit_code(record))
        place = f"line {record['line']}"
        for warning in record.get("warnings", ()):
            self.warn(f"{place}: {warning}")
        if outcome == "error":
            print_message(
                "error", f"{place}: {record['error']['message']}", record["error"]["hint"]
            )
        elif outcome in ("input_failed", "not_checked"):
            self._mention("skipped", f"{place}: {record['skip']['message']}")
        if outcome not in ("ok", "done") and self._counts[outcome] <= _MAX_LISTED:
            self._lines.setdefault(outcome, []).append(record["line"])
        if self._given["json"] or given.get("json"):
            print_json(record, self._output())
        elif _is_worth_reading(record) and not (self._given["quiet"] or given.get("quiet")):
            report = load_command(record["command"]).report(record)
            print_report([f"{place}: {record['command']}", *report, ""], self._output())
        self._show_progress()

    def warn(self, message: str) -> None:
        self._mention("warning", message)

    def summary(self, stopped: bool, seconds: float) -> Record:
        return new_record("batch") | {
            "exit_code": self.exit_code,
            "counts": dict(self._counts),
            "lines": self._lines,
            "not_run": None if self._total is None else self._total - self._counts.total(),
            "stopped": stopped,
            "dry_run": bool(self._given["dry_run"]),
            "total_s": seconds,
        }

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


def batch_report(record: Record) -> Report:
    width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    counts, jobs = record["counts"], sum(record["counts"].values())
    for outcome, lines in record["lines"].items():
        more = counts[outcome] - len(lines)
        listed = format_list([*lines, f"{more:,} more"] if more else lines)
        text = f"{_OUTCOMES[outcome]}: {'line' if len(lines) == 1 else 'lines'} {listed}"
        yield wrapped(text, width, later="  ") if width else text
    parts = [f"{counts[name]:,} {text}" for name, text in _OUTCOMES.items() if name in counts]
    verb = "checked in" if record["dry_run"] else "in"
    summary = f"{plural(jobs, 'job')} {verb} {format_seconds(record['total_s'])}"
    yield f"{summary}: {', '.join(parts)}" if parts else summary
    if record["stopped"] and record["not_run"] != 0:
        rest = "the rest" if record["not_run"] is None else plural(record["not_run"], "job")
        yield f"--fail-fast left {rest} unrun"


def _is_worth_reading(record: Record) -> bool:
    listing = record["command"] == "inspect" and "tensors" in record
    return listing or record["status"] == "mismatch"
