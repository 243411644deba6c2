"""`audit`: the bad layers of a model."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

from tensorop_cli.auditing.job import PRECISION, Audited, AuditJob, layer_title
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
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import MEMORY, THREADS, Settings
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import Step

_DUMPS = "Dumps that other code wrote"


def layer_ops(texts: Sequence[str] | None) -> list[tuple[str, Step]]:
    ops = []
    for pattern, text in split_pairs("--op", "PATTERN=OP", texts).items():
        step = Step.read(*parse_step(text))
        if step.inputs:
            raise InputError(f"--op: {text!r} names a tensor", "Give its keys with --key.")
        ops.append((pattern, step))
    return ops


def _job(given: Given) -> AuditJob:
    return AuditJob(
        given["trace"],
        given["against"],
        Settings.read(given),
        tuple(map(RenameRule.parse, given["rename"] or ())),
        split_pairs("--key", "ROLE=PATTERN", given["key"]),
        layer_ops(given["op"]),
        PRECISION.value(given["precision"]),
        bool(given["partial"]),
        given["plot"] and os.path.expanduser(given["plot"]),
        bool(given["force"]),
        model=_model(given["against"] or ""),
        input_refs=split_pairs("--input", "NAME=REF", given["input"]),
        weights=given["weights"],
    )


def _model(against: str) -> Any:
    """None unless it names a function, as a path such as `dumps.h5:group` does not."""
    place, _, name = against.rpartition(":")
    is_module = re.fullmatch(r"[\w.]+", place) and not os.path.exists(place)
    if not (place.endswith(".py") or is_module) or os.path.exists(against):
        return None
    from tensorop_cli.verification.kernel import described, load_kernel

    # What it prints must not mix with the record.
    with redirect_stdout(sys.stderr):
        found = load_kernel(against)[0]
        try:
            model = found if hasattr(found, "named_modules") else found()
        except Exception as error:
            raise InputError(f"{name} raised {described(error)}") from None
    if not hasattr(model, "named_modules"):
        raise InputError(f"{name} returns a {type(model).__name__}, not a torch.nn.Module")
    return model


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.auditing.run import run_audit

    if given["junit"] is not None:
        check_junit_path(given["junit"])
    done = run_audit(_job(given), progress)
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
        "Find the bad layers of a ported model, and say what is wrong with each.",
        "port.h5 --against model.py:load",
        [
            argument("trace", "TRACE", "What capture wrote, or a file or folder of dumps."),
            flag(
                "--against",
                "MODEL",
                "FILE.py:FUNCTION that returns the reference model, or a trace of its run.",
            ),
            flag(
                "--input",
                "NAME=REF",
                "An argument of the model, unless TRACE holds them. Repeatable.",
                many=True,
            ),
            flag("--weights", "REF", "The port's own weights, as in port.gguf."),
            flag(
                "--rename",
                "OLD=NEW",
                "Pair TRACE's layer OLD with NEW; each * is carried over. Repeatable.",
                many=True,
            ),
            option(PRECISION),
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
