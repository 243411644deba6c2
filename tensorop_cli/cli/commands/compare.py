"""`compare`: two tensors, or two containers key by key."""

import os
from typing import Any

from typer.core import TyperOption

from tensorop_cli.check.tolerance import Tolerance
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
from tensorop_cli.core.params import Param, non_negative_number
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import MEMORY, THREADS, Settings
from tensorop_cli.jobs.job import CompareJob
from tensorop_cli.jobs.result import Result

_RENAME_HELP = "Pair GOT's key or group OLD with WANT's NEW; each * is carried over. Repeatable."
_TOLERANCES = (
    Param("rtol", non_negative_number, "NUMBER", "Allow this share of the wanted value."),
    Param("atol", non_negative_number, "NUMBER", "Allow this much error, on top of --rtol."),
    Param("ulps", non_negative_number, "NUMBER", "Allow this many steps of the coarser dtype."),
)


def tolerance_flags(panel: str) -> list[TyperOption]:
    return [option(param, panel) for param in _TOLERANCES]


def tolerance_of(given: Given) -> Tolerance:
    return Tolerance(*(param.value(given[param.name]) for param in _TOLERANCES))


def compare_job(given: Given) -> CompareJob:
    tolerance, picture = tolerance_of(given), given["plot"] and os.path.expanduser(given["plot"])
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
