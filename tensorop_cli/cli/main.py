"""The entry point: parse, run, print, and choose the exit code."""

import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from typer import Exit

from tensorop_cli.cli.parsing import parse
from tensorop_cli.cli.registry import is_command, load_command
from tensorop_cli.cli.reports import report_of
from tensorop_cli.cli.terminal import print_json, print_message, print_report, progress_bar
from tensorop_cli.core.errors import MachineError, TensorOpError, as_error
from tensorop_cli.jobs.result import failure

INTERRUPTED = 130
READER_GONE = 128 + signal.SIGPIPE

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        # One that is ignored, as under nohup, stays so.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    # Python leaves None for a stream that the shell has closed.
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        from tensorop_cli.formats.base.staging import clear_after_interrupt

        clear_after_interrupt()
        print_message("error", "interrupted")
        # Dask's exit handlers print tracebacks about a cluster that was stopped half-made.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        code = INTERRUPTED
    except OSError as error:
        # What standard output would not take must not be tried again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = READER_GONE
        if not isinstance(error, BrokenPipeError):
            print_message("error", f"cannot print the report: {error.strerror}")
            code = MachineError.exit_code
    except Exception:
        # Python's own code for a crash is 1, which would read as a mismatch.
        sys.excepthook(*sys.exc_info())
        code = MachineError.exit_code
    sys.exit(code)


def run(argv: Sequence[str]) -> int:
    """Runs one command line in this process, and returns its exit code."""
    name = argv[0] if argv and is_command(argv[0]) else None
    given = {"json": "--json" in argv}
    try:
        if name is None:
            from tensorop_cli.cli.top_level import run_top_level

            return run_top_level(argv)
        command = load_command(name)
        given = parse(command.parser, argv[1:])
        with progress_bar(name, hidden=bool(given.get("quiet"))) as progress:
            result = command.run(given, progress)
    except Exit as finished:
        return finished.exit_code
    except BrokenPipeError:
        raise
    except (TensorOpError, OSError, MemoryError) as raised:
        error = as_error(raised)
        print_message("error", error.message, error.hint)
        result = failure(name, error)

    if given.get("strict"):
        from tensorop_cli.jobs.strict import strictly

        result = strictly(result)
    for warning in result.warnings:
        print_message("warning", warning)
    stream = sys.stderr if _writes_to_standard_output(given.get("output")) else sys.stdout
    if given.get("json"):
        print_json(result, stream)
    elif result.status != "error" and not given.get("quiet"):
        print_report(report_of(result), stream)
    return result.exit_code


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an interrupt that lands in a finaliser, and h5py runs one for every handle."""
    if not isinstance(lost.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(lost)
        return

    def again(_number: int, frame: FrameType | None) -> None:
        # Raised inside this hook, it would be dropped too.
        if frame and frame.f_code is _interrupt_again.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        else:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGALRM, again)
    signal.setitimer(signal.ITIMER_REAL, 0.001)


def _writes_to_standard_output(outputs: object) -> bool:
    specs = outputs if isinstance(outputs, tuple) else ()
    return any(spec.rpartition("=")[2] in _STANDARD_OUTPUT for spec in specs)
