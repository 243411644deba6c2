"""`--check`: its flags, and its part of an op's report."""

from typer.core import TyperOption

from tensorop_cli.cli.command import Given, Progress, Report
from tensorop_cli.engine.record import Record
from tensorop_cli.engine.runner import Review


def check_flags() -> list[TyperOption]:
    return []


def review_of(given: Given, progress: Progress | None) -> Review | None:
    return None


def check_report(record: Record) -> Report:
    return ()
