"""No data is lost when real processes are killed, interrupted, run out of room or race."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from store_support import (
    ENVIRONMENT,
    assert_same,
    in_tmp_path,  # noqa: F401
    load_all_plainly,
    save_plainly,
    snapshot,
    start,
    values,
)

OLD = {"x": values(64, 96), "kept": values(7, dtype="int16"), "deep/er": values(3, 5, seed=1)}
NEW = OLD["x"].T
HIDDEN = ".tensorop-tmp"
TRIALS = int(os.environ.get("TENSOROP_STOP_TRIALS", "16"))
"""Set it to 1000 to stop at every line of the write."""


def transpose(source, target, *flags):
    return ["permute", source, "--dims", "1,0", "-o", target, "--memory", "64KiB", *flags]


def stop_midway(signal_name, argv):
    """The folder and exit code of each trial."""
    script = Path(__file__).with_name("stop_midway.py")
    command = [sys.executable, script, signal_name, str(TRIALS), *argv]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [(Path(f"trial-{n}"), code) for n, code in enumerate(json.loads(done.stdout))]


def was_written(path, key):
    """Every old tensor must be unchanged, and the new one whole or absent."""
    found = load_all_plainly(path)
    written = key in found and found[key].shape == NEW.shape
    want = OLD | {key: NEW} if written else OLD
    assert found.keys() == want.keys()
    for name, array in want.items():
        assert_same(found[name], array)
    return written


@pytest.mark.parametrize(
    ("name", "key", "flags", "settings"),
    [
        ("a.h5", "new/y", [], {}),
        ("a.h5", "x", ["--force", "--compress", "gzip"], {"libver": "latest"}),
        ("a.npz", "x", ["--force"], {}),
        ("a.safetensors", "y", [], {}),
    ],
)
def test_killed_at_many_points(cli, name, key, flags, settings):
    os.mkdir("before")
    save_plainly(f"before/{name}", OLD, **settings)
    trials = stop_midway("SIGKILL", transpose(f"{name}:x", f"{name}:{key}", *flags))
    assert {code for _, code in trials} == {-signal.SIGKILL}
    assert {was_written(folder / name, key) for folder, _ in trials} == {True, False}
    littered = [folder for folder, _ in trials if os.listdir(folder) != [name]]
    assert littered
    for folder in littered:
        assert sorted(os.listdir(folder)) == [HIDDEN, name]
        assert cli("norm", f"{folder / name}:kept", "-o", folder / "next.npy").code == 0
        assert sorted(os.listdir(folder)) == [name, "next.npy"]


def test_a_killed_job_leaves_the_old_npy_file_or_the_new():
    os.mkdir("before")
    np.save("before/x.npy", OLD["x"])
    trials = stop_midway("SIGKILL", transpose("x.npy", "x.npy", "--force"))
    found = {np.load(folder / "x.npy").tobytes() for folder, _ in trials}
    assert found == {OLD["x"].tobytes(), NEW.tobytes()}


@pytest.mark.parametrize(
    ("signal_name", "name", "flags"),
    [
        ("SIGINT", "a.h5", ["--compress", "gzip"]),
        ("SIGTERM", "a.h5", ["--in-place"]),
        ("SIGTERM", "a.npz", []),
        ("SIGHUP", "a.safetensors", []),
    ],
)
def test_interrupted_at_many_points(signal_name, name, flags):
    os.mkdir("before")
    save_plainly(f"before/{name}", OLD)
    argv = transpose(f"{name}:x", f"{name}:y", "-o", "y.npy", *flags)
    outcomes = set()
    for folder, code in stop_midway(signal_name, argv):
        assert (code, Path(f"{folder}.err").read_text()) == (130, "error: interrupted\n"), folder
        outcomes.add(written := was_written(folder / name, "y"))
        assert sorted(os.listdir(folder)) == ([name, "y.npy"] if written else [name]), folder
    assert outcomes == {True, False}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_from_outside_stops_a_long_job(number):
    """The job would compress a gibibyte."""
    save_plainly("a.h5", OLD)
    before = snapshot()
    argv = ["broadcast", "a.h5:x", "--to", "44000,64,96", "-o", "a.h5:y", "--compress", "gzip"]
    job = start(*argv)
    while not any(path.stat().st_size > 100_000 for path in Path(HIDDEN).glob("*.partial")):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    job.send_signal(number)
    assert (job.communicate()[1], job.returncode) == (b"error: interrupted\n", 130)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("target", "flags", "room"),
    [
        ("y.npy", [], 0.2),
        ("a.h5:y", [], 0.2),
        ("a.h5:y", ["--compress", "gzip"], 0.2),
        ("a.h5:y", [], 1.2),
        ("a.h5:y", ["--compress", "gzip"], 1.2),
        ("a.h5:y", ["--in-place"], 1.2),
        ("a.h5:x", ["--in-place", "--compress", "gzip"], 1.2),
        ("a.npz:y", [], 1.2),
        ("a.safetensors:y", [], 1.2),
    ],
)
def test_a_write_that_fails_part_way(target, flags, room):
    """A limit on file size stands in for a full disk. Above 1, the merging meets it."""
    name = target.partition(":")[0]
    source = name if ":" in target else "a.h5"
    save_plainly(source, OLD)
    np.save("y.npy", OLD["kept"])
    before, limit = snapshot(), int(room * os.path.getsize(source))
    job = start(
        *transpose(f"{source}:x", target, "--force", *flags),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    error = job.communicate()[1].decode()
    assert job.returncode == 3, error
    assert error.startswith(f"error: cannot write {name}") and error.count("\n") == 1, error
    assert "File too large" in error
    assert not was_written(source, target.partition(":")[2])
    assert snapshot().keys() == before.keys()
    assert "--in-place" in flags or snapshot() == before


@pytest.mark.parametrize(
    ("name", "existing", "flags"),
    [
        ("a.h5", True, []),
        ("a.h5", False, ["--in-place"]),
        ("a.npz", True, []),
    ],
)
def test_six_writers_at_once(name, existing, flags):
    if existing:
        save_plainly(name, OLD)
    x = values(256, 256)
    jobs = [
        start(*transpose("-@f32:256,256", f"{name}:y{n}", *flags), stdin=subprocess.PIPE)
        for n in range(6)
    ]
    # A pipe holds less than this, so every job is under way before any sees its input end.
    for n, job in enumerate(jobs):
        job.stdin.write((x + n).tobytes())
    for job in jobs:
        job.stdin.close()
    for job in jobs:
        with job:
            assert job.wait() == 0, job.stderr.read()
    want = (OLD if existing else {}) | {f"y{n}": x.T + n for n in range(6)}
    found = load_all_plainly(name)
    assert found.keys() == want.keys()
    for key, array in want.items():
        assert_same(found[key], array)
    assert os.listdir() == [name]
