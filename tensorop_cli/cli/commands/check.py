"""`check`: a kernel's outputs against a reference function, on files."""

import ast
from typing import Any

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.cli.commands.compare import tolerance_flags
from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    split_pairs,
    strict_switch,
)
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.reference.params import LIBRARY, PRECISION

PARAM = flag(
    "--param",
    "NAME=VALUE",
    "An argument that is no tensor, as in causal=True. Repeatable.",
    many=True,
)


def params_of(given: Given) -> dict[str, Any]:
    """Each value is a Python literal, or else text."""
    found: dict[str, Any] = {}
    for name, text in split_pairs("--param", "NAME=VALUE", given["param"]).items():
        try:
            found[name] = ast.literal_eval(
                {"true": "True", "false": "False", "none": "None"}.get(text.lower(), text)
            )
        except (ValueError, SyntaxError):
            found[name] = float(text) if text.lstrip("-") == "inf" else text
    return found


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.verification.files import check_files

    if (name := given["reference"]) in OPS:
        raise InputError(
            f"{name} is an op, and check takes a function", f"Use: tensorop {name} X --check REF"
        )
    if not given["got"]:
        raise InputError("check needs --got", "Name the kernel's output, as in --got out.npy.")
    return check_files(
        given["reference"],
        split_pairs("--input", "NAME=REF", given["input"]),
        params_of(given),
        given["got"],
        LIBRARY.value(given["library"]),
        PRECISION.value(given["precision"]),
        Tolerance.read(given),
    )


COMMAND = Command(
    make_parser(
        "check",
        "Judge a kernel's output by a reference function, and say at which line it departs.",
        "reference.py:swiglu --input gate=gate.npy --input up=up.npy --got out.npy",
        [
            argument("reference", "REFERENCE", "FILE.py:FUNCTION or MODULE:FUNCTION."),
            flag(
                "--input", "NAME=REF", "A tensor for one of its parameters. Repeatable.", many=True
            ),
            PARAM,
            flag(
                "--got",
                "[NAME=]REF",
                "An output, by its key or place in the result. Repeatable.",
                many=True,
            ),
            option(LIBRARY),
            option(PRECISION, "Tolerance (default: derived from the reference and the data)"),
            *tolerance_flags("Tolerance (default: derived from the reference and the data)"),
            *report_switches("Output"),
            strict_switch("Output"),
        ],
    ),
    _run,
)
