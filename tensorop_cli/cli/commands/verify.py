"""`verify`: call a kernel on inputs that kernels get wrong."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import product
from typing import Any

from tensorop_cli.cli.commands.check import params_of
from tensorop_cli.cli.commands.compare import tolerance_flags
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
from tensorop_cli.core.progress import Progress
from tensorop_cli.jobs.op_params import OP_PARAMS
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops.step import LIKE, OUT_DTYPE
from tensorop_cli.reference.params import LIBRARY, PRECISION
from tensorop_cli.verification.job import Verified
from tensorop_cli.verification.request import (
    DECLINES,
    DTYPE,
    FRAMEWORK,
    MAX_ELEMENTS,
    MAY_CHANGE,
    SEED,
    TIMEOUT,
    WIDTH,
    run_verify,
)

_REFERENCE_FLAGS = (
    (
        "--input",
        "NAME=AXES",
        "As 'q=b (h g) m d', 'target=n @int64 0..v' or mask=FILE.py:FUNCTION. Repeatable.",
    ),
    ("--size", "AXIS=SIZES", "The only sizes to try for an axis, as d=64,128. Repeatable."),
    ("--param", "NAME=VALUE", "For both functions, as causal=True. Repeat it for more values."),
)


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    if given["junit"] is not None:
        check_junit_path(given["junit"])
    # What a reference prints must not run into the record.
    with redirect_stdout(sys.stderr):
        done = run_verify({**given, **_reference_flags(given)}, progress)
    if given["junit"] is not None:
        write_junit(given["junit"], f"verify {done.found.op}", _junit_cases(done))
    return done


def _reference_flags(given: Given) -> dict[str, Any]:
    """A parameter that is given several times is tried with each value."""
    values: dict[str, list[Any]] = {}
    for text in dict.fromkeys(given["param"] or ()):
        ((name, value),) = params_of({"param": [text]}).items()
        values.setdefault(name, []).append(value)
    varied = {name: each for name, each in values.items() if each[1:]}
    variants = [dict(zip(varied, each, strict=True)) for each in product(*varied.values())]
    return {
        "inputs": split_pairs("--input", "NAME=AXES", given["input"]),
        "sizes": split_pairs("--size", "AXIS=SIZES", given["size"]),
        "params": {name: each[0] for name, each in values.items() if name not in varied},
        "variants": variants if varied else [],
    }


def _junit_cases(done: Result[Verified]) -> Iterator[JunitCase]:
    found = done.found
    for each in found.tried:
        reason = each.reason or ""
        if each.outcome == "ok":
            yield JunitCase(each.name, "passed", seconds=each.seconds)
        elif each.outcome == "declined" and not found.strict:
            yield JunitCase(each.name, "skipped", reason, seconds=each.seconds)
        else:
            yield JunitCase(each.name, "failure", reason, each.evidence or "", each.seconds)
    yield from (JunitCase(name, "skipped", why) for name, why in found.left_out.items())
    if found.strict and done.warnings:
        yield JunitCase("warnings", "failure", done.warnings[0], "\n".join(done.warnings))


COMMAND = Command(
    make_parser(
        "verify",
        "Call a kernel on inputs that kernels get wrong, and diagnose what fails.\n"
        "With a reference, both are given the inputs whose axes you name. With an op, the kernel\n"
        "is given x, and those of the op's inputs and parameters that its signature names.",
        "ref.py:product kernels.py:my_kernel --input 'a=m k' --input 'b=k n' -o failure.h5",
        [
            argument(
                "op", "REFERENCE", "What is right: FILE.py:FUNCTION, MODULE:FUNCTION or an op."
            ),
            argument("kernel", "KERNEL", "FILE.py:FUNCTION or MODULE:FUNCTION."),
            option(FRAMEWORK),
            flag("--device", "NAME", "As the framework names it, such as cuda:0."),
            *(
                flag(each.flag, each.metavar, f"{each.help} Repeatable.", many=True)
                for each in (DTYPE, WIDTH, MAY_CHANGE, DECLINES)
            ),
            *map(option, (MAX_ELEMENTS, TIMEOUT, SEED)),
            switch("--strict", "Exit 1 for a declined input or a warning too."),
            *(flag(*each, "With a reference", many=True) for each in _REFERENCE_FLAGS),
            *(option(each, "With a reference") for each in (LIBRARY, PRECISION)),
            *(
                option(param, "The op's own flags, each to keep one value")
                for param in (*OP_PARAMS.values(), LIKE, OUT_DTYPE)
            ),
            *tolerance_flags("Tolerance (default: derived from the dtype and the data)"),
            flag("-o --output", "REF", "A container for the first failing input.", "Output"),
            switch("-f --force", "Replace tensors that exist.", "Output"),
            JUNIT,
            *report_switches("Output"),
        ],
    ),
    _run,
)
