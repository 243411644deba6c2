"""`verify`: call a kernel on inputs that kernels get wrong."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorop_cli.cli.commands.compare import tolerance_flags, tolerance_of
from tensorop_cli.cli.commands.probe import OP_PARAMS, op_of
from tensorop_cli.cli.junit import JUNIT, JunitCase, check_junit_path, write_junit
from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    switch,
)
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, choice, float_dtype, integer, number, positive_integer
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import LIKE, OUT_DTYPE
from tensorop_cli.verification.job import HuntJob, Verified
from tensorop_cli.verification.op_job import VerifyJob

_MOST_WIDTH = 1 << 20
_MOST_SECONDS = 1_000_000


def _read_width(given: Any) -> int:
    if (width := positive_integer(given)) > _MOST_WIDTH:
        raise InputError(f"{width:,} is past the limit of {_MOST_WIDTH:,}")
    return width


def _read_seed(given: Any) -> int:
    if (seed := integer(given)) < 0:
        raise InputError(f"{seed} is below 0")
    return seed


def _read_timeout(given: Any) -> float:
    if not 0 < (seconds := number(given)) <= _MOST_SECONDS:
        raise InputError(f"{seconds:g} is out of range", f"Give seconds, up to {_MOST_SECONDS:,}.")
    return seconds


_FRAMEWORK = choice(
    "framework", ("numpy", "torch", "jax", "cupy"), "Whose arrays the kernel takes.", "numpy"
)
_DTYPE = Param("dtype", float_dtype, "DTYPE", "Default: f32, f16 and, except in NumPy, bf16.")
_WIDTH = Param("width", _read_width, "INT", "Try rows of this length only.")
_MAY_CHANGE = Param("may_change", str, "NAME", "An input that the kernel is meant to overwrite.")
_SEED = Param("seed", _read_seed, "INT", "For the values of x.", 0)
_DECLINES = Param(
    "declines",
    lambda given: given.strip() if isinstance(given, str) else given,
    "TYPE",
    "An exception by which the kernel refuses an input, besides NotImplementedError.",
)
_MAX_ELEMENTS = Param("max_elements", positive_integer, "INT", "Try no larger input.")
_TIMEOUT = Param(
    "timeout", _read_timeout, "SECONDS", "Begin no input after this, and end a call that takes it."
)


def hunt_job(given: Given, kernel: Callable[..., Any] | str) -> HuntJob:
    framework = _FRAMEWORK.value(given["framework"])
    return HuntJob(
        kernel,
        framework,
        _several(_DTYPE, given) or (FLOAT32, FLOAT16, *[BFLOAT16] * (framework != "numpy")),
        given["device"],
        _several(_MAY_CHANGE, given),
        _several(_DECLINES, given),
        _MAX_ELEMENTS.value(given["max_elements"]),
        _TIMEOUT.value(given["timeout"]),
        bool(given.get("isolate", True)),
        _SEED.value(given["seed"]),
        bool(given["strict"]),
    )


def verify_job(given: Given, kernel: Callable[..., Any] | str) -> VerifyJob:
    op, hunt = op_of(given), hunt_job(given, kernel)
    if op.layout_only:
        computing = [name for name, each in OPS.items() if not each.layout_only]
        raise InputError(f"{op.name} only moves values", f"Use {format_list(computing, 'or')}.")
    inputs = ["x", *(side.name for side in op.inputs)]
    if unknown := [name for name in hunt.may_change if name not in inputs]:
        hint = f"Use {format_list(inputs, 'or')}."
        raise InputError(f"--may-change: {op.name} has no input {unknown[0]!r}", hint)
    params = [each for each in (*op.params, LIKE, OUT_DTYPE) if given.get(each.name) is not None]
    return VerifyJob(
        op,
        hunt,
        {each.name: each.value(given[each.name]) for each in params},
        _several(_WIDTH, given),
        tolerance_of(given),
        given["output"],
        bool(given["force"]),
        Settings.read({}),
    )


def _several(param: Param, given: Given) -> tuple[Any, ...]:
    """From repeats of its flag, and from lists with commas."""
    lists = (
        each.split(",") if isinstance(each, str) else [each] for each in given[param.name] or ()
    )
    return tuple(dict.fromkeys(param.value(item) for each in lists for item in each))


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.verification.run import run_verify

    if given["junit"] is not None:
        check_junit_path(given["junit"])
    done = run_verify(verify_job(given, given["kernel"]), progress)
    if given["junit"] is not None:
        write_junit(given["junit"], f"verify {done.found.op}", _junit_cases(done))
    return done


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
        "It is given x, and those of the op's inputs and parameters that its signature names.",
        f"{next(iter(OPS))} kernels.py:my_kernel --framework torch --dtype bf16 -o failure.h5",
        [
            argument("op", "OP", "The op that your kernel computes."),
            argument("kernel", "KERNEL", "FILE.py:FUNCTION or MODULE:FUNCTION."),
            option(_FRAMEWORK),
            flag("--device", "NAME", "As the framework names it, such as cuda:0."),
            *(
                flag(each.flag, each.metavar, f"{each.help} Repeatable.", many=True)
                for each in (_DTYPE, _WIDTH, _MAY_CHANGE, _DECLINES)
            ),
            *map(option, (_MAX_ELEMENTS, _TIMEOUT, _SEED)),
            switch("--strict", "Exit 1 for a declined input or a warning too."),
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
