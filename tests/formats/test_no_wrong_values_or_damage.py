"""Files that once gave wrong values without a word, or were damaged by what was added to them."""

import os
import time
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from store_support import (
    assert_same,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    read,
    refusal,
    save_plainly,
    snapshot,
    values,
)

from tensorop_cli.formats.base import archive

netcdf = pytest.importorskip("netCDF4")
X = values(4, 3)
FLOAT8 = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"dtype": ">f4"}], ids=str)
@pytest.mark.parametrize("key", ["x", "virtual", "unwritten"])
def test_what_was_never_written_reads_as_zero(cli, options, key):
    options = {"dtype": "f4", "fill_time": "never", **options}
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (64, 512), chunks=(4, 512), **options)[:20] = 7
        file.create_dataset("unwritten", (64, 512), **options)
        layout = h5py.VirtualLayout((64, 512), "f4")
        layout[:] = h5py.VirtualSource(file["x"])
        file.create_virtual_dataset("virtual", layout)
    weight = np.full((64, 512), 0.0 if key == "unwritten" else 7.0, "f4")
    weight[20:] = 0
    done = cli("permute", f"a.h5:{key}", "--dims", "0,1", "-o", "y.npy", "--memory", "128KiB")
    assert_same(np.load("y.npy"), weight)
    assert key == "virtual" or "written" in done.stderr


@pytest.fixture
def nc():
    np.save("x.npy", X)
    with netcdf.Dataset("a.nc", "w") as file:
        for name, size in {"c": 3, "bare": 2, "t": None}.items():
            file.createDimension(name, size)
        file.createVariable("c", "f4", ("c",))[:] = 1
        file.createVariable("t", "f4", ("t",))[:3] = 1
        file.createVariable("short", "f4", ("t", "c"))[:2] = X[:2]
        file.createVariable("long", "f4", ("t", "c"))[:4] = X


@pytest.mark.parametrize(
    "flags",
    [
        "a.nc:c -f",
        "a.nc:c -f --in-place",
        "a.nc:bare -f",
        "a.nc:y --out-dtype f16",
        "new.nc:y --out-dtype bf16",
        "renamed.h5:y --out-dtype f16",
        "a.nc:y --compress lzf",
        "a.nc:" + "y" * 300,
        "a.nc:y\udcff",
    ],
    ids=lambda flags: ascii(flags[:30]),
)
def test_what_would_damage_netcdf_is_refused(nc, cli, flags):
    Path("renamed.h5").write_bytes(Path("a.nc").read_bytes())
    before = snapshot()
    assert cli("norm", "x.npy", "-o", *flags.split()).code == 2
    assert snapshot() == before


@pytest.mark.parametrize("ref", ["a.nc:long", "a.nc:g/h/y", "new.nc:g/y"])
@pytest.mark.parametrize("in_batch", [False, True])
def test_netcdf_still_reads_and_adds_to_what_we_wrote(nc, cli, ref, in_batch):
    line = f"permute x.npy --dims 1,0 -f -o {ref}"
    assert (cli("batch", "-", stdin=line.encode()) if in_batch else cli(*line.split())).code == 0
    path, key = ref.split(":")
    with netcdf.Dataset(path, "a") as file:
        np.testing.assert_array_equal(file[key][:], X.T)
        file.createVariable("more", "f4")
    with h5py.File("a.nc") as file:
        users = [file[reference].name for reference, _ in file["c"].attrs["REFERENCE_LIST"]]
    assert users == ["/short"] + ["/long"] * (key != "long")


def test_bare_dimensions_and_short_variables(nc):
    entries = listed("a.nc")
    assert "netCDF dimension" in entries["bare"].problem
    assert "2 of the 4" in read("a.nc:short")[0].warnings[0]
    assert "3 of the 4" in entries["t"].warnings[0]
    assert not entries["long"].warnings and not entries["c"].warnings


@pytest.mark.parametrize("path", ["o.safetensors", "o.npz", "o.zarr"])
def test_a_key_that_is_not_utf8_is_refused(cli, path):
    np.save("x.npy", X)
    done = cli("norm", "x.npy", "-o", f"{path}:b\udcff")
    assert (done.code, "not UTF-8" in done.stderr, os.path.exists(path)) == (2, True, False)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_slice_of_a_damaged_member_fails_its_checksum_or_warns(monkeypatch, save):
    array = np.random.default_rng(0).integers(0, 256, (300, 100), np.uint8)
    save("a.npz", x=array)
    data = bytearray(Path("a.npz").read_bytes())
    data[-1000] ^= 1
    Path("a.npz").write_bytes(data)
    assert "damaged" in refusal("a.npz:x[0]")
    monkeypatch.setattr(archive, "ALWAYS_CHECKED_BYTES", 1000)
    opened, got = read("a.npz:x[0]")
    assert_same(got, array[0])
    assert "checksum" in opened.warnings[0]


@pytest.mark.parametrize(
    ("before", "after"), [(b" ", b""), (b"\n\t", b""), (b"", b"\0"), (b"x", b"")]
)
def test_safetensors_is_taken_or_refused_as_by_its_library(before, after):
    data = safetensors.numpy.save({"x": X})
    length = int.from_bytes(data[:8], "little") + len(before)
    Path("a.safetensors").write_bytes(length.to_bytes(8, "little") + before + data[8:] + after)
    try:
        want = safetensors.numpy.load_file("a.safetensors")["x"]
    except safetensors.SafetensorError:
        assert refusal("a.safetensors")
    else:
        assert_same(load("a.safetensors"), want)


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_is_compared_and_computed_by_its_values(cli, name):
    torch, saver = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    codes = (
        torch.arange(256, dtype=torch.uint8).reshape(-1, 1).view(getattr(torch, f"float8_{name}"))
    )
    saver.save_file({"x": codes}, "a.safetensors")
    np.save("want.npy", codes.float())
    assert cli("compare", "a.safetensors:x", "want.npy").code == 0
    assert cli("norm", "a.safetensors", "-o", "y.npy").code == 0
    np.testing.assert_array_equal(np.load("y.npy"), np.abs(np.load("want.npy")), strict=True)
    assert cli("permute", "a.safetensors", "--dims", "1,0", "-o", "b.safetensors").code == 0
    moved = saver.load_file("b.safetensors")["y"]
    assert moved.dtype == codes.dtype and moved.view(torch.uint8).tolist() == [list(range(256))]


def test_an_npy_of_e5m2_names_its_dtype(cli):
    array = np.array([0.0, 1.5, np.inf], ml_dtypes.float8_e5m2)
    np.savez("a.npz", x=array)
    np.savez("b.npz", x=array * np.array([-1, 1, 1], array.dtype))
    assert read("a.npz")[0].layout.dtype.name == "float8_e5m2"
    assert cli("compare", "a.npz", "b.npz").code == 0


@pytest.mark.parametrize("path", ["a.npz", "a.safetensors"])
def test_a_remembered_index_is_dropped_when_its_file_changes(path):
    for key, pause in (("a", 0.05), ("b", 0), ("c", 0)):
        save_plainly(path, {key: X})
        time.sleep(pause)
        assert list(listed(path)) == [key]
