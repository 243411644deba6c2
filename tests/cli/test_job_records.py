"""What an op or a chain tells a script: its record, its streams and its exit code."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from process_support import TENSOROP

from tensorop_cli.native.cpu.library import runnable

X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(autouse=True)
def _x(cli):
    np.save("x.npy", X)


def assert_has(record, fields):
    assert {name: record[name] for name in fields} == fields


def test_the_fields_of_a_record(cli):
    outcome = cli("layernorm", "x.npy", "-o", "y.npy", "--json")
    assert (outcome.code, outcome.stderr, outcome.stdout.count("\n")) == (0, "", 1)
    record = outcome.record
    assert_has(record, {"schema": 1, "command": "layernorm", "status": "ok", "resolved": True})
    assert_has(record, {"backend": "numpy", "kernel": runnable()[0], "warnings": []})
    assert record["params"] == {"axis": 1, "eps": 1e-5}
    layout = {"dtype": "float32", "shape": [4, 6], "strides": [6, 1], "offset": 0}
    layout |= {"contiguous": True, "bytes": 96}
    assert_has(record["inputs"]["x"], {"ref": "x.npy", **layout})
    assert_has(record["outputs"]["y"], {"ref": "y.npy", **layout, "view": False})
    assert list(record["outputs"]) == ["y", "mean", "rstd"]
    assert record["outputs"]["mean"]["ref"] is None
    assert all(
        record["timing"][f"{phase}_s"] > 0 for phase in ("read", "compute", "write", "total")
    )


def test_an_output_has_the_layout_of_its_op_and_its_file_is_dense(cli):
    record = cli("broadcast", "x.npy", "--to", "2,4,6", "-o", "y.npy", "--json").record
    assert_has(record["outputs"]["y"], {"strides": [0, 6, 1], "contiguous": False, "view": True})
    np.testing.assert_array_equal(np.load("y.npy"), [X, X])


def test_infinity_is_a_string(cli):
    assert cli("norm", "x.npy", "--p", "-inf", "--json").record["params"]["p"] == "-inf"


def test_what_is_unknown_is_null(cli):
    record = cli("reshape", "f32[?,3]:(1,8)", "--to", "-1", "--json").record
    assert_has(record, {"resolved": False, "kernel": None, "dry_run": True})
    assert_has(record["outputs"]["y"], {"shape": [None], "strides": None, "view": None})


def test_a_chain_adds_its_steps(cli):
    steps = "permute --dims 1,0", "reshape --to -1", "reshape --to 2,12"
    record = cli("chain", "x.npy", *steps, "--json").record
    assert [
        (step["command"], step["outputs"]["y"]["strides"], step["forces_copy"])
        for step in record["steps"]
    ] == [("permute", [1, 6], False), ("reshape", [1], True), ("reshape", [12, 1], False)]
    assert_has(record["outputs"]["y"], {"shape": [2, 12], "view": False})


def test_a_chain_lends_its_like_to_steps_without_one(cli):
    steps = "norm --dim 0 --like onnx", "norm"
    record = cli("chain", "f32[2,3]", *steps, "--like", "torch", "--json").record
    assert [step["outputs"]["y"]["shape"] for step in record["steps"]] == [[1, 3], []]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("reshape f32[2,3]:(1,2) --to 6 --copy never", 1),
        ("norm absent.npy", 2),
        ("norm x.npy --no-such-flag", 2),
        ("norm", 2),
        ("nrom x.npy", 2),
        ("norm x.npy -o x.npy", 2),
        (f"broadcast x.npy --to {10**16},4,6 -o y.npy", 3),
    ],
)
def test_an_error_still_prints_a_record(cli, line, code):
    outcome = cli(*line.split(), "--json")
    assert outcome.code == code
    record = json.loads(outcome.stdout)
    assert_has(record, {"schema": 1, "status": "error"})
    assert outcome.stderr.startswith(f"error: {record['error']['message']}")


def test_a_dry_run_plans_what_a_real_run_does(cli):
    np.save("long.npy", np.ones(100_000, np.float32))
    argv = "layernorm", "long.npy", "--memory", "64KiB", "-o", "y.npy", "--json"
    planned = cli(*argv, "--dry-run").record
    assert planned["dry_run"]
    assert not Path("y.npy").exists()
    (plan,) = planned["plans"]
    assert plan["passes"] == 2
    assert 0 < plan["memory_bytes"] <= 65536
    assert_has(cli(*argv).record, {"dry_run": False, "plans": [plan]})


def test_repeat_times_the_runs_and_writes_the_same_result(cli):
    record = cli("rmsnorm", "x.npy", "--repeat", 5, "-o", "repeated.npy", "--json").record
    repeat = record["timing"]["repeat"]
    assert repeat["runs"] == 5
    assert 0 < repeat["min_s"] <= repeat["median_s"] <= repeat["max_s"]
    cli("rmsnorm", "x.npy", "-o", "once.npy")
    assert Path("repeated.npy").read_bytes() == Path("once.npy").read_bytes()


def test_quiet_keeps_only_warnings_and_errors(cli):
    assert cli("norm", "x.npy", "-q", "-o", "y.npy")[:3] == (0, "", "")
    warned = cli("layernorm", "f32[4]", "--weight", "f32[5]", "--like", "ascend", "--quiet")
    assert (warned.code, warned.stdout) == (0, "")
    assert warned.stderr.startswith("warning: ")
    assert cli("norm", "absent.npy", "-q").stderr.startswith("error: ")


@pytest.mark.parametrize(("flags", "start"), [([], "dtype"), (["--json"], '{"schema"')])
def test_a_tensor_on_standard_output_moves_the_report_to_standard_error(cli, flags, start):
    piped = Path("x.npy").read_bytes()
    outcome = cli("permute", "-", "--dims", "1,0", "-o", "-", *flags, stdin=piped)
    written = io.BytesIO(outcome.stdout.encode(errors="surrogateescape"))
    np.testing.assert_array_equal(np.load(written), X.T)
    assert written.read() == b""
    assert outcome.stderr.lstrip().startswith(start)


@pytest.mark.parametrize("argv", [["norm", "f32[2]"], ["norm", "x.npy", "-o", "-"], ["--help"]])
def test_a_closed_pipe_ends_the_command_quietly(argv):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TENSOROP, *argv], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
