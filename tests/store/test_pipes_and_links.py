"""Pipes and symbolic links, with real processes where the system's behaviour is the point."""

import io
import json
import os
import shlex
import signal
import subprocess
import time

import numpy as np
import oracle
import pytest
from store_support import (
    COMMAND,
    ENVIRONMENT,
    assert_same,
    in_tmp_path,  # noqa: F401
    load_all_plainly,
    save_plainly,
    start,
    values,
)

X = values(300, 200)


@pytest.fixture(autouse=True)
def x_npy(in_tmp_path):  # noqa: F811
    np.save("x.npy", X)


def shell(line):
    line = "set -o pipefail; " + line.replace("tensorop", shlex.join(COMMAND))
    return subprocess.run(["bash", "-c", line], env=ENVIRONMENT, capture_output=True)


def test_a_pipeline_with_a_two_pass_op():
    done = shell(
        "cat x.npy | tensorop permute - --dims 1,0 -o - -q "
        "| tensorop layernorm - --axis 0 --memory 64KiB -o - --json | cat"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stderr)["plans"][0]["passes"] == 2
    want = oracle.expect("layernorm", X.T, axis=0)["y"]
    oracle.assert_accurate(np.load(io.BytesIO(done.stdout)), want)


def test_process_substitution_and_named_pipes():
    done = shell(
        "mkfifo out.npy; cat out.npy > y.npy & "
        "tensorop permute <(cat x.npy) --dims 1,0 -o out.npy && wait"
    )
    assert done.returncode == 0, done.stderr
    assert_same(np.load("y.npy"), X.T)


def test_a_failed_job_sends_nothing_down_the_pipe():
    done = shell("head -c 100000 x.npy | tensorop norm - -o -")
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"standard input is truncated" in done.stderr


@pytest.mark.parametrize("argv", ["inspect x.npy", "norm x.npy --dim all -o - -q"])
def test_a_closed_pipe_ends_quietly(argv):
    reading, writing = os.pipe()
    os.close(reading)
    job = start(*argv.split(), stdout=writing)
    os.close(writing)
    assert (job.communicate()[1], job.returncode) == (b"", 128 + signal.SIGPIPE)


def test_a_signal_ends_the_wait_for_a_silent_pipe():
    job = start("norm", "-@f32:1000,1000", "-o", "y.npy", stdin=subprocess.PIPE)
    # More than a pipe holds, so this returns only once the job is reading.
    job.stdin.write(X.tobytes())
    job.stdin.flush()
    time.sleep(0.05)
    job.terminate()
    with job:
        assert (job.wait(20), os.listdir()) == (130, ["x.npy"])


def test_inspect_reads_standard_input(cli):
    with open("x.npy", "rb") as file:
        outcome = cli("inspect", "-", "--stats", "--risk", "f16", "--json", stdin=file.read())
    assert outcome.record["tensors"][0]["stats"]["max"] == X.max()


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.safetensors"])
def test_adding_through_a_link_updates_its_target(cli, name):
    os.mkdir("far")
    save_plainly(f"far/{name}", {"x": X})
    os.chmod(f"far/{name}", 0o640)
    os.symlink(f"far/{name}", name)
    assert cli("permute", f"{name}:x", "--dims", "1,0", "-o", f"{name}:y").code == 0
    assert os.readlink(name) == f"far/{name}"
    assert (os.listdir("far"), os.stat(name).st_mode & 0o777) == ([name], 0o640)
    found = load_all_plainly(f"far/{name}")
    assert_same(found["x"], X)
    assert_same(found["y"], X.T)


def test_links_that_dangle_or_loop(cli):
    os.symlink("new.npy", "dangling.npy")
    os.symlink("loop.npy", "loop.npy")
    assert "link to new.npy, which does not exist" in cli("norm", "dangling.npy").stderr
    assert cli("permute", "x.npy", "--dims", "1,0", "-o", "dangling.npy").code == 0
    assert_same(np.load("new.npy"), X.T)
    assert cli("norm", "x.npy", "-o", "loop.npy", "--force").code == 2
    assert "links" in cli("norm", "loop.npy").stderr
    assert os.path.islink("dangling.npy") and os.path.islink("loop.npy")
