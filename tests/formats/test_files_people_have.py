"""Files as people have them, through the command: the right values, or the cause of refusal."""

import json
import os
import pickle
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from store_support import (
    assert_same,
    bfloat16_bits,
    float_type,
    load_all_plainly,
    make_virtual,
    save_plainly,
    store_bits,
    values,
)

from tensorop_cli.core.version import VERSION

X = values(20, 300)
BITS = bfloat16_bits(X)
HALVED = (BITS.astype("u4") << 16).view("f4")
PACKED = X.astype("i2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    arrays = {
        "fortran": np.asfortranarray(X.astype(">f4")),
        "scalar": X[0, 0],
        "empty": X[:0],
        "bf16": BITS.view("V2"),
        "objects": np.array([{}]),
        "plain": X,
    }
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    plain = (folder / "plain.npy").read_bytes()
    contents = {
        "python2.npy": plain.replace(b"(20, 300), } ", b"(20L, 300L),}"),
        "misnamed.h5": plain,
        "cut.npy": plain[:-1],
        "boastful.npy": plain.replace(b"(20, 300), }" + b" " * 12, b"(20000000000000, 300), }"),
        "nothing.npy": b"",
        "model.pt": pickle.dumps(X, 2),
        "lfs.safetensors": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "classic.nc": b"CDF\x01" + bytes(60),
        "dump.bin": X.tobytes(),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with h5py.File(folder / "a.h5", "w", userblock_size=512) as file:
        store_bits(file, "bf16", float_type(2, (15, 7, 8, 0, 7), 127), BITS)
        store_bits(file, "f8", float_type(1, (7, 4, 3, 0, 4), 3), np.arange(4, dtype="u1"))
        file["opaque"], file["keras"], file["packed"] = BITS.view("V2"), BITS.view("V2"), PACKED
        file["keras"].attrs["dtype"] = "bfloat16"
        file["packed"].attrs.update(scale_factor=0.5, _FillValue=-1, _Unsigned="true")
        for name in ("Blosc", "Zstd", "LZ4"):
            file.create_dataset(name, data=X, chunks=(7, 100), **getattr(hdf5plugin, name)())
        file.create_dataset("unwritten", (30,), "f4", fillvalue=3)
        file["dangling"], file["loop"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/loop")
        file["null"], file["text"], file["x"] = h5py.Empty("f4"), "words", X
        file["matlab"], file["matlab_empty"] = X, np.array([0, 3], "u8")
        file["matlab"].attrs["MATLAB_class"] = np.bytes_("single")
        file["matlab_empty"].attrs.update(MATLAB_class=np.bytes_("single"), MATLAB_empty=1)
    make_virtual(folder / "virtual.h5", ["a.h5", "a.h5"])
    make_virtual(folder / "holed.h5", ["a.h5", "gone.h5"])
    (folder / "cut.h5").write_bytes((folder / "a.h5").read_bytes()[:-100])
    return folder


@pytest.mark.parametrize(
    ("ref", "want", "warning"),
    [
        ("fortran.npy", X, None),
        ("scalar.npy", X[0, 0], None),
        ("empty.npy", X[:0], None),
        ("python2.npy", X, None),
        ("misnamed.h5", X, None),
        ("bf16.npy@bf16", HALVED, None),
        ("dump.bin@f32:20x300", X, None),
        ("a.h5:bf16", HALVED, None),
        ("a.h5:keras", HALVED, None),
        ("a.h5:opaque@bf16", HALVED, None),
        ("a.h5:Blosc", X, None),
        ("a.h5:Zstd", X, None),
        ("a.h5:LZ4", X, None),
        ("virtual.h5", np.vstack([X, X]), None),
        ("a.h5:unwritten", np.full(30, 3, "f4"), "never written"),
        ("a.h5:packed", PACKED.astype("f4"), "scale_factor, _FillValue and _Unsigned"),
        ("a.h5:matlab", X, "300x20 in MATLAB"),
        ("a.h5:matlab_empty", np.zeros((3, 0), "f4"), "0x3 in MATLAB"),
    ],
)
def test_the_right_values(cli, folder, ref, want, warning):
    argv = ["broadcast", folder / ref, "--to", want.shape, "--out-dtype", "f32", "-o", "y.npy"]
    outcome = cli(*argv, "--memory", "64KiB", "--json")
    assert outcome.record["inputs"]["x"]["shape"] == list(want.shape)
    assert_same(np.load("y.npy"), want)
    assert warning in outcome.stderr if warning else outcome.stderr == ""


@pytest.mark.parametrize(
    ("ref", "words"),
    [
        ("bf16.npy", "bf16.npy@bf16"),
        ("a.h5:opaque", "a.h5:opaque@bf16"),
        ("a.h5:f8", "8-bit floats (E3M4)"),
        ("objects.npy", "pickled Python objects"),
        ("model.pt", "a Python pickle"),
        ("lfs.safetensors", "Git LFS pointer"),
        ("classic.nc", "netCDF-3"),
        ("cut.npy", "truncated"),
        ("cut.h5:x", "truncated"),
        ("boastful.npy", "promises 24,000,000,000,000,000 bytes"),
        ("nothing.npy", "0 bytes"),
        ("dump.bin", "give its dtype and shape"),
        ("dump.bin@f16:20,300", "has 24,000 bytes, but float16 of shape (20, 300) takes 12,000"),
        ("a.h5:dangling", "a dangling link to /nowhere"),
        ("a.h5:loop", "a looping link"),
        ("a.h5:null", "a null dataspace"),
        ("a.h5:text", "strings"),
        ("holed.h5", "gone.h5 is missing"),
        ("a.h5:zstd", "nearest first: Zstd"),
        ("a.h5", "Keys: Blosc, LZ4, Zstd"),
    ],
)
def test_a_refusal_names_the_cause(cli, folder, ref, words):
    outcome = cli("norm", folder / ref, "-o", "y.npy")
    assert (outcome.code, outcome.stdout, os.listdir()) == (2, "", [])
    assert words in outcome.stderr


@pytest.mark.parametrize("name", ["fortran.npy", "packed.npz", "gzip.h5", "a.safetensors"])
def test_a_large_file_stays_within_the_budget(cli, name):
    x = np.tile(values(1, 2048).round(), (1024, 1))
    if name == "fortran.npy":
        np.save(name, np.asfortranarray(x))
    elif name == "packed.npz":
        np.savez_compressed(name, x=x)
    elif name == "gzip.h5":
        with h5py.File(name, "w") as file:
            file.create_dataset("x", data=x, chunks=(1024, 16), compression="gzip")
    else:
        save_plainly(name, {"x": x})
    for argv in (["layernorm", name, "-o", "y.npz", "-f"], ["inspect", name, "--stats"]):
        assert cli(argv[0], f"{name}[:2]", *argv[2:]).code == 0  # The imports are not counted.
        tracemalloc.start()
        outcome = cli(*argv, "--memory", "3MiB")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert outcome.code == 0 and peak < 3 << 20, (argv, peak)


@pytest.mark.parametrize(
    "target",
    ["o.npz", "o.npz gzip", "o.safetensors", "o.h5", "o.h5 gzip", "o.h5 lzf", "o.h5 zstd"],
)
def test_outputs_open_in_their_own_libraries(cli, folder, target):
    name, *compress = target.split()
    flags = ["-o", name, *(f"--compress={each}" for each in compress)]
    assert cli("layernorm", folder / "fortran.npy", *flags).code == 0
    assert cli("permute", folder / "a.h5:x", "--dims", "1,0", "-o", f"{name}:t").code == 0
    found, wide = load_all_plainly(name), X.astype("f8")
    assert found.keys() == {"y", "mean", "rstd", "t"}
    assert_same(found["t"], X.T)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    np.testing.assert_array_max_ulp(found["y"], want.astype("f4"), 1)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
@pytest.mark.parametrize("flags", [[], ["--compress", "gzip"]])
@pytest.mark.parametrize(("ref", "want"), [("a.h5:x", X), ("a.h5:bf16", BITS)])
def test_h5dump_gives_the_values_back(cli, folder, ref, want, flags):
    assert cli("permute", folder / ref, "--dims", "1,0", "-o", "o.h5:g/y", *flags).code == 0
    dump = ["h5dump", "-d", "/g/y", "-b", "FILE", "-o", "y.bin", "o.h5"]
    subprocess.run(dump, check=True, capture_output=True)
    assert Path("y.bin").read_bytes().startswith(want.T.tobytes())


def test_an_output_records_its_making_and_not_the_inputs_attributes(cli, folder):
    assert cli("norm", folder / "a.h5:packed", "--p", 3, "-o", "o.h5").code == 0
    with h5py.File("o.h5") as file:
        attributes = dict(file["y"].attrs)
    assert json.loads(attributes.pop("tensorop_params"))["p"] == 3
    assert attributes == {"tensorop_op": "norm", "tensorop_version": VERSION}


def test_a_broadcast_of_petabytes_is_refused_before_it_starts(cli, folder):
    outcome = cli("broadcast", folder / "plain.npy", "--to", "1000000000000,20,300", "-o", "y.npy")
    assert (outcome.code, os.listdir()) == (3, [])
    assert "21.3 PiB of disk space" in outcome.stderr
