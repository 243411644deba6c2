"""However its jobs overlap, a batch gives the files of running its lines one after another."""

import os
import random
import shlex
from pathlib import Path

import h5py
import oracle
import pytest
from batch_support import (
    batch,
    contents,
    load,
    normal,
    open_files,
    outcomes,
    save_inputs,
    write_lines,
)

from tensorop_cli.batch import publisher
from tensorop_cli.batch.pools import Pool
from tensorop_cli.batch.tasks import perform
from tensorop_cli.formats.hdf5 import output as hdf5_output

PLACES = ["a.npy", "b.npy", "o.h5:a", "o.h5:b", "o.h5:g/c", "p.h5:a", "o.npz:a", "o.npz:b"]


class Shuffled(Pool):
    """Performs its tasks late and in any order, as the worst of timings would."""

    def __init__(self, capacity):
        super().__init__(capacity)
        self._tasks, self._random = {}, random.Random(0)

    def start(self, line, task):
        self._tasks[line] = task

    def collect(self, timeout):
        if not self._tasks or not timeout:
            return []
        line = self._random.choice(sorted(self._tasks))
        return [(line, perform(self._tasks.pop(line)))]


@pytest.fixture
def shuffled(monkeypatch):
    monkeypatch.setattr("tensorop_cli.batch.run.Processes", Shuffled)


@pytest.fixture
def long_wait(monkeypatch):
    monkeypatch.setattr(publisher, "LEAST_WAIT_S", 1e9)


def random_lines(seed, count=24):
    """Each is a line, what it reads and what it writes. Some fail, in several ways."""
    rng, written = random.Random(seed), ["x.npy"]
    for number in range(count):
        x, bias, y = rng.choice(written), rng.choice(written), rng.choice(PLACES)
        flags = rng.choices(["-f", "", "--axis 9", "--typo"], [14, 3, 1, 1])[0]
        if ".h5" in y and rng.random() < 0.15:
            flags += " --in-place"
        yield f"layernorm {x} --bias '{bias}[0]' --eps {number + 1} -o {y} {flags}", {x, bias}, y
        written.append(y)


@pytest.mark.parametrize("seed", range(8))
def test_random_batches_match_single_commands(cli, monkeypatch, shuffled, long_wait, seed):
    lines = list(random_lines(seed))
    for folder in ("batch", "alone"):
        os.mkdir(folder)
        save_inputs(f"{folder}/x")
    monkeypatch.chdir("alone")
    write_lines(line for line, _, _ in lines)
    expected, lost = [], set()
    for line, reads, y in lines:
        if reads & lost and "--typo" not in line:
            expected.append("input_failed")
        else:
            expected.append("error" if cli(*shlex.split(line), "-q").code else "ok")
        lost = lost - {y} if expected[-1] == "ok" else lost | {y}
    monkeypatch.chdir("../batch")
    _, records = batch(cli, [line for line, _, _ in lines], "--jobs", 1 + seed % 4 * 2)
    assert outcomes(records) == expected
    assert [each["line"] for each in records] == list(range(1, len(lines) + 1))
    assert contents() == contents("../alone")


@pytest.mark.parametrize(
    ("written", "read", "waits"),
    [
        ("y.npy", "./sub/../y.npy", True),
        ("y.npy", "link.npy", True),
        ("y.npy", "'y.npy[0]'", True),
        ("o.h5:g/y", "o.h5:/g/y@f32", True),
        ("o.h5:g/", "o.h5:g/y", True),
        ("o.h5:g/y", "o.h5", True),
        ("o.h5:g/y", "'o.h5:g/*'", True),
        ("o.h5:w[red]", "o.h5:w[red]", True),
        ("o.zarr:g/y", "o.zarr/g/y", True),
        ("o.h5:w[red]", "o.h5:old", False),
        ("o.h5:older", "o.h5:old", False),
    ],
)
def test_a_reader_is_skipped_however_it_names_what_failed(cli, written, read, waits):
    save_inputs("y")
    os.mkdir("sub")
    os.symlink("y.npy", "link.npy")
    with h5py.File("o.h5", "w") as file:
        file["old"] = normal(3)
    _, records = batch(cli, [f"norm absent.npy -f -o {written}", f"inspect {read}"])
    assert outcomes(records) == ["error", "input_failed" if waits else "ok"]
    assert not waits or records[1]["skip"]["line"] == 1


def test_a_mismatch_is_no_reason_to_skip(cli):
    x, _ = save_inputs("x", "z")
    code, records = batch(cli, ["layernorm x.npy --check z.npy -o y.npy", "norm y.npy"])
    assert (code, outcomes(records)) == (1, ["mismatch", "ok"])
    oracle.assert_accurate(load("y.npy"), oracle.expect("layernorm", x)["y"])


def test_fail_fast_publishes_nothing_of_later_lines_that_have_run(cli, shuffled, long_wait):
    save_inputs("x")
    good = [f"norm x.npy -o {ref}" for ref in ("o.h5:a", "o.h5:b", "o.h5:c", "d.npy", "e.npy")]
    lines = [*good[:2], "norm absent.npy", *good[2:]]
    code, records = batch(cli, lines, "--fail-fast", "--jobs", 6)
    assert (code, outcomes(records)) == (2, ["ok", "ok", "error"])
    assert list(contents()) == ["jobs.txt", "o.h5:a", "o.h5:b", "x.npy"]
    assert "--fail-fast left 5 jobs unrun" in cli("batch", "jobs.txt", "--fail-fast").stdout


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".safetensors", ".zarr"])
def test_every_container_is_added_to_and_read_back(cli, suffix):
    (x,) = save_inputs("x")
    flags = "" if suffix == ".safetensors" else "--compress gzip"
    lines = [
        f"layernorm x.npy -o o{suffix}:ln/ {flags}",
        f"norm x.npy -o o{suffix}:n --p 3 {flags}",
        f"norm o{suffix}:ln/y --dim all --no-keepdims -o o{suffix}:all {flags}",
        f"norm x.npy -o o{suffix}:n -f {flags}",
    ]
    assert outcomes(batch(cli, lines)[1]) == ["ok"] * 4
    for name, want in oracle.expect("layernorm", x).items():
        oracle.assert_accurate(load(f"o{suffix}:ln/{name}"), want)
    oracle.check("norm", x, {}, load(f"o{suffix}:n"))
    y, total = load(f"o{suffix}:ln/y"), load(f"o{suffix}:all")
    oracle.check("norm", y, {"dim": "all", "keepdims": False}, total)


def copied_bytes(monkeypatch):
    counts, copy_bytes = [], hdf5_output.copy_bytes

    def counted(source, start, count, *rest):
        counts.append(count)
        copy_bytes(source, start, count, *rest)

    monkeypatch.setattr(hdf5_output, "copy_bytes", counted)
    return counts


@pytest.mark.parametrize(
    "line",
    [
        "layernorm x.npy -o o.h5:y{n}",
        "layernorm o.h5:y{before} -o o.h5:y{n}",
        "chain x.npy 'layernorm --bias o.h5:y{before}[0]' -o o.h5:y{n} -o mean={n}.npy",
        "layernorm x.npy -o o.h5:y{n}\ncompare o.h5:y{n} o.h5:y0",
    ],
)
def test_many_jobs_add_to_one_copy_of_an_hdf5_file(cli, monkeypatch, long_wait, line):
    save_inputs("x")
    assert cli("layernorm", "x.npy", "-o", "o.h5:y0").code == 0
    copies = copied_bytes(monkeypatch)
    code, records = batch(cli, [line.format(n=n, before=n - 1) for n in range(1, 30)])
    assert (code, len(copies)) == (0, 1)
    assert ".partial" not in str(records)
    with h5py.File("o.h5") as file:
        assert len(file) == 30
        assert file["y29"].attrs["tensorop_op"] == line.split()[0]


def test_the_wait_grows_with_the_file_so_the_copying_stays_in_proportion(cli, monkeypatch):
    """On a clock by which each job takes as long as the wait for its own bytes."""
    save_inputs("x", shape=(32, 768))
    clock, accept = [0.0], publisher.Publisher.accept

    def timed(*arguments):
        clock[0] += 32 * 768 * 4 / publisher._BYTES_PER_SECOND_OF_WAIT
        accept(*arguments)

    monkeypatch.setattr(publisher.Publisher, "accept", timed)
    monkeypatch.setattr(publisher, "monotonic", lambda: clock[0])
    monkeypatch.setattr(publisher, "LEAST_WAIT_S", 0)
    copies = copied_bytes(monkeypatch)
    assert batch(cli, [f"layernorm x.npy -o o.h5:y{n}" for n in range(100)])[0] == 0
    assert len(copies) >= 5
    assert sum(copies) < 3 * os.path.getsize("o.h5")


def test_a_key_that_a_rival_takes_meanwhile_fails_its_job_alone(cli, monkeypatch, long_wait):
    save_inputs("x")
    flush = publisher.Publisher.flush

    def after_a_rival(self):
        with h5py.File("o.h5", "a") as file:
            file["y3"] = 7
        flush(self)

    monkeypatch.setattr(publisher.Publisher, "flush", after_a_rival)
    lines = [f"layernorm x.npy -o o.h5:y{n} -o mean={n}.npy" for n in range(6)]
    code, records = batch(cli, lines)
    assert (code, outcomes(records)) == (2, ["ok", "ok", "ok", "error", "ok", "ok"])
    assert load("o.h5:y3") == 7
    assert [n for n in range(6) if not os.path.exists(f"{n}.npy")] == [3]


def test_held_jobs_are_reported_as_failed_if_the_disk_fills(cli, monkeypatch, long_wait):
    def full(*_):
        raise OSError(28, "No space left on device")

    save_inputs("x")
    monkeypatch.setattr(hdf5_output, "copy_bytes", full)
    code, records = batch(cli, [*(f"norm x.npy -o o.h5:{key}" for key in "abc"), "inspect o.h5"])
    assert (code, outcomes(records)) == (3, ["ok", "error", "error", "input_failed"])
    assert list(contents()) == ["jobs.txt", "o.h5:a", "x.npy"]


def test_outputs_in_many_folders_hold_few_files_open(cli, monkeypatch):
    save_inputs("x")
    for number in range(40):
        os.mkdir(str(number))
    counts, accept = [], publisher.Publisher.accept
    monkeypatch.setattr(publisher, "_MAX_FOLDERS", 4)
    monkeypatch.setattr(
        publisher.Publisher, "accept", lambda *a: (counts.append(open_files()), accept(*a))
    )
    assert batch(cli, [f"norm x.npy -o {number}/y.npy" for number in range(40)])[0] == 0
    assert max(counts) - min(counts) < 8
    assert not list(Path().rglob(".tensorop-tmp"))


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("g/x", "k.h5:soft/x"),
        ("soft/x", "k.h5:g/x"),
        ("g/x", "other.h5:far"),
        ("g/x", "other.h5:v"),
    ],
)
def test_a_line_finds_new_values_under_any_of_their_names(
    cli, shuffled, long_wait, written, read, jobs
):
    (x,) = save_inputs("x.npy")
    with h5py.File("k.h5", "w") as file, h5py.File("other.h5", "w") as other:
        file["g/x"], file["soft"] = -x, h5py.SoftLink("/g")
        other["far"] = h5py.ExternalLink("k.h5", "g/x")
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource("k.h5", "g/x", x.shape)
        other.create_virtual_dataset("v", layout)
    lines = [f"reshape x.npy --to 4,6 -f -o k.h5:{written}", f"reshape {read} --to 4,6 -o n.npy"]
    assert batch(cli, lines, "--jobs", jobs)[0] == 0
    assert (load("n.npy") == x).all()
