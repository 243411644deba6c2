"""`--check` and `compare`, on arrays."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorop_cli.api.arrays import as_tensor, by_output, cloned, elements_of
from tensorop_cli.api.keywords import errors_in_keywords, refuse_unknown
from tensorop_cli.api.references import ReferenceVerdict, call_of, outputs_in
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.checking import check_job
from tensorop_cli.jobs.compare import run_compare
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.jobs.job import CompareJob
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops import find_op
from tensorop_cli.ops.step import Step, keywords_of
from tensorop_cli.reference.params import PRECISION
from tensorop_cli.testing.report import CheckReport

# Up to this size a match is explained only if someone asks. That needs a copy of the arrays,
# which the caller is free to change by then.
_MOST_BYTES_KEPT = 4 << 20


def check(
    op: str | Callable[..., Any],
    *inputs: Any,
    got: Any,
    precision: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
    **keywords: Any,
) -> CheckReport:
    """Judges a kernel's outputs, and names the cause of a mismatch.

    `op` is a reference: a function of PyTorch tensors or NumPy arrays, or a module. It is given
    `inputs` and `keywords`, and `got` has the form of its result. `precision` is what the kernel
    may round a product's operands to, such as "tf32".

    Or `op` is an op's name, `inputs` is its x, and `keywords` are its flags. Then `got` is the main
    output, a tuple in the op's order, or a dict.

    The tolerance is derived from the dtypes and the data, unless `rtol`, `atol` or `ulps` sets it.
    """
    limits = {"rtol": rtol, "atol": atol, "ulps": ulps, "precision": precision}
    return _check("check", op, inputs, got, limits, keywords)


def assert_correct(
    op: str | Callable[..., Any],
    *inputs: Any,
    got: Any,
    precision: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
    **keywords: Any,
) -> None:
    """As `check`, but a mismatch raises an AssertionError that opens with the cause."""
    __tracebackhide__ = True
    limits = {"rtol": rtol, "atol": atol, "ulps": ulps, "precision": precision}
    _check("assert_correct", op, inputs, got, limits, keywords).assert_match()


def compare(
    got: Any,
    want: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
) -> CheckReport:
    """Compares two arrays, by default as assert_close does, with less atol for small values."""
    with errors_in_keywords():
        tolerance = Tolerance.read({"rtol": rtol, "atol": atol, "ulps": ulps})
        tensors = as_tensor("got", got), as_tensor("want", want)
        return CheckReport.of(run_compare(CompareJob(*tensors, Settings.read({}), tolerance)))


def _check(
    function: str,
    op: Any,
    inputs: tuple[Any, ...],
    got: Any,
    limits: dict[str, Any],
    keywords: dict[str, Any],
) -> CheckReport:
    if isinstance(op, str):
        if len(given := (*inputs, keywords.pop("x")) if "x" in keywords else inputs) != 1:
            raise TypeError(f"{function}() of an op takes x, and the op's other inputs as keywords")
        return _check_op(function, op, given[0], got, limits, keywords)
    with errors_in_keywords():
        precision, tolerance = PRECISION.value(limits["precision"]), Tolerance.read(limits)
    call = call_of(op, inputs, keywords)
    program = call.record()
    found = ReferenceVerdict(call, program, outputs_in(got, program), precision, tolerance)
    return CheckReport(True, found.result) if found.match else CheckReport.of(found.result())


def _check_op(
    function: str, name: str, x: Any, got: Any, limits: dict[str, Any], keywords: Mapping[str, Any]
) -> CheckReport:
    with errors_in_keywords():
        op = find_op(name)
        if PRECISION in op.params:
            keywords = {**keywords, PRECISION.name: limits["precision"]}
        elif limits["precision"] is not None:
            raise InputError(f"{op.name} has no product of matrices, so takes no precision")
        refuse_unknown(function, keywords, (*keywords_of(op), "threads", "memory"))
        step, settings = Step.read(op, keywords), Settings.read(keywords)
        inputs = {key: as_tensor(key, each) for key, each in {"x": x, **step.inputs}.items()}
        outputs = by_output("got", got, infer_in_memory(step, inputs).inference.outputs)
        dumps = {key: as_tensor(f"got's {key}", each) for key, each in outputs.items()}
        held = sum(elements_of(each).nbytes for each in (*inputs.values(), *dumps.values()))
        if is_small := held <= _MOST_BYTES_KEPT:
            inputs, dumps = (
                {key: cloned(t) for key, t in each.items()} for each in (inputs, dumps)
            )
        job = check_job(step, inputs, dumps, settings, Tolerance.read(limits))
        if is_small and run_op(job._replace(explains=False)).status == "ok":
            return CheckReport(True, lambda: run_op(job))
        return CheckReport.of(run_op(job))
