"""`backends`: what can run here, why the rest cannot, and whether each gives the right answers."""

from collections.abc import Iterator

from tensorop_cli.cli.command import (
    Command,
    Given,
    Progress,
    Report,
    make_parser,
    option,
    report_switches,
    switch,
)
from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.text import format_bytes, plural
from tensorop_cli.engine.gpu_support import list_gpus, usable_cupy
from tensorop_cli.engine.record import Record, new_record
from tensorop_cli.engine.settings import BACKEND, DEVICE, Settings

_ONLY_BACKEND = BACKEND._replace(help="Only this one; exit 3 if it cannot run.", default=None)
_ONLY_DEVICE = DEVICE._replace(help="Only this GPU. Default: all.")
_GPU_KERNELS = ("cuda", "array")
_FAILURES_SHOWN = 5


def _run(given: Given, progress: Progress | None) -> Record:
    device = _ONLY_DEVICE.value(given["device"])
    backend = _ONLY_BACKEND.value(given["backend"]) or (None if device is None else "cupy")
    Settings.read({"backend": backend, "device": device})
    kernels = [] if backend == "cupy" else list(_cpu_kernels())
    gpus = []
    if backend != "numpy":
        try:
            usable_cupy(device)
            gpus = [gpu._asdict() for gpu in list_gpus() if device in (None, gpu.device)]
        except MachineError as error:
            if backend == "cupy":
                raise
            kernels += [_kernel("cupy", name, missing=error) for name in _GPU_KERNELS]
    for gpu in gpus:
        kernels += [_kernel("cupy", name, name == "cuda", gpu["device"]) for name in _GPU_KERNELS]
    passed = _test(kernels, progress) if given["test"] else True
    record = new_record("backends", "ok" if passed else "mismatch")
    return record | {
        "tested": bool(given["test"]),
        "kernels": kernels,
        "gpus": gpus,
        "warnings": [],
    }


def _cpu_kernels() -> Iterator[Record]:
    from tensorop_cli.kernels.cpu import library

    default = next(iter(library.runnable()), "array")
    for name in (*library.BUILDS, "array"):
        reason = None if name == "array" else library.why_not(name)
        missing = MachineError(reason) if reason else None
        yield _kernel("numpy", name, name == default, missing=missing)


def _kernel(
    backend: str,
    name: str,
    default: bool = False,
    device: int | None = None,
    missing: MachineError | None = None,
) -> Record:
    return {
        "backend": backend,
        "device": device,
        "kernel": name,
        "available": missing is None,
        "default": default,
        "reason": missing and missing.message,
        "hint": missing and missing.hint,
        "test": None,
    }


def _test(kernels: list[Record], progress: Progress | None) -> bool:
    """Fills in `test` for each kernel that can run, but the reference. Whether all passed."""
    from tensorop_cli.analysis.selftest import CASES, check_kernels

    tested = [each for each in kernels if each["available"] and not _is_reference(each)]
    found = check_kernels([Settings.read(each) for each in tested], progress)
    for each, failures in zip(tested, found, strict=True):
        each["test"] = {
            "cases": len(CASES),
            "failed": len({failure.case for failure in failures}),
            "failures": [failure._asdict() for failure in failures],
        }
    return not any(found)


def _is_reference(kernel: Record) -> bool:
    return (kernel["backend"], kernel["kernel"]) == ("numpy", "array")


def _report(record: Record) -> Report:
    from rich.text import Text

    from tensorop_cli.cli.tables import facts, table

    def state(each: Record) -> Text:
        if not each["available"]:
            return Text(f"cannot run: {each['reason']}", "dim")
        verdict, style = "ready", "green"
        if record["tested"] and _is_reference(each):
            verdict = "the reference"
        if test := each["test"]:
            verdict = f"passed {plural(test['cases'], 'case')}"
            if test["failed"]:
                verdict, style = f"FAILED {test['failed']} of {test['cases']} cases", "bold red"
        return Text.assemble((verdict, style), " (default)" * each["default"])

    kernels = record["kernels"]
    rows: list[list[str | Text]] = [[_place(each), each["kernel"], state(each)] for each in kernels]
    yield table(("backend", "kernel", "state"), rows)
    if details := list(_details(record)):
        yield ""
        yield facts(details)


def _place(kernel: Record) -> str:
    device = kernel["device"]
    return f"{kernel['backend']}{'' if device is None else f', GPU {device}'}"


def _details(record: Record) -> Iterator[tuple[str, str]]:
    for gpu in record["gpus"]:
        size, capability = format_bytes(gpu["memory_bytes"]), gpu["compute_capability"]
        yield f"GPU {gpu['device']}", f"{gpu['name']}, {size}, compute capability {capability}"
    hints = ((each["backend"], each["hint"]) for each in record["kernels"] if each["hint"])
    yield from dict.fromkeys(hints)
    for each in record["kernels"]:
        failures = each["test"]["failures"] if each["test"] else []
        label = f"{_place(each)} {each['kernel']}"
        for failure in failures[:_FAILURES_SHOWN]:
            off = f"{failure['output']} is off by {failure['excess']:.3g} times what is allowed"
            yield label, f"{failure['case']}: {off}"
        if len(failures) > _FAILURES_SHOWN:
            yield label, f"and {len(failures) - _FAILURES_SHOWN} more, which --json lists"


COMMAND = Command(
    make_parser(
        "backends",
        "List the kernels that can run here, and why the rest cannot.",
        "--test",
        [
            switch("--test", "Check each kernel against the array code; exit 1 if one differs."),
            option(_ONLY_BACKEND),
            option(_ONLY_DEVICE),
            *report_switches(),
        ],
    ),
    _run,
    _report,
)
