"""`inspect`: what a container holds, or how one tensor lies in its storage."""

from typing import Any

from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    make_parser,
    option,
    report_switches,
    strict_switch,
    switch,
)
from tensorop_cli.core.dtypes import HALVES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, float_dtype
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.settings import MEMORY, THREADS, Settings
from tensorop_cli.jobs.job import InspectJob
from tensorop_cli.jobs.result import Result

_REFS_HELP = (
    "A container (acts.h5), a group or pattern in it ('acts.h5:*/x'), a tensor "
    "('x.npy[::2]') or a layout ('f32[2,3]:(1,2)')."
)


def _half_dtype(given: object) -> DType:
    dtype = float_dtype(given)
    if dtype not in HALVES:
        raise InputError(f"{dtype} is not a half-precision dtype", "Use f16 or bf16.")
    return dtype


RISK = Param(
    "risk",
    _half_dtype,
    "DTYPE",
    "Say which tensors would overflow or lose their variance if normalised in f16 or bf16.",
)


def inspect_job(given: Given) -> InspectJob:
    settings = Settings.read(given)
    return InspectJob(
        list(given["refs"]), settings, bool(given["stats"]), RISK.value(given["risk"])
    )


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.jobs.inspect import run_inspect

    return run_inspect(inspect_job(given), progress)


COMMAND = Command(
    make_parser(
        "inspect",
        "List a container's tensors, or explain one tensor's layout.",
        "'acts.h5:*/x' --stats",
        [
            argument("refs", "REF...", _REFS_HELP, many=True),
            switch("--stats", "Read the values: range, mean, spread, NaN, infinity and zeros."),
            option(RISK),
            option(THREADS),
            option(MEMORY),
            *report_switches(),
            strict_switch(),
        ],
    ),
    _run,
)
