"""`batch`: many commands in one process, in several, or on a cluster."""

import os
from functools import partial
from time import perf_counter
from typing import Any

from typer import Exit

from tensorop_cli.cli.junit import JUNIT, check_junit_path
from tensorop_cli.cli.parsing import Command, Given, argument, flag, make_parser, option, switch
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.settings import MEMORY, MIN_MEMORY, SCHEDULER, THREADS, Settings
from tensorop_cli.jobs.result import Result

_JOBS = THREADS._replace(
    name="jobs", help="Lines to run at once. Default: 1, or all that a cluster takes."
)
_THREADS = THREADS._replace(help="The cores that the jobs share. Default: those allowed.")
_MEMORY = MEMORY._replace(help="The budget for buffers that the jobs share. Default: 256MiB.")
_JOURNAL_HELP = "Where finished jobs are noted for --resume. Default: .tensorop-FILE.journal."


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.batch.lines import BatchFile
    from tensorop_cli.batch.run import Batch, run_batch
    from tensorop_cli.cli.commands.batch_lines import parse_line
    from tensorop_cli.cli.reports.batch import BatchPrinter

    start, settings = perf_counter(), Settings.read(given)
    if given["journal"] == "":
        raise InputError("--journal names no file")
    jobs, defaults = _shares(_JOBS.value(given["jobs"]), settings)
    defaults |= {"dry_run": given["dry_run"], "strict": given["strict"]}
    if given["junit"] is not None:
        check_junit_path(given["junit"])
    with BatchFile(given["file"]) as file:
        name = "stdin" if file.is_pipe or given["file"] == "-" else os.path.basename(given["file"])
        batch = Batch(
            partial(parse_line, defaults=defaults, on_a_cluster=settings.scheduler is not None),
            given["journal"] or f".tensorop-{name}.journal",
            jobs,
            settings.scheduler,
            resume=bool(given["resume"]),
            fail_fast=bool(given["fail_fast"]),
            dry_run=bool(given["dry_run"]),
            needs_journal=bool(given["resume"] or given["journal"]),
        )
        # Reading a file through first also refuses one that is not text before any line runs.
        total = None if file.is_pipe else sum(1 for _ in file.lines())
        with BatchPrinter(total, given, shows_progress=progress is not None) as printer:
            stopped = run_batch(batch, file, printer)
            printer.conclude(file.name)
    if given["json"]:
        raise Exit(printer.exit_code)
    return printer.summary(stopped, perf_counter() - start)


def _shares(jobs: int | None, settings: Settings) -> tuple[int | None, dict[str, object]]:
    """How many jobs run at once, and the flags that give each its share of the machine."""
    if settings.scheduler not in (None, "local"):
        return jobs, {"threads": "1", "memory": str(settings.memory)}
    jobs = jobs or (settings.threads if settings.scheduler else 1)
    threads, memory = max(1, settings.threads // jobs), max(MIN_MEMORY, settings.memory // jobs)
    return jobs, {"threads": str(threads), "memory": str(memory)}


COMMAND = Command(
    make_parser(
        "batch",
        "Run many commands, one a line, here or on a cluster.",
        "jobs.txt --jobs 4 --resume",
        [
            argument(
                "file",
                "FILE",
                "One op, chain, compare or inspect a line, as typed after tensorop; "
                "- is standard input.",
            ),
            flag("-j --jobs", "INT", _JOBS.help),
            switch("--resume", "Skip the jobs that an earlier run finished, if nothing changed."),
            flag("--journal", "PATH", _JOURNAL_HELP),
            switch("--fail-fast", "Stop at the first error or mismatch."),
            switch("--dry-run", "Check the lines and their files; compute and write nothing."),
            *map(option, (_THREADS, _MEMORY, SCHEDULER)),
            switch("--json", "Print one JSON record a job, in the order of the lines."),
            switch("-q --quiet", "Print only errors and warnings."),
            switch("--strict", "Exit 1 for any warning or note of a job, or if there is no job."),
            JUNIT,
        ],
    ),
    _run,
)
