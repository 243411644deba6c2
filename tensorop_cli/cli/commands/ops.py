"""The command of each op, made from its declaration, and `chain`."""

import shlex
from functools import cache, partial

from typer.core import TyperCommand, TyperOption

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.cli.commands.compare import tolerance_flags
from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    parse,
    report_switches,
    strict_switch,
    switch,
)
from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.params import Param, choice, flag_of, positive_integer
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.settings import SCHEDULER, SETTINGS, Settings
from tensorop_cli.formats.registry import COMPRESSIONS
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Result
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops import OPS, is_op
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE, Step

_X_HELP = (
    "A tensor (x.npy, acts.h5:block3/x, -) or a layout with no data ('f32[8,768]'). "
    "tensorop --help lists every form."
)
_IN_PLACE_HELP = (
    "Change an HDF5 file directly, with no copy. "
    "If the run is killed, everything in the file may be lost."
)
_CHECK_HELP = (
    "Judge someone else's output, and name the cause of a mismatch. References are as for -o. "
    "Repeatable. The tolerance is derived from the dtype and the data, unless these set it:"
)
_COMPRESS = choice("compress", COMPRESSIONS, "Compress the outputs.")
_REPEAT = Param(
    "repeat", positive_integer, "INT", "Hold the data in memory and time this many runs."
)


def op_command(op: Op) -> Command:
    flags = [*_step_flags(op), *_job_flags(format_list(op.outputs))]
    x = argument("x", op.main_input.upper(), _X_HELP)
    parser = make_parser(op.name, op.summary, op.example, [x, *flags], op.group)
    return Command(parser, partial(_run, op.name))


def op_job(command: str, given: Given) -> OpJob:
    """`command` is an op or `chain`."""
    job = OpJob(
        command,
        given["x"],
        (Step.read(OPS[command], given),) if command in OPS else tuple(_chain_steps(given)),
        Settings.read(given),
        outputs=tuple(given["output"] or ()),
        force=bool(given["force"]),
        in_place=bool(given["in_place"]),
        compress=_COMPRESS.value(given["compress"]),
        dry_run=bool(given["dry_run"]),
        repeat=_REPEAT.value(given["repeat"]),
        checks=tuple(given["check"] or ()),
        tolerance=Tolerance.read(given),
    )
    if job.tolerance.given and not job.checks:
        raise InputError("a tolerance was given, and nothing to check", "Add --check FILE.")
    if job.repeat and job.settings.scheduler is not None:
        raise InputError(
            "--repeat times a kernel in this machine's memory", "Leave out --scheduler."
        )
    return job


def _run(command: str, given: Given, progress: Progress | None) -> Result[OpRun]:
    job = op_job(command, given)
    if job.checks and job.dry_run:
        raise InputError("--check must read the values, and --dry-run reads none", "Leave one out.")
    return run_op(job, progress)


def _step_flags(op: Op) -> list[TyperOption]:
    sides = [
        flag(flag_of(side.name), "REF", side.help + " Required." * side.required)
        for side in op.inputs
    ]
    return [*sides, *map(option, (*op.params, LIKE, OUT_DTYPE))]


def _job_flags(outputs: str) -> list[TyperOption]:
    where = (
        f"Where to write {outputs}. y.npy or out.h5:ln/y takes the main output; out.h5 or "
        "out.h5:ln/ takes all; NAME=REF takes that one. Repeatable. Without it, nothing is written."
    )
    return [
        flag("-o --output", "[NAME=]REF", where, "Output", many=True),
        switch("-f --force", "Replace a tensor that exists.", "Output"),
        switch("--in-place", _IN_PLACE_HELP, "Output"),
        option(_COMPRESS, "Output"),
        *report_switches("Output"),
        strict_switch("Output"),
        flag("--check", "[NAME=]REF", _CHECK_HELP, "Checking", many=True),
        *tolerance_flags("Checking"),
        switch("--dry-run", "Read headers only; show the layouts and the plan.", "Running"),
        *(option(param, "Running") for param in (_REPEAT, *SETTINGS, SCHEDULER)),
    ]


def _chain_steps(given: Given) -> list[Step]:
    """The chain's --like serves every step that has none; its --out-dtype serves the last."""
    steps = []
    for number, text in enumerate(given["steps"], 1):
        try:
            op, own = parse_step(text)
            own["like"] = own["like"] or given["like"]
            if number == len(given["steps"]) and given["out_dtype"]:
                if own["out_dtype"]:
                    raise InputError("it has an --out-dtype, and so has the chain", "Keep one.")
                own["out_dtype"] = given["out_dtype"]
            steps.append(Step.read(op, own))
        except TensorOpError as error:
            raise type(error)(f"step {number} ({text}): {error.message}", error.hint) from None
    return steps


def parse_step(text: str) -> tuple[Op, Given]:
    try:
        name, *words = shlex.split(text) or [""]
    except ValueError as error:
        raise InputError(str(error).lower(), "Pair its quotes.") from None
    if not is_op(name):
        raise InputError(f"{name!r} is not an op", f"Start a step with {format_list(OPS, 'or')}.")
    try:
        return OPS[name], parse(_step_parser(name), words)
    except InputError as error:
        hint = "A step takes its op's own flags. Flags such as -o go after the last step."
        raise InputError(error.message, hint) from None


@cache
def _step_parser(name: str) -> TyperCommand:
    return TyperCommand(name, params=[*_step_flags(OPS[name])], add_help_option=False)


CHAIN = Command(
    make_parser(
        "chain",
        "Run ops one after another, and show the layout after each.",
        "x.npy 'permute --dims 1,0' 'norm --p 1' -o y.npy",
        [
            argument("x", "X", _X_HELP),
            argument("steps", "STEP...", "An op with its flags, in quotes.", many=True),
            option(LIKE),
            option(OUT_DTYPE),
            *_job_flags("the last step's outputs"),
        ],
    ),
    partial(_run, "chain"),
)
