"""What `verify` is asked, from the command or from Python: read, checked and run."""

from collections.abc import Callable
from typing import Any

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, choice, float_dtype, integer, number, positive_integer
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.op_params import OP_PARAMS, op_of
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import LIKE, OUT_DTYPE
from tensorop_cli.reference.params import LIBRARY, PRECISION
from tensorop_cli.verification.job import HuntJob, Verified
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.reference_job import ReferenceJob

Request = dict[str, Any]
"""Each parameter's value, by its name."""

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


FRAMEWORK = choice(
    "framework",
    ("numpy", "torch", "jax", "cupy"),
    "Whose arrays the kernel takes. Default: numpy, or torch for a reference in it.",
)
DTYPE = Param("dtype", float_dtype, "DTYPE", "Default: f32, f16 and, except in NumPy, bf16.")
WIDTH = Param("width", _read_width, "INT", "Try rows of this length only.")
MAY_CHANGE = Param("may_change", str, "NAME", "An input that the kernel is meant to overwrite.")
SEED = Param("seed", _read_seed, "INT", "For the inputs' values.", 0)
DECLINES = Param(
    "declines",
    lambda given: given.strip() if isinstance(given, str) else given,
    "TYPE",
    "An exception by which the kernel refuses an input, besides NotImplementedError.",
)
MAX_ELEMENTS = Param("max_elements", positive_integer, "INT", "Try no larger input.")
TIMEOUT = Param(
    "timeout", _read_timeout, "SECONDS", "Begin no input after this, and end a call that takes it."
)


def _hunt_job(
    given: Request, kernel: Callable[..., Any] | str, framework: str = "numpy"
) -> HuntJob:
    framework = FRAMEWORK.value(given["framework"]) or framework
    return HuntJob(
        kernel,
        framework,
        _several(DTYPE, given) or (FLOAT32, FLOAT16, *[BFLOAT16] * (framework != "numpy")),
        given["device"],
        _several(MAY_CHANGE, given),
        _several(DECLINES, given),
        MAX_ELEMENTS.value(given["max_elements"]),
        TIMEOUT.value(given["timeout"]),
        bool(given.get("isolate", True)),
        SEED.value(given["seed"]),
        bool(given["strict"]),
    )


def run_verify(given: Request, progress: Progress | None) -> Result[Verified]:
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


def _reference_job(given: Request) -> ReferenceJob:
    from tensorop_cli.api.references import library_of, name_of
    from tensorop_cli.verification.arguments import read_sizes, read_variants
    from tensorop_cli.verification.kernel import load_reference

    for each in (WIDTH, *OP_PARAMS.values(), LIKE, OUT_DTYPE):
        if given.get(each.name) not in (None, ()):
            hint = "A reference takes its axes' sizes, and parameters by NAME=VALUE."
            raise InputError(f"{each.flag} is for an op, and this is a reference", hint)
    (reference, spec), kernel = load_reference(given["op"]), given["kernel"]
    library = LIBRARY.value(given["library"])
    libraries = {library or library_of(reference), *map(library_of, filter(callable, [kernel]))}
    hunt = _hunt_job(given, kernel, "numpy" if "numpy" in libraries else "torch")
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
        Tolerance.read(given),
        given["output"],
        bool(given["force"]),
        spec,
        needs_every_dtype=bool(given["dtype"]),
    )


def _check_may_change(hunt: HuntJob, title: str, inputs: list[str]) -> None:
    if unknown := [name for name in hunt.may_change if name not in inputs]:
        hint = f"Use {format_list(dict.fromkeys(inputs), 'or')}."
        raise InputError(f"--may-change: {title} has no input {unknown[0]!r}", hint)


def _op_job(given: Request) -> VerifyJob:
    op, hunt = op_of(given), _hunt_job(given, given["kernel"])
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
        _several(WIDTH, given),
        Tolerance.read(given),
        given["output"],
        bool(given["force"]),
        Settings.read({}),
    )


def _several(param: Param, given: Request) -> tuple[Any, ...]:
    """From repeats of its flag, and from lists with commas."""
    lists = (
        each.split(",") if isinstance(each, str) else [each] for each in given[param.name] or ()
    )
    return tuple(dict.fromkeys(param.value(item) for each in lists for item in each))
