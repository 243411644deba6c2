"""What is written opens in each format's own library, and nothing else is harmed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from store_support import (
    MEMORY,
    PROVENANCE,
    assert_same,
    begin,
    bfloat16_bits,
    fill,
    in_tmp_path,  # noqa: F401
    load,
    load_plainly,
    read,
    snapshot,
    values,
    write,
)

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.formats.base import staging
from tensorop_cli.formats.hdf5 import files as hdf5_files
from tensorop_cli.store.reader import Reader

X = values(30, 40)
CONTAINERS = ["o.h5", "o.npz", "o.safetensors", "o.zarr"]
PLACES = ["o.npy", *(f"{name}:a/y" for name in CONTAINERS)]
COMPRESSED = [
    *(("o.h5:y", name) for name in ("gzip", "lzf", "zstd")),
    *(("o.zarr:y", name) for name in ("gzip", "zstd")),
    ("o.npz:y", "gzip"),
]
as_a_user = pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")


@pytest.fixture(autouse=True)
def libraries(request):
    for name in ("zarr", "safetensors"):
        if name in request.node.name:
            pytest.importorskip(name)


@pytest.mark.parametrize("ref", PLACES)
def test_every_dtype_and_shape_opens_in_the_formats_library(ref):
    arrays = [
        np.abs(X).astype(name) for name in DTYPES if DTYPES[name].in_numpy and name != "complex128"
    ]
    for array in (*arrays, X[0, 0, ...], X[:, :0], X.T, np.full(3, -0.0)):
        write(ref, array, force=True)
        assert_same(load_plainly(ref), array)
        assert_same(load(ref), array)
    assert os.listdir() == [ref.partition(":")[0]]


@pytest.mark.parametrize("ref", [*PLACES, "o.bin"])
def test_bfloat16_comes_back_or_says_how(ref):
    warnings = write(ref, bits := bfloat16_bits(X), "bfloat16")
    back = ref + {"o.npy": "@bf16", "o.npz:a/y": "@bf16", "o.bin": "@bf16:30,40"}.get(ref, "")
    assert back == ref or back in warnings[0]
    opened, got = read(back)
    assert opened.layout.dtype == BFLOAT16
    assert_same(got, bits)
    if ref.startswith("o.h5"):
        assert_same(load_plainly(ref), (bits.astype("u4") << 16).view("f4"))


def test_bfloat16_safetensors_opens_in_its_library():
    import safetensors

    write("o.safetensors", bits := bfloat16_bits(X), "bfloat16")
    ((_, tensor),) = safetensors.deserialize(Path("o.safetensors").read_bytes())
    assert (tensor["dtype"], bytes(tensor["data"])) == ("BF16", bits.tobytes())


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not on PATH")
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_h5dump_reads_it(compress):
    want = np.array([1.5, -2, 0.25])
    for dtype in ("float16", "float32", "float64", "bfloat16"):
        array = bfloat16_bits(want) if dtype == "bfloat16" else want.astype(dtype)
        write(f"o.h5:g/{dtype}", array, dtype, compress=compress)
    dump = subprocess.run(["h5dump", "o.h5"], capture_output=True, text=True, check=True).stdout
    assert dump.count("(0): 1.5, -2, 0.25") == dump.count('"layernorm"') == 4


@pytest.mark.parametrize(("ref", "compress"), COMPRESSED)
@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("hint", [(70, 1000), None])
def test_compressed_tiles_from_many_threads(ref, compress, existing, hint):
    array = values(600, 1000).round(-2)
    if existing:
        write(f"{ref}_old", X)
    transaction, (target,) = begin([ref], {"y": array}, compress=compress)
    with transaction, ThreadPoolExecutor(4) as pool:
        tensor = transaction.create(target, hint)

        def write_tile(start):
            part = array[start : start + 70]
            tensor.storage.write(tensor.layout.tile(((start, len(part)), (0, 1000))), part)

        list(pool.map(write_tile, range(0, 600, 70)))
        transaction.commit()
    assert_same(load_plainly(ref), array)
    assert sum(len(content or b"") for content in snapshot().values()) < array.nbytes / 2
    for small in (X[0, 0, ...], X[:0]):
        write(ref, small, compress=compress, force=True)
        assert_same(load_plainly(ref), small)


def test_provenance_is_recorded():
    for key in ("new", "added"):
        write(f"o.h5:{key}", X)
        with h5py.File("o.h5") as file:
            attributes = dict(file[key].attrs)
        assert json.loads(attributes.pop("tensorop_params")) == PROVENANCE["params"]
        assert attributes == {"tensorop_op": "layernorm", "tensorop_version": "9.9"}


@pytest.mark.parametrize("name", CONTAINERS)
def test_adding_and_replacing_keep_the_rest(name):
    write(f"{name}:half", X[0, :3].astype("f2"))
    write(f"{name}:g/old", X)
    os.chmod(name, mode := 0o750 if name == "o.zarr" else 0o640)
    write(f"{name}:g/new", X.astype("f8"))
    before = snapshot()
    with pytest.raises(InputError, match="--force"):
        write(f"{name}:g/new", -X)
    assert snapshot() == before
    write(f"{name}:g/new", -X, force=True)
    for key, want in {"half": X[0, :3].astype("f2"), "g/old": X, "g/new": -X}.items():
        assert_same(load_plainly(f"{name}:{key}"), want)
    assert (os.stat(name).st_mode & 0o777, os.listdir()) == (mode, [name])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_hdf5_input_and_output_in_one_file(in_place, libver, compress):
    with h5py.File("o.h5", "w", libver=libver, userblock_size=512) as file:
        file["x"], file["twin"], file["link"] = X, X, h5py.SoftLink("/x")
        file["kept"] = file["twin"]
        file.attrs["note"] = file["x"].attrs["units"] = "mine"
    with open("o.h5", "r+b") as file:
        file.write(b"user block")
    inode = os.stat("o.h5").st_ino
    options = {"in_place": in_place, "compress": compress, "force": True}
    for key in ("g/y", "twin"):
        with Reader(MEMORY) as reader:
            write(f"o.h5:{key}", -reader.open("o.h5:x").tensor.load(), **options)
        assert key != "g/y" or (os.stat("o.h5").st_ino == inode) == in_place
    assert Path("o.h5").read_bytes().startswith(b"user block")
    with h5py.File("o.h5") as file:
        for key, want in {"x": X, "link": X, "kept": X, "g/y": -X, "twin": -X}.items():
            assert_same(file[key][()], want)
        assert file.attrs["note"] == file["x"].attrs["units"] == "mine"
        assert "units" not in file["g/y"].attrs


def test_replacing_does_not_grow_an_hdf5_file():
    write("o.h5:x", X)
    for _ in range(6):
        write("o.h5:y", values(500, 500), force=True)
    assert os.path.getsize("o.h5") < 2.2e6


def test_safetensors_keeps_metadata_and_alignment():
    from safetensors import safe_open
    from safetensors.numpy import save_file

    save_file({"odd": np.ones(3, "i1")}, "o.safetensors", {"format": "pt"})
    write("o.safetensors:y", X)
    assert safe_open("o.safetensors", "np").metadata() == {"format": "pt"}
    assert Path("o.safetensors").read_bytes().index(X.tobytes()) % 4 == 0


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_consolidated_metadata_learns_of_new_arrays():
    import zarr

    write("o.zarr:x", X)
    zarr.consolidate_metadata("o.zarr")
    write("o.zarr:g/y", -X)
    assert_same(zarr.open_group("o.zarr", use_consolidated=True)["g/y"][:], -X)


def test_a_missing_extra_is_the_machines_fault(monkeypatch):
    os.mkdir("x.zarr")
    node = {"node_type": "array", "data_type": "int8", "shape": [1], "codecs": [{"name": "bytes"}]}
    node["chunk_grid"] = {"configuration": {"chunk_shape": [1]}}
    Path("x.zarr/zarr.json").write_text(json.dumps(node))
    monkeypatch.setitem(sys.modules, "zarr", None)
    for action in (lambda: write("o.zarr", X), lambda: load("x.zarr")):
        with pytest.raises(MachineError, match=r"tensorop-cli\[zarr\]"):
            action()


@pytest.mark.parametrize("ref", PLACES)
def test_a_link_updates_its_target(ref):
    os.mkdir("real")
    name = ref.partition(":")[0]
    os.symlink(f"real/{name}", name)
    for array in (X, -X):
        write(ref, array, force=True)
        assert_same(load_plainly(f"real/{ref}"), array)
    assert os.path.islink(name) and os.listdir("real") == [name]


@pytest.mark.parametrize("ref", PLACES)
@pytest.mark.parametrize("existing", [False, True])
def test_an_abandoned_job_changes_nothing(ref, existing):
    if existing:
        write(ref, X)
    before = snapshot()
    transaction, targets = begin([ref, "other.npy"], {"y": -X}, force=True)
    with pytest.raises(KeyboardInterrupt), transaction:
        transaction.check()
        assert snapshot() == before
        fill(transaction, targets, {"y": -X})
        raise KeyboardInterrupt
    assert snapshot() == before


@pytest.mark.parametrize("ref", PLACES)
def test_losing_a_race_changes_no_target(ref):
    write("a.h5:old", X)
    transaction, targets = begin(["a.h5:new", "a.npy", ref], {"y": -X}, in_place=True)
    with pytest.raises(InputError, match="already exists"), transaction:
        fill(transaction, targets, {"y": -X})
        write(ref, X)
        transaction.commit()
    assert_same(load_plainly(ref), X)
    with h5py.File("a.h5") as file:
        assert list(file) == ["old"]
    assert sorted(os.listdir()) == ["a.h5", ref.partition(":")[0]]


def test_a_signal_waits_until_every_output_is_renamed(monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *a: replace(*a) or signal.raise_signal(signal.SIGINT))
    transaction, targets = begin(["a.npy", "b.npy"], {"y": X}, force=True)
    with pytest.raises(KeyboardInterrupt), transaction:
        fill(transaction, targets, {"y": X})
        transaction.commit()
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]


def test_data_is_flushed_before_it_replaces_other_data(monkeypatch):
    calls = []
    for name in ("fsync", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, n=name, real=real: calls.append(n) or real(*a))
    for _ in ("new", "replaced"):
        write("o.npy", X, force=True)
    assert calls == ["replace", "fsync", "replace"]


@pytest.mark.parametrize("name", CONTAINERS)
def test_threads_take_turns(name):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: write(f"{name}:g/{n}", X + n), range(18)))
    for n in range(18):
        assert_same(load_plainly(f"{name}:g/{n}"), X + n)
    assert os.listdir() == [name]


def test_many_jobs_share_one_hidden_folder():
    with staging.Stagings() as shared:
        for ref in ("a.npy", "o.h5:a", "o.h5:b"):
            write(ref, X, stagings=shared)
            assert_same(load_plainly(ref), X)
            assert len(os.listdir(staging.FOLDER)) == 1
    assert sorted(os.listdir()) == ["a.npy", "o.h5"]


def test_without_locks_a_rival_is_noticed(monkeypatch):
    def no_locks(*_):
        raise OSError(staging.errno.ENOSYS, "no locks here")

    monkeypatch.setattr(staging.fcntl, "flock", no_locks)
    write("o.npz:old", X)
    fsync, once = os.fsync, threading.Lock()
    monkeypatch.setattr(
        os, "fsync", lambda fd: write("o.npz:rival", X) if once.acquire(False) else fsync(fd)
    )
    with pytest.raises(MachineError, match="changed by another program"):
        write("o.npz:mine", X)
    assert list(np.load("o.npz")) == ["old", "rival"]


@pytest.mark.parametrize(("mode", "in_place"), [("a", False), ("a", True), ("r", True)])
def test_a_file_that_another_program_holds_is_left_alone(monkeypatch, mode, in_place):
    monkeypatch.setattr(hdf5_files, "_PATIENCE_S", 0.05)
    write("o.h5:x", X)
    script = f"import h5py; file = h5py.File('o.h5', '{mode}'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        before = snapshot()
        with pytest.raises(MachineError, match="locked"):
            write("o.h5:x", -X, force=True, in_place=in_place)
        assert snapshot() == before


def test_space_is_checked_first():
    petabytes = np.broadcast_to(np.float32(0), (2**25, 2**25))
    for ref in ("o.npy", "o.h5", "-"):
        transaction, _ = begin([ref], {"y": petabytes})
        with pytest.raises(MachineError, match="4 PiB"), transaction:
            transaction.check()
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ("nowhere/o.npy", {}, "no folder"),
        ("folder.npy", {"force": True}, "is a folder"),
        ("o.h5:g", {"force": True}, "is a group"),
        ("o.h5:g/x/y", {"force": True}, "is not a group"),
        ("o.h5:away/y", {"in_place": True}, "link to another file"),
        ("o.h5:dangling", {}, "already exists"),
        ("notes.h5", {"force": True}, "not HDF5"),
        ("new.npy", {"compress": "gzip"}, "--compress needs"),
        ("new.npz", {"compress": "zstd"}, "cannot hold zstd"),
        ("new.h5", {"compress": "rar"}, "gzip, lzf or zstd"),
        ("new.npz", {"in_place": True}, "--in-place"),
        pytest.param("locked.npy", {"force": True}, "read-only", marks=as_a_user),
    ],
)
def test_refusals_touch_nothing(spec, options, words):
    os.mkdir("folder.npy")
    Path("notes.h5").write_text("my only copy")
    Path("locked.npy").touch(0o444)
    h5py.File("other.h5", "w").close()
    with h5py.File("o.h5", "w") as file:
        file["g/x"], file["dangling"] = X, h5py.SoftLink("/nothing")
        file["away"] = h5py.ExternalLink("other.h5", "/")
    before = snapshot()
    transaction, _ = begin([spec], {"y": X}, **options)
    with pytest.raises(InputError) as caught, transaction:
        transaction.check()
    assert words in str(caught.value)
    assert snapshot() == before


@pytest.mark.parametrize("name", CONTAINERS)
def test_what_mktemp_leaves_is_an_empty_container(name):
    os.mkdir(name) if name == "o.zarr" else Path(name).touch()
    write(name, X)
    assert_same(load_plainly(f"{name}:y"), X)


def test_no_descriptor_is_left_open():
    def job():
        for ref in ("o.npy", "o.h5:y", "o.npz:y", "o.safetensors:y"):
            write(ref, X, force=True, compress="gzip" if "npz" in ref else None)
            load(ref)
        return len(os.listdir("/dev/fd"))

    assert job() == job()
