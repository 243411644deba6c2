"""`batch`: many commands in one process."""

import shlex

from tensorop_cli.cli.command import Command, Given, Progress, Report, argument, make_parser
from tensorop_cli.engine.record import Record, new_record


def _run(given: Given, progress: Progress | None) -> Record:
    from tensorop_cli.cli.main import run

    with open(given["file"], encoding="utf-8-sig") as file:
        codes = [run(words) for line in file if (words := shlex.split(line, comments=True))]
    return new_record("batch", "mismatch" if any(codes) else "ok")


def _report(record: Record) -> Report:
    return ()


COMMAND = Command(
    make_parser(
        "batch",
        "Run many commands in one process, or on a cluster.",
        "jobs.txt",
        [argument("file", "FILE", "One command a line, as typed after tensorop.")],
    ),
    _run,
    _report,
)
