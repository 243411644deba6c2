"""`compare`: two tensors, or two containers key by key."""

import os
from typing import Any

from typer.core import TyperOption

from tensorop_cli.check.tolerance import TOLERANCES, Tolerance
from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    strict_switch,
    switch,
)
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import MEMORY, THREADS, Settings
from tensorop_cli.jobs.job import CompareJob
from tensorop_cli.jobs.result import Result

_RENAME_HELP = "Pair GOT's key or group OLD with WANT's NEW; each * is carried over. Repeatable."


def tolerance_flags(panel: str) -> list[TyperOption]:
    return [option(param, panel) for param in TOLERANCES]


def compare_job(given: Given) -> CompareJob:
    tolerance, picture = Tolerance.read(given), given["plot"] and os.path.expanduser(given["plot"])
    settings, renames = Settings.read(given), tuple(map(RenameRule.parse, given["rename"] or ()))
    return CompareJob(
        given["got"], given["want"], settings, tolerance, picture, bool(given["force"]), renames
    )


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.jobs.compare import run_compare

    return run_compare(compare_job(given), progress)


COMMAND = Command(
    make_parser(
        "compare",
        "Compare two tensors, or two containers key by key.",
        "device.npy reference.npy --ulps 2",
        [
            argument("got", "GOT", "The tensor, container or group to judge."),
            argument("want", "WANT", "What it should hold."),
            flag("--rename", "OLD=NEW", _RENAME_HELP, many=True),
            *tolerance_flags("Tolerance (default: assert_close's, tighter for small values)"),
            flag("--plot", "FILE", "Draw the error map into a .png, .svg or .pdf.", "Output"),
            switch("-f --force", "Replace a picture that exists.", "Output"),
            *report_switches("Output"),
            strict_switch("Output"),
            option(THREADS, "Running"),
            option(MEMORY, "Running"),
        ],
    ),
    _run,
)
