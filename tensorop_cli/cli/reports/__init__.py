"""Each command's report, drawn from its result alone."""

from importlib import import_module
from typing import Any

from tensorop_cli.cli.terminal import Report
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Result


def report_of(result: Result[Any]) -> Report:
    """From the module of the command's name. It is imported late, since Rich is slow to load."""
    name = "job" if isinstance(result.found, OpRun) else result.command
    report: Report = import_module(f"{__name__}.{name}").report(result.found)
    return report
