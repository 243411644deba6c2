"""`compare` leaves out no weight of a model's folder, and needs few descriptors for any number."""

import json
import os
import resource
import shutil
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
from store_support import (
    assert_same,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    load_plainly,
    save_plainly,
    values,
)
from test_onnx_and_gguf import constant, graph_of, save_gguf, save_model, tensor

X = values(3, 4)
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]


def save(path, arrays):
    """Through the library that the suffix names."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    (first, *_), suffix = arrays.values(), Path(path).suffix
    if suffix in (".bin", ".pt", ".tar"):
        torch = pytest.importorskip("torch")
        torch.save({key: torch.from_numpy(each) for key, each in arrays.items()}, path)
    elif suffix == ".npy":
        np.save(path, first)
    elif suffix == ".onnx":
        save_model(arrays, path, save_as_external_data=True, size_threshold=0)
    elif suffix == ".gguf":
        save_gguf({key: (each, None) for key, each in arrays.items()})
        os.rename("m.gguf", path)
    elif suffix == ".msgpack":
        first.tofile(path)
    elif path.endswith(".deflated.npz"):
        np.savez_compressed(path, **arrays)
    else:
        save_plainly(path, arrays)


def save_index(path, shards):
    Path(path).write_text(json.dumps({"weight_map": shards}))


def one_file(folder):
    save(f"{folder}/model.safetensors", {"model.w": X, "outputs/y": X})
    Path(folder, "config.json").write_text("{}")


def sharded(folder):
    save(f"{folder}/{SHARDS[0]}", {"model.w": X})
    save(f"{folder}/{SHARDS[1]}", {"outputs/y": X})
    shards = {"model.w": SHARDS[0], "outputs/y": SHARDS[1]}
    save_index(f"{folder}/model.safetensors.index.json", shards)


def mismatches(cli, *refs):
    outcome = cli("compare", *refs, "--json")
    keys = [each["key"] for each in outcome.record["tensors"] if not each["match"]]
    assert outcome.code == bool(keys)
    return keys


BESIDE = {
    "2_Dense/model.safetensors": "2_Dense/model/y",
    "2_Dense/pytorch_model.bin": "2_Dense/pytorch_model/y",
    "outputs.safetensors": "outputs.safetensors/y",
    "adapter_model.bin": "adapter_model/y",
    "pytorch_model.bin": "pytorch_model/y",
    "head.pth.tar": "head.pth.tar/y",
    "model.npy": "model.npy",
    "onnx/model.onnx": "onnx/model/y",
    "flax_model.msgpack": "flax_model.msgpack",
    SHARDS[2]: SHARDS[2],
}


@pytest.mark.parametrize("make", [one_file, sharded])
@pytest.mark.parametrize("name", BESIDE)
def test_a_weight_beside_the_model_is_compared(make, name, cli):
    for folder, y in (("a", X + 1), ("b", X + 2)):
        make(folder)
        save(f"{folder}/{name}", {"y": y})
    (key,) = mismatches(cli, "a", "b")
    assert key.startswith(BESIDE[name].removesuffix(".safetensors"))
    assert load(f"a:{key}").tobytes() == (X + 1).tobytes()
    assert cli("compare", "a", "a", "--strict").code == 0
    assert_same(load("a:outputs/y"), X)
    assert list(listed("a:model")) == ["model.w"]


def test_settings_beside_a_model_are_no_part_of_it(cli):
    torch = pytest.importorskip("torch")
    save("a/model.safetensors", {"w": X})
    torch.save(Path("runs"), "a/training_args.bin")
    Path("a/config.json").write_text("{}")
    assert list(listed("a")) == ["w"]
    save("a/extra.npy", {"y": -X})
    assert_same(load("a"), X)


def test_only_another_form_of_the_same_weights_is_optional():
    one_file("a")
    for name in ("tf_model.h5", "onnx/model.onnx", "adapter_model.safetensors", SHARDS[2]):
        save(f"a/{name}", {"y": X})
    optional = [key for key, entry in listed("a").items() if entry.is_optional]
    assert optional == ["onnx/model/y", "tf_model/y"]


def test_what_only_one_side_need_have_gives_a_warning(cli):
    one_file("a")
    one_file("b")
    save("a/tf_model.h5", {"y": X})
    save("./w.npz", {"t": X})
    for path, nodes in (("m.onnx", [constant(value_ints=[2, -1])]), ("bare.onnx", [])):
        onnx.save(onnx.helper.make_model(graph_of(*nodes, weights=[tensor(X)])), path)
    for refs in (("a", "b"), ("b", "a"), ("m.onnx", "w.npz")):
        outcome = cli("compare", *refs)
        assert outcome.code == 0 and "not compared" in outcome.stderr
    assert mismatches(cli, "m.onnx", "bare.onnx") == ["/c/out"]


@pytest.mark.parametrize("name", ["", "/model.safetensors.index.json"])
def test_what_an_index_omits_is_compared(name, cli):
    for folder, y in (("a", X), ("b", -X)):
        sharded(folder)
        save(f"{folder}/{SHARDS[0]}", {"model.w": X, "unlisted": y})
        save(f"{folder}/{SHARDS[2]}", {"y": y})
    assert mismatches(cli, f"a{name}", f"b{name}") == [f"{SHARDS[0]}/unlisted", f"{SHARDS[2]}/y"]
    assert_same(load(f"b{name}:{SHARDS[0]}/unlisted"), -X)


def lose_a_shard(path):
    sharded(path)
    os.remove(f"{path}/{SHARDS[1]}")


POINTER = "version https://git-lfs.github.com/spec/v1\n"
UNREADABLE = {
    "pytorch_model.bin": lambda path: Path(path).write_text(POINTER),
    "head.safetensors": lambda path: Path(path).touch(),
    "linked.safetensors": lambda path: os.symlink("nowhere", path),
    "encoder": lose_a_shard,
}


@pytest.mark.parametrize("top", ["a", "a/sub"])
@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_does_not_pass(top, name, cli):
    one_file(top)
    UNREADABLE[name](f"{top}/{name}")
    (key,) = mismatches(cli, "a", "a")
    assert Path(name).stem in key


def test_two_versions_that_link_to_one_index(cli):
    sharded("a")
    shutil.copytree("a", "b", ignore=shutil.ignore_patterns("*.json"))
    os.symlink("../a/model.safetensors.index.json", "b/model.safetensors.index.json")
    save(f"b/{SHARDS[0]}", {"model.w": -X})
    assert mismatches(cli, "a", "b") == ["model.w"]


def test_two_versions_that_link_to_one_hdf5_file(cli):
    with h5py.File("blob", "w") as file:
        file["own"], file["x"] = X, h5py.ExternalLink("data.h5", "x")
    for folder, x in (("a", X), ("b", -X)):
        save(f"{folder}/data.h5", {"x": x})
        os.symlink("../blob", f"{folder}/m.h5")
    assert cli("compare", "a/m.h5:own", "b/m.h5:own").code == 0
    outcome = cli("compare", "a/m.h5", "b/m.h5")
    assert outcome.code == 2 and "Replace the link" in outcome.stderr


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda: resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limits[1])
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("suffix", "is_indexed"),
    [("safetensors", True), ("bin", True), ("h5", True)]
    + [(each, False) for each in ("npy", "deflated.npz", "pt", "h5", "onnx", "gguf")],
)
def test_more_files_than_descriptors(suffix, is_indexed, few_descriptors, cli):
    shards = {f"layer{n}.out": f"layer{n}.{suffix}" for n in range(20)}
    for key, name in shards.items():
        save(f"a/{name}", {key: X})
    if is_indexed:
        save_index("a/model.safetensors.index.json", shards)
    shutil.copytree("a", "b")
    few_descriptors()
    compared = cli("compare", "a", "b", "--json")
    assert (compared.code, len(compared.record["tensors"])) == (0, 20)
    assert cli("inspect", "a", "--stats", "--strict").code == 0
    assert cli("audit", "a", "--against", "b").code == 0


def test_more_linked_hdf5_files_than_descriptors(few_descriptors, cli):
    layout = h5py.VirtualLayout((3, 90, 4), "f4")
    with h5py.File("all.h5", "w") as file:
        for n in range(30):
            save(f"./{n}.h5", {"x": X + n})
            file[f"layer{n}"] = h5py.ExternalLink(f"{n}.h5", "x")
            layout[0, n::30] = layout[2, 3 * n : 3 * n + 3] = h5py.VirtualSource(
                f"{n}.h5", "x", X.shape
            )
        file.create_virtual_dataset("joined", layout)
    joined = load_plainly("all.h5:joined")
    few_descriptors()
    assert_same(load("all.h5:joined"), joined)
    assert_same(load("all.h5:joined[:,1::7]"), joined[:, 1::7])
    assert mismatches(cli, "all.h5", "all.h5") == []
