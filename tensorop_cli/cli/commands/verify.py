"""`verify`: call a kernel on inputs that kernels get wrong."""

import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import product
from typing import Any

from tensorop_cli.cli.commands.check import LIBRARY, params_of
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
    split_pairs,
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
from tensorop_cli.reference.params import PRECISION
from tensorop_cli.verification.job import HuntJob, Verified
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.reference_job import ReferenceJob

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
    "framework",
    ("numpy", "torch", "jax", "cupy"),
    "Whose arrays the kernel takes. Default: numpy, or torch for a reference in it.",
)
_DTYPE = Param("dtype", float_dtype, "DTYPE", "Default: f32, f16 and, except in NumPy, bf16.")
_WIDTH = Param("width", _read_width, "INT", "Try rows of this length only.")
_MAY_CHANGE = Param("may_change", str, "NAME", "An input that the kernel is meant to overwrite.")
_SEED = Param("seed", _read_seed, "INT", "For the inputs' values.", 0)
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
_REFERENCE_FLAGS = (
    (
        "--input",
        "NAME=AXES",
        "As 'q=b (h g) m d', 'target=n @int64 0..v' or mask=FILE.py:FUNCTION. Repeatable.",
    ),
    ("--size", "AXIS=SIZES", "The only sizes to try for an axis, as d=64,128. Repeatable."),
    ("--param", "NAME=VALUE", "For both functions, as causal=True. Repeat it for more values."),
)


def hunt_job(given: Given, kernel: Callable[..., Any] | str, framework: str = "numpy") -> HuntJob:
    framework = _FRAMEWORK.value(given["framework"]) or framework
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


def run_verify(given: Given, progress: Progress | None) -> Result[Verified]:
    """`given` has Python's values for inputs, sizes, params and variants, and else the flags'."""
    is_op = isinstance(given["op"], str) and ":" not in given["op"]
    if is_op and (op := op_of(given)).formula:
        from tensorop_cli.verification.arguments import read_sizes
        from tensorop_cli.verification.formula_run import run_formula_verify

        stated = {"precision": given["precision"]} if PRECISION in op.params else {}
        job = _op_job(given | dict.fromkeys(("sizes", *stated)))
        job = job._replace(fixed={**job.fixed, **{name: v for name, v in stated.items() if v}})
        return run_formula_verify(job, read_sizes(given["sizes"]), progress)
    if is_op:
        from tensorop_cli.verification.run import run_op_verify

        return run_op_verify(_op_job(given), progress)
    from tensorop_cli.verification.reference_run import run_reference_verify

    return run_reference_verify(_reference_job(given), progress)


def _reference_job(given: Given) -> ReferenceJob:
    from tensorop_cli.api.references import library_of, name_of
    from tensorop_cli.verification.arguments import read_sizes, read_variants
    from tensorop_cli.verification.kernel import load_reference

    for each in (_WIDTH, *OP_PARAMS.values(), LIKE, OUT_DTYPE):
        if given.get(each.name) not in (None, ()):
            hint = "A reference takes its axes' sizes, and parameters by NAME=VALUE."
            raise InputError(f"{each.flag} is for an op, and this is a reference", hint)
    (reference, spec), kernel = load_reference(given["op"]), given["kernel"]
    library = LIBRARY.value(given["library"])
    libraries = {library or library_of(reference), *map(library_of, filter(callable, [kernel]))}
    hunt = hunt_job(given, kernel, "numpy" if "numpy" in libraries else "torch")
    variants = read_variants(given["inputs"], given["params"], given["variants"])
    _check_may_change(hunt, "the reference", [name for each in variants for name in each.inputs])
    return ReferenceJob(
        reference,
        name_of(reference),
        hunt,
        variants,
        read_sizes(given["sizes"]),
        library,
        PRECISION.value(given["precision"]),
        tolerance_of(given),
        given["output"],
        bool(given["force"]),
        spec,
        needs_every_dtype=bool(given["dtype"]),
    )


def _check_may_change(hunt: HuntJob, title: str, inputs: list[str]) -> None:
    if unknown := [name for name in hunt.may_change if name not in inputs]:
        hint = f"Use {format_list(dict.fromkeys(inputs), 'or')}."
        raise InputError(f"--may-change: {title} has no input {unknown[0]!r}", hint)


def _op_job(given: Given) -> VerifyJob:
    op, hunt = op_of(given), hunt_job(given, given["kernel"])
    for name in ("inputs", "sizes", "params", "variants", "library", "precision"):
        if given[name]:
            hint = "Give a function, or FILE.py:FUNCTION, in place of the op."
            raise InputError(f"{op.name} is an op, and takes no {name}", hint)
    if op.layout_only:
        computing = [name for name, each in OPS.items() if not each.layout_only]
        raise InputError(f"{op.name} only moves values", f"Use {format_list(computing, 'or')}.")
    _check_may_change(hunt, op.name, ["x", *(side.name for side in op.inputs)])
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
            option(_FRAMEWORK),
            flag("--device", "NAME", "As the framework names it, such as cuda:0."),
            *(
                flag(each.flag, each.metavar, f"{each.help} Repeatable.", many=True)
                for each in (_DTYPE, _WIDTH, _MAY_CHANGE, _DECLINES)
            ),
            *map(option, (_MAX_ELEMENTS, _TIMEOUT, _SEED)),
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
