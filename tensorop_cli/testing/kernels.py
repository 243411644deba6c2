"""`verify`, on a callable."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from tensorop_cli.api.keywords import errors_in_keywords, refuse_unknown
from tensorop_cli.cli.commands.verify import verify_job
from tensorop_cli.cli.terminal import progress_bar
from tensorop_cli.ops import find_op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE
from tensorop_cli.testing.report import CheckReport
from tensorop_cli.verification.run import run_verify


def verify(
    op: str,
    kernel: Callable[..., Any] | str,
    *,
    framework: Literal["numpy", "torch", "jax", "cupy"] = "numpy",
    dtypes: Iterable[Any] | None = None,
    device: Any = None,
    widths: Iterable[int] | None = None,
    may_change: Iterable[str] = (),
    declines: type[Exception] | str | Iterable[type[Exception] | str] = (),
    max_elements: int | None = None,
    timeout: float | None = None,
    isolate: bool = True,
    seed: int = 0,
    strict: bool = False,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
    **params: Any,
) -> CheckReport:
    """Calls a kernel on inputs that kernels get wrong, and shrinks and diagnoses what fails.

    The kernel is given x, and those of the op's keywords that its signature names. It returns
    the main output, a tuple in the op's order, or a dict. As "FILE.py:FUNCTION" or
    "MODULE:FUNCTION" it runs in a process of its own, which it may crash on any device.

    widths: The only lengths of row to try.
    may_change: The inputs that the kernel is meant to overwrite.
    declines: The exceptions by which it refuses an input, besides NotImplementedError.
    max_elements: No larger input is tried.
    timeout: In seconds. No input is begun after it, and a call that takes so long is a failure.
    isolate: Whether a function is first run in a fork, where that is safe, in case it crashes.
    strict: A declined input or a warning is a mismatch.
    output: A container for the first failing input. With `force`, its tensors are replaced.
    params: The op's parameters that are to have one value, as for a kernel that builds it in.
    """
    with errors_in_keywords(), progress_bar("verify") as progress:
        known = [each.name for each in (*find_op(op).params, LIKE, OUT_DTYPE)]
        refuse_unknown("verify", params, known)
        given = {
            "op": op,
            "framework": framework,
            "dtype": _listed(dtypes),
            "device": None if device is None else str(device),
            "width": _listed(widths),
            "may_change": _listed(may_change),
            "declines": _listed(declines),
            "max_elements": max_elements,
            "timeout": timeout,
            "isolate": isolate,
            "seed": seed,
            "strict": strict,
            "output": output and os.fspath(output),
            "force": force,
        }
        job = verify_job(given | {"rtol": rtol, "atol": atol, "ulps": ulps} | params, kernel)
        return CheckReport.of(run_verify(job, progress))


def _listed(given: Any) -> tuple[Any, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(given)
    return () if given is None else (given,)
