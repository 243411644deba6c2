"""Inputs whose values lie elsewhere, and many jobs on one container."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from batch_support import batch, load, normal, open_files, outcomes, write_lines
from store_support import make_virtual, save_plainly

from tensorop_cli.batch import publisher
from tensorop_cli.formats import npz, safetensors
from tensorop_cli.formats.base import indexes
from tensorop_cli.formats.base.output import Output

X = normal(20, 300)


def make_links():
    make_virtual("virtual.h5", ["d/source.h5"])
    with h5py.File("links.h5", "w") as file:
        file["outer"] = h5py.ExternalLink("d/source.h5", "/x")
        file["group"] = h5py.ExternalLink("virtual.h5", "/")
        file["soft"] = h5py.SoftLink("/outer")
    Path("m.index.json").write_text(json.dumps({"weight_map": {"x": "d/source.h5"}}))


REFS = [
    "links.h5:outer",
    "links.h5:soft[:]",
    "links.h5:group/x",
    "virtual.h5",
    "m.index.json:x",
    "d:source/x",
]


def test_resume_sees_a_change_behind_a_link(cli):
    os.mkdir("d")
    save_plainly("d/source.h5", {"x": X})
    make_links()
    batch(cli, [f"permute {ref} --dims 0,1 -o {n}.npy" for n, ref in enumerate(REFS)])
    assert outcomes(batch(cli, None, "--resume")[1]) == ["done"] * len(REFS)
    with h5py.File("d/source.h5", "r+") as file:
        file["x"][...] = -X
    assert outcomes(batch(cli, None, "--resume")[1]) == ["ok"] * len(REFS)
    for number in range(len(REFS)):
        np.testing.assert_array_equal(np.load(f"{number}.npy"), -X)


def test_a_line_reads_through_a_link_what_an_earlier_one_wrote(cli):
    os.mkdir("d")
    save_plainly("d/source.h5", {"x": -X})
    np.save("x.npy", X)
    make_links()
    for ref in REFS:
        save_plainly("d/source.h5", {"x": -X})
        lines = [
            "permute x.npy --dims 0,1 -f -o d/source.h5:x",
            f"permute {ref} --dims 0,1 -fo y.npy",
        ]
        assert batch(cli, lines)[0] == 0
        np.testing.assert_array_equal(np.load("y.npy"), X)
        assert outcomes(batch(cli, None, "--resume")[1]) == ["done", "done"]
        lines[0] = lines[0].replace("x.npy", "absent.npy")
        assert outcomes(batch(cli, lines)[1]) == ["error", "input_failed"]


@pytest.mark.parametrize(
    ("output", "read", "expected"),
    [
        ("o.h5:to_group/new", "o.h5:group/new", ["ok", "ok"]),
        ("o.h5:to_tensor --force", "o.h5:to_tensor", ["ok", "ok"]),
        ("o.h5:to_tensor", "o.h5:to_tensor", ["error", "input_failed"]),
    ],
)
def test_a_line_that_writes_at_a_link(cli, output, read, expected):
    np.save("x.npy", X)
    with h5py.File("o.h5", "w") as file:
        file["group/old"] = -X
        file["to_group"], file["to_tensor"] = h5py.SoftLink("/group"), h5py.SoftLink("/group/old")
    lines = [f"permute x.npy --dims 0,1 -o {output}", f"permute {read} --dims 0,1 -o y.npy"]
    assert outcomes(batch(cli, lines)[1]) == expected
    if "error" not in expected:
        np.testing.assert_array_equal(np.load("y.npy"), X)


@pytest.mark.parametrize("ref", ["o.h5:y", "o.npz:y", "o.npy"])
def test_a_run_that_dies_before_its_rename_is_not_taken_for_another_program(cli, monkeypatch, ref):
    def die(self):
        raise KeyboardInterrupt

    np.save("x.npy", X)
    cli("norm", "x.npy", "-o", ref.replace(":y", ":other"))
    write_lines([f"norm x.npy --p 1 -f -o {ref}"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "publish", die)
        cli("batch", "jobs.txt")
    done = cli("batch", "jobs.txt", "--resume")
    assert (done.code, done.stderr) == (0, "")
    np.testing.assert_allclose(load(ref), np.abs(X).sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("path", ["o.npz", "o.safetensors"])
def test_many_jobs_are_added_to_one_copy(cli, monkeypatch, path):
    renames, replace = [], os.replace
    monkeypatch.setattr(publisher, "LEAST_WAIT_S", 1000)
    monkeypatch.setattr(os, "replace", lambda *paths: (renames.append(paths), replace(*paths)))
    np.save("x.npy", X)
    save_plainly(path, {"kept": X, "m.0": X})
    lines = [f"permute x.npy[{n}] --dims 0 -f -o {path}:m.{n}" for n in range(20)]
    code, records = batch(cli, [*lines, f"norm {path}:m.7", f"inspect {path}:m"])
    assert (code, len(renames), len(records[-1]["tensors"])) == (0, 1, 20)
    for key, want in {"kept": X, **{f"m.{n}": X[n] for n in range(20)}}.items():
        np.testing.assert_array_equal(load(f"{path}:{key}"), want)


@pytest.mark.parametrize(
    ("path", "module", "name"),
    [("a.npz", npz, "_read_index"), ("a.safetensors", safetensors, "_read_header")],
)
def test_many_jobs_parse_one_index(cli, monkeypatch, path, module, name):
    parsed, parse = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda source: (parsed.append(1), parse(source))[1])
    save_plainly(path, {f"k{n}": X[n] for n in range(20)})
    later = indexes.time.time_ns() + 10**10
    monkeypatch.setattr(indexes.time, "time_ns", lambda: later)
    assert batch(cli, [f"norm {path}:k{n}" for n in range(20)])[0] == 0
    assert len(parsed) == 1


@pytest.mark.parametrize("path", ["o.h5", "o.zarr", "o.npz"])
@pytest.mark.parametrize("keys", [("a", "a/b"), ("a/b", "a"), ("a", "a.b")], ids=str)
def test_a_dry_run_finds_the_clashes_that_a_run_does(cli, path, keys):
    np.save("x.npy", X)
    lines = [f"norm x.npy -f -o {path}:{key}" for key in keys]
    assert outcomes(batch(cli, lines, "--dry-run")[1]) == outcomes(batch(cli, lines)[1])


def test_an_interrupt_closes_the_file_of_held_records(cli, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(publisher, "_RESULT_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr(publisher.Publisher, "flush_if_due", interrupt)
    save_plainly("o.h5", {"x": X})
    write_lines(["norm o.h5:x -o o.h5:y"])
    before = open_files()
    with pytest.raises(KeyboardInterrupt) as keeps_the_frames:
        cli("batch", "jobs.txt")
    assert open_files() == before and keeps_the_frames
