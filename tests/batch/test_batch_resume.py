"""`--resume` skips what is done and unchanged, and nothing else."""

import itertools
import os
import shutil
import sqlite3
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from batch_support import JOURNAL, batch, contents, load, normal, outcomes, save_inputs, write_lines

from tensorop_cli.batch import publisher
from tensorop_cli.batch.journal import Journal

CHAIN = ["layernorm x.npy -o {0}", "norm {0} -o {1}", "norm z.npy -o {2}"]
OUTPUTS = {
    "npy": ("a.npy", "b.npy", "c.npy"),
    "hdf5": ("o.h5:a", "o.h5:b", "o.h5:c"),
    "npz": ("o.npz:a", "o.npz:b", "o.npz:c"),
    "zarr": ("o.zarr:a", "o.zarr:b", "o.zarr:c"),
}


def resumed(cli, lines=None, *flags):
    return outcomes(batch(cli, lines, "--resume", *flags)[1])


@pytest.fixture(params=OUTPUTS)
def finished(cli, request):
    """The lines of a batch that has run, and its outputs."""
    save_inputs("x", "z")
    lines = [line.format(*OUTPUTS[request.param]) for line in CHAIN]
    assert batch(cli, lines)[0] == 0
    return lines, OUTPUTS[request.param]


def test_only_what_follows_from_a_changed_input_or_command_runs(cli, finished):
    lines, (a, b, c) = finished
    assert resumed(cli, ["# moved down", *lines]) == ["done"] * 3
    x = normal(4, 6, seed=5)
    np.save("x.npy", x)
    assert resumed(cli, None, "--dry-run") == ["ok", "ok", "done"]
    assert resumed(cli) == ["ok", "ok", "done"]
    oracle.assert_accurate(load(a), oracle.expect("layernorm", x)["y"])
    oracle.check("norm", load(a), {}, load(b))
    assert resumed(cli, [*lines[:2], f"{lines[2]} --p 1"]) == ["done", "done", "ok"]
    oracle.check("norm", load("z.npy"), {"p": 1}, load(c))
    assert resumed(cli, lines) == ["done", "done", "ok"]
    assert resumed(cli) == ["done"] * 3


def test_forgetting_the_flag_loses_nothing(cli, finished):
    assert outcomes(batch(cli, None)[1]) == ["error", "input_failed", "error"]
    assert resumed(cli) == ["done"] * 3


@pytest.mark.parametrize("finished", ["npy", "hdf5", "zarr"], indirect=True)
def test_a_damaged_output_is_made_again(cli, finished):
    before, c = contents(), finished[1][2]
    if c.endswith(".npy"):
        os.truncate(c, 130)
    elif ".zarr" in c:
        os.remove("o.zarr/c/c/0/0")
    else:
        with h5py.File("o.h5", "a") as file:
            file["c"][0] = 0
    # What another program has changed in an HDF5 file cannot be told.
    assert resumed(cli) == (["ok"] * 3 if ".h5" in c else ["done", "done", "ok"])
    assert contents() == before


def test_all_of_a_jobs_outputs_must_be_there(cli):
    save_inputs("x")
    batch(cli, ["layernorm x.npy -o y.npy -o mean=m.npy"])
    os.remove("m.npy")
    assert resumed(cli) == ["ok"]
    assert os.path.exists("m.npy")


def test_only_the_batchs_own_outputs_are_replaced(cli):
    save_inputs("x", "mine")
    lines = ["norm x.npy -o y.npy", "norm x.npy --p 1 -o y.npy", "norm x.npy -o mine.npy"]
    assert outcomes(batch(cli, lines)[1]) == ["ok", "error", "error"]
    before = contents()
    assert resumed(cli) == ["done", "error", "error"]
    assert contents() == before
    assert resumed(cli, ["layernorm x.npy -o y.npy -o mean=mine.npy"]) == ["error"]
    assert Path("mine.npy").read_bytes() == before["mine.npy"]


def test_verdicts_are_given_again(cli):
    pytest.importorskip("matplotlib")
    save_inputs("x", "z")
    lines = ["layernorm x.npy --check z.npy -o y.npy", "compare x.npy z.npy --plot errors.svg"]
    assert outcomes(batch(cli, lines)[1]) == ["mismatch"] * 2
    assert resumed(cli) == ["mismatch"] * 2


def test_an_input_that_is_added_to_still_counts_as_unchanged(cli):
    with h5py.File("model.h5", "w") as file:
        file["x0"], file["x1"] = normal(4, 6), normal(4, 6, seed=1)
    lines = [
        f"norm model.h5:x{n} -o model.h5:y{n} {flag}" for n, flag in enumerate(["", "--in-place"])
    ]
    batch(cli, lines)
    assert resumed(cli) == ["done"] * 2


@pytest.mark.parametrize("x", ["x.npy", "x.h5:x"])
def test_a_line_whose_input_the_batch_replaced_is_never_run_on_the_new_one(cli, x):
    save_inputs("first")
    cli("reshape", "first.npy", "--to", "4,6", "-o", x)
    batch(cli, [f"norm {x} -o n.npy", f"rmsnorm {x} --eps 9 -o {x} -f"])
    once = load(x)
    assert resumed(cli) == ["done"] * 2
    edited = [f"norm {x} -o n.npy", f"rmsnorm {x} --eps 8 -o {x} -f"]
    assert (
        cli("batch", "-", "--resume", "--journal", JOURNAL, stdin="\n".join(edited).encode()).code
        == 2
    )
    os.remove("n.npy")
    code, records = batch(cli, None, "--resume")
    assert (code, outcomes(records)) == (2, ["error", "done"])
    assert "has replaced its input" in records[0]["error"]["message"]
    if ".h5" in x:
        with h5py.File("x.h5", "a") as file:
            file["other"] = 1
        assert resumed(cli) == ["error"] * 2
    assert (load(x) == once).all()


PIPELINES = {
    "containers": [
        "layernorm x.npy -o o.h5:ln/",
        "norm o.h5:ln/y -o o.h5:n",
        "layernorm z.npy -o o.h5:z -o mean=m.npy",
        "norm o.h5:z -o a.npy",
        "inspect o.h5",
        "norm m.npy -o o.h5:m",
        "norm a.npy -o o.npz:a",
        "norm o.npz:a -o o.npz:b",
    ],
    "a reused name": [
        "layernorm x.npy -o t.npy -f",
        "norm t.npy -o o.h5:x",
        "layernorm x.npy --check t.npy",
        "layernorm z.npy -o t.npy -f",
        "norm t.npy -o o.h5:z",
        "rmsnorm t.npy --eps 1 -o t.npy -f",
    ],
    "a reused name and a replaced input": [
        "layernorm x.npy -o t.npy",
        "layernorm t.npy --bias 'x.npy[0]' -o t.npy -f",
        "rmsnorm x.npy --eps 9 -o x.npy -f",
        "norm t.npy -o n.npy",
    ],
    "replaced inputs": [
        "norm z.npy -o o.h5:z",
        "layernorm x.npy -o o.h5:x",
        "rmsnorm x.npy --eps 9 -o x.npy -f",
        "rmsnorm x.npy --eps 9 -o x.npy -f",
        "norm x.npy -o n.npy",
        "rmsnorm o.h5:x --eps 9 -o o.h5:x -f",
        "rmsnorm z.npy --eps 9 -o z.npy -f",
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_batch_stopped_at_any_step_resumes_to_the_same_files(cli, monkeypatch, name):
    """It stops just before, and just after, each note in the journal and each rename."""
    monkeypatch.setattr(publisher, "LEAST_WAIT_S", 1e9)
    left = [float("inf")]

    def stopping(function):
        def step():
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt

        return lambda *arguments: (step(), function(*arguments), step())[1]

    monkeypatch.setattr(Journal, "note", stopping(Journal.note))
    for function in ("link", "replace"):
        monkeypatch.setattr(os, function, stopping(getattr(os, function)))
    os.mkdir("start")
    monkeypatch.chdir("start")
    save_inputs("x", "z")
    write_lines(PIPELINES[name])
    monkeypatch.chdir(shutil.copytree("../start", "../unbroken"))
    assert batch(cli, None)[0] == 0
    for steps in itertools.count(1):
        monkeypatch.chdir(shutil.copytree("../start", f"../{steps}"))
        left[0] = steps
        try:
            batch(cli, None)
            break
        except KeyboardInterrupt:
            code, records = batch(cli, None, "--resume")
        assert code == 0, (steps, records)
        assert contents() == contents("../unbroken"), steps
    assert steps > 12


def test_without_a_journal_every_line_runs_with_a_warning(cli):
    save_inputs("x")
    write_lines(["norm x.npy -o y.npy"])
    outcome = cli("batch", "jobs.txt", "--resume", "--journal", "notes")
    assert (outcome.code, "no journal notes" in outcome.stderr) == (0, True)
    assert sorted(os.listdir()) == ["jobs.txt", "notes", "x.npy", "y.npy"]


def test_a_journal_in_use_stops_only_a_run_that_needs_it(cli):
    save_inputs("x")
    write_lines(["norm x.npy -o y.npy"])
    with Journal(JOURNAL):
        refused, plain = cli("batch", "jobs.txt", "--resume"), cli("batch", "jobs.txt")
    assert (refused.code, "another batch" in refused.stderr) == (3, True)
    assert (plain.code, "cannot be resumed" in plain.stderr) == (0, True)


@pytest.mark.parametrize("path", ["x.npy", "jobs.txt", "other.db"])
def test_a_file_that_is_no_journal_is_left_alone(cli, path):
    save_inputs("x")
    write_lines(["norm x.npy -o y.npy"])
    database = sqlite3.connect("other.db")
    database.execute("CREATE TABLE mine (a)")
    database.close()
    before = contents()
    assert cli("batch", "jobs.txt", "--journal", path).code == 3
    assert contents() == before


def test_replacing_what_another_program_put_there_gets_a_warning(cli):
    save_inputs("x.npy")
    batch(cli, ["norm x.npy -o a.npy", "norm x.npy -o b.npy"])
    np.save("a.npy", np.arange(3))
    os.remove("b.npy")
    warnings = cli("batch", "jobs.txt", "--resume").stderr.splitlines()
    assert len(warnings) == 1
    assert "a.npy is not as the batch left it" in warnings[0]
