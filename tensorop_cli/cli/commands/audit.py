"""`audit`: the first bad layer of a model."""

import os
from collections.abc import Iterator
from typing import Any

from tensorop_cli.auditing.job import Audited, AuditJob, layer_title
from tensorop_cli.cli.commands.ops import parse_step
from tensorop_cli.cli.junit import JUNIT, JunitCase, check_junit_path, write_junit
from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    split_pairs,
    switch,
)
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, float_dtype
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import MEMORY, THREADS, Settings
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import Step

_PRECISION = Param(
    "precision",
    float_dtype,
    "DTYPE",
    "What it computes in, if coarser than its tensors: TF32 is f16.",
)
_DUMPS = "Dumps that other code wrote"


def audit_job(given: Given) -> AuditJob:
    ops = []
    for pattern, text in split_pairs("--op", "PATTERN=OP", given["op"]).items():
        step = Step.read(*parse_step(text))
        if step.inputs:
            raise InputError(f"--op: {text!r} names a tensor", "Give its keys with --key.")
        ops.append((pattern, step))
    return AuditJob(
        given["trace"],
        given["against"],
        Settings.read(given),
        tuple(map(RenameRule.parse, given["rename"] or ())),
        split_pairs("--key", "ROLE=PATTERN", given["key"]),
        ops,
        _PRECISION.value(given["precision"]),
        bool(given["partial"]),
        given["plot"] and os.path.expanduser(given["plot"]),
        bool(given["force"]),
    )


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.auditing.run import run_audit

    if given["junit"] is not None:
        check_junit_path(given["junit"])
    done = run_audit(audit_job(given), progress)
    if given["junit"] is not None:
        warnings = done.warnings if given["strict"] else []
        write_junit(given["junit"], f"audit {given['trace']}", _junit_cases(done.found, warnings))
    return done


def _junit_cases(found: Audited, warnings: list[str]) -> Iterator[JunitCase]:
    for each in found.layers:
        name = layer_title(each.layer, each.call)
        if each.causes:
            evidence = "\n".join(cause.evidence for cause in each.causes)
            yield JunitCase(name, "failure", each.causes[0].id, evidence)
        else:
            yield JunitCase(name, "passed" if each.verdict == "ok" else "skipped", each.verdict)
    if warnings:
        yield JunitCase("warnings", "failure", warnings[0], "\n".join(warnings))


COMMAND = Command(
    make_parser(
        "audit",
        "Find the first bad layer of a model, and say what is wrong with it.",
        "port.h5 --against reference.h5",
        [
            argument("trace", "TRACE", "What capture wrote, or a file or folder of dumps."),
            flag("--against", "TRACE", "A run of the reference model on the same input."),
            flag(
                "--rename",
                "OLD=NEW",
                "Pair TRACE's layer OLD with NEW; each * is carried over. Repeatable.",
                many=True,
            ),
            option(_PRECISION),
            flag(
                "--key",
                "ROLE=PATTERN",
                "The keys of inputs, outputs or a side input: 'output={layer}.out'. Repeatable.",
                _DUMPS,
                many=True,
            ),
            flag(
                "--op",
                "PATTERN=OP",
                f"What layers compute: '*norm={next(iter(OPS))} --eps 1e-6'. Repeatable.",
                _DUMPS,
                many=True,
            ),
            switch("--partial", "TRACE is meant to stop before the reference does.", _DUMPS),
            flag("--plot", "FILE", "Draw the drift by layer into a .png, .svg or .pdf.", "Output"),
            switch("-f --force", "Replace a picture that exists.", "Output"),
            JUNIT,
            *report_switches("Output"),
            switch("--strict", "Exit 1 for a warning too.", "Output"),
            option(THREADS, "Running"),
            option(MEMORY, "Running"),
        ],
    ),
    _run,
)
