"""Model folders, folders of tensors, groups that end at a dot, and the order of listings."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from store_support import (
    ROOT,
    assert_same,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    read,
    refusal,
    save_plainly,
    values,
)

X = values(3, 4)
KEYS = ["m.10.w", "m.2.w", "m.2.b", "m.20.w"]
NATURAL = ["m.2.b", "m.2.w", "m.10.w", "m.20.w"]
PUBLIC = ROOT.parent / "shared" / "public-files"


@pytest.fixture
def model():
    os.mkdir("model")
    shards = {key: f"model-0000{1 + n // 2}-of-00002.safetensors" for n, key in enumerate(KEYS)}
    for shard in set(shards.values()):
        own = {key: X + KEYS.index(key) for key in KEYS if shards[key] == shard}
        save_plainly(f"model/{shard}", own)
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.save("model/other.npy", X)


@pytest.mark.parametrize("path", ["model", "model/", "model/model.safetensors.index.json"])
def test_shards_open_lazily_and_a_missing_one_is_named(model, path, cli):
    assert list(listed(path)) == NATURAL + ["other"] * ("json" not in path)
    assert_same(load(f"{path}:m.20.w"), X + 3)
    os.remove("model/model-00002-of-00002.safetensors")
    assert_same(load(f"{path}:m.2.w"), X + 1)
    assert "model-00002-of-00002.safetensors is missing" in refusal(f"{path}:m.20.w")
    assert cli("compare", path, path).code == 1


def test_a_model_in_one_file_and_a_shard_outside_the_folder():
    os.mkdir("model")
    save_plainly("model/model.safetensors", {"w": X})
    assert_same(load("model:w"), X)
    Path("model/a.index.json").write_text('{"weight_map": {"w": "../model/model.safetensors"}}')
    assert "outside its folder" in refusal("model/a.index.json:w")


def test_a_folder_of_tensors():
    os.makedirs("dump/a/.hidden")
    for name in ("a/x10", "a/x9", "a", "twice", "a/.hidden/x", "m.1.w"):
        np.save(f"dump/{name}.npy", X + len(name))
    np.savez("dump/b.npz", y=-X)
    np.savez("dump/twice.npz", y=X)
    Path("dump/notes.txt").write_text("left out")
    X.tofile("dump/raw.bin")
    os.symlink("..", "dump/a/up")
    want = ["a/up", "a/x9", "a/x10", "a", "b/y", "m.1.w", "twice.npy", "twice.npz/y"]
    assert list(listed("dump")) == want
    assert (list(listed("dump:b")), list(listed("dump:m.1"))) == (["b/y"], ["m.1.w"])
    assert_same(load("dump:a/x9[1]"), X[1] + 4)
    assert_same(load("dump:a"), X + 1)
    assert_same(load("dump:b/y"), -X)
    assert_same(load("dump:twice.npy"), X + 5)
    assert "twice.npy or twice.npz" in refusal("dump:twice")
    np.save("outside.npy", X)
    assert "has no tensor" in refusal("dump:../outside")


def test_a_zarr_folder_stays_zarr_and_a_layout_stays_a_layout(cli):
    os.mkdir("f32")
    np.save("f32/x.npy", X)
    assert cli("permute", "f32:x", "--dims", "0,1", "-o", "f32/z.zarr:y").code == 0
    assert (read("f32/z.zarr")[0].format, list(listed("f32"))) == ("Zarr", ["x", "z/y"])
    assert cli("norm", "f32[2,3]", "--json").record["inputs"]["x"]["shape"] == [2, 3]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs ../shared/public-files")
def test_other_projects_files_read_the_same_through_their_folder():
    shutil.copytree(PUBLIC, "public", copy_function=shutil.copyfile)
    keys = listed("public")
    assert not any("LICENSES" in key or "MANIFEST" in key for key in keys)
    for path in Path("public").glob("npy*.npy"):
        assert_same(load(f"public:{path.stem}"), np.load(path))
    for path in Path("public").glob("*.npz"):
        with np.load(path) as archive:
            for key, array in archive.items():
                assert_same(load(f"public:{path.stem}/{key}"), array)
    netcdf = pytest.importorskip("netCDF4")
    (path,) = Path("public").glob("*Height.nc")
    with netcdf.Dataset(path) as file:
        tensors = [key for key, entry in listed(path).items() if not entry.problem]
        assert tensors == list(file.variables)


@pytest.mark.parametrize(
    ("path", "options", "order"),
    [
        ("a.npz", {}, KEYS),
        ("a.h5", {"track_order": True}, KEYS),
        ("a.h5", {}, NATURAL),
        ("a.safetensors", {}, NATURAL),
    ],
)
def test_order_and_groups_that_end_at_a_dot(path, options, order, cli):
    save_plainly(path, dict.fromkeys(KEYS, X), **options)
    assert [line.split()[1] for line in cli("inspect", path).stdout.splitlines()[1:]] == order
    assert [each["key"] for each in cli("compare", path, path, "--json").record["tensors"]] == order
    for group in ("m.2", "m.2.", "*.2"):
        assert sorted(listed(f"{path}:{group}")) == ["m.2.b", "m.2.w"]
    assert "is a group" in refusal(f"{path}:m.2")
    assert cli("compare", f"{path}:m.10", f"{path}:m.20").code == 0


def test_a_group_that_ends_at_a_slash_comes_first():
    with h5py.File("a.h5", "w") as file:
        file["g/a/x"] = file["g/a.b/x"] = X
    assert (list(listed("a.h5:g/a")), list(listed("a.h5:g/a."))) == (["g/a/x"], ["g/a.b/x"])
