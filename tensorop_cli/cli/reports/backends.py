"""The report of `backends`."""

from collections.abc import Iterator

from rich.text import Text

from tensorop_cli.cli.reports.tables import facts, table
from tensorop_cli.cli.terminal import Report
from tensorop_cli.core.text import format_bytes, plural
from tensorop_cli.jobs.backends import Backends, KernelState

_FAILURES_SHOWN = 5


def report(found: Backends) -> Report:
    def state(each: KernelState) -> Text:
        if not each.available:
            return Text(f"cannot run: {each.reason}", "dim")
        verdict, style = "ready", "green"
        if found.tested and each.is_reference:
            verdict = "the reference"
        if test := each.test:
            verdict = f"passed {plural(test.cases, 'case')}"
            if test.failed:
                verdict, style = f"FAILED {test.failed} of {test.cases} cases", "bold red"
        return Text.assemble((verdict, style), " (default)" * each.default)

    kernels = found.kernels
    rows: list[list[str | Text]] = [[_place(each), each.kernel, state(each)] for each in kernels]
    yield table(("backend", "kernel", "state"), rows)
    if details := list(_details(found)):
        yield ""
        yield facts(details)


def _place(kernel: KernelState) -> str:
    device = kernel.device
    return f"{kernel.backend}{'' if device is None else f', GPU {device}'}"


def _details(found: Backends) -> Iterator[tuple[str, str]]:
    for gpu in found.gpus:
        size, capability = format_bytes(gpu.memory_bytes), gpu.compute_capability
        yield f"GPU {gpu.device}", f"{gpu.name}, {size}, compute capability {capability}"
    hints = ((each.backend, each.hint) for each in found.kernels if each.hint)
    yield from dict.fromkeys(hints)
    for each in found.kernels:
        failures = each.test.failures if each.test else []
        label = f"{_place(each)} {each.kernel}"
        for failure in failures[:_FAILURES_SHOWN]:
            off = f"{failure.output} is off by {failure.excess:.3g} times what is allowed"
            yield label, f"{failure.case}: {off}"
        if len(failures) > _FAILURES_SHOWN:
            yield label, f"and {len(failures) - _FAILURES_SHOWN} more, which --json lists"
