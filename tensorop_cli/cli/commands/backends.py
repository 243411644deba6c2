"""`backends`: what can run here, why the rest cannot, and whether each gives the right answers."""

from typing import Any

from tensorop_cli.cli.parsing import Command, Given, make_parser, option, report_switches, switch
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.settings import BACKEND, DEVICE, Settings
from tensorop_cli.jobs.result import Result

_ONLY_BACKEND = BACKEND._replace(help="Only this one; exit 3 if it cannot run.", default=None)
_ONLY_DEVICE = DEVICE._replace(help="Only this GPU. Default: all.")


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.jobs.backends import run_backends

    device = _ONLY_DEVICE.value(given["device"])
    backend = _ONLY_BACKEND.value(given["backend"]) or (None if device is None else "cupy")
    Settings.read({"backend": backend, "device": device})
    return run_backends(backend, device, bool(given["test"]), progress)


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
)
