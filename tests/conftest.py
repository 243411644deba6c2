"""Fixtures and settings that every test shares."""

import contextlib
import io
import json
import os
import signal
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run, and no verdict that depends on the machine's load.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# As the command does: BLAS's idle threads would spin on the cores of the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Many tests start the command, which would otherwise compile the package each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A run in the background or under nohup starts with these ignored, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Outcome(NamedTuple):
    """What one command did."""

    code: int
    stdout: str
    stderr: str
    record: dict | None
    """The JSON record, when the command was given --json and printed exactly one."""


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def _record(argv, stdout, stderr):
    if "--json" not in argv:
        return None
    # The record moves to standard error when a tensor takes standard output.
    lines = [line for line in (stdout + "\n" + stderr).splitlines() if line.startswith('{"')]
    return json.loads(lines[0], parse_constant=_refuse_constant) if len(lines) == 1 else None


def _text_stream(content=b""):
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", write_through=True)


@pytest.fixture
def no_bytecode(monkeypatch):
    """For a test that limits the size of files, where an import would leave bytecode cut short."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in this process: `cli("norm", "x.npy", "--p", 3, "--json")`.

    The working directory is `tmp_path` for the whole test. Arguments pass through `str`.
    `stdout.encode(errors="surrogateescape")` gives back binary output.
    """
    from tensorop_cli.cli.main import run

    monkeypatch.chdir(tmp_path)

    def invoke(*args, stdin=b""):
        argv = [str(arg) for arg in args]
        out, err = _text_stream(), _text_stream()
        with (
            monkeypatch.context() as patch,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patch.setattr("sys.stdin", _text_stream(stdin))
            code = run(argv)
        stdout, stderr = (s.buffer.getvalue().decode(errors="surrogateescape") for s in (out, err))
        return Outcome(code, stdout, stderr, _record(argv, stdout, stderr))

    return invoke
