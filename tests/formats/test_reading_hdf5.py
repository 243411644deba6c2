"""HDF5 as frameworks, netCDF and MATLAB write it, and the traps in reading it."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t
from store_support import (
    assert_same,
    bfloat16_bits,
    float_type,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    make_virtual,
    python,
    read,
    refusal,
    store_bits,
    values,
)

from tensorop_cli.core.dtypes import BFLOAT16
from tensorop_cli.store.reader import Reader

X = values(40, 300)


def test_bfloat16_in_each_of_its_forms():
    bits, fields = bfloat16_bits(X), (15, 7, 8, 0, 7)
    with h5py.File("x.h5", "w") as file:
        store_bits(file, "real", float_type(2, fields, 127), bits)
        store_bits(file, "packed", float_type(2, fields, 127), bits, compression="gzip")
        store_bits(file, "big", float_type(2, fields, 127, h5t.IEEE_F32BE), bits.byteswap())
        file["opaque"] = bits.view("V2")
        file["keras"] = bits.view("V2")
        file["keras"].attrs["dtype"] = "bfloat16"
    for key in ("real", "packed", "big", "keras", "opaque@bf16"):
        opened, got = read(f"x.h5:{key}")
        assert opened.layout.dtype == BFLOAT16
        assert_same(got, bits)
    assert "x.h5:opaque@bf16" in refusal("x.h5:opaque")


def test_eight_bit_floats_are_known_by_their_fields():
    bits = np.arange(4, dtype="u1")
    with h5py.File("x.h5", "w") as file:
        store_bits(file, "a", float_type(1, (7, 3, 4, 0, 3), 7), bits)
        store_bits(file, "b", float_type(1, (7, 2, 5, 0, 2), 15), bits)
        store_bits(file, "c", float_type(1, (7, 4, 3, 0, 4), 3), bits)
    assert [read(f"x.h5:{key}")[0].layout.dtype.short for key in "ab"] == ["f8e4m3fn", "f8e5m2"]
    assert "8-bit floats (E3M4)" in refusal("x.h5:c")
    assert_same(load("x.h5:a@u8"), bits)


def test_odd_widths_are_converted():
    want = np.array([-5, 0, 2047], "i2")
    twelve_bits = h5t.STD_I16BE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(3)
    with h5py.File("x.h5", "w") as file:
        for key, stored in (("i", twelve_bits), ("f", float_type(3, (23, 16, 7, 0, 16), 63))):
            dataset = h5d.create(file.id, key.encode(), stored, h5s.create_simple((3,)))
            dataset.write(h5s.ALL, h5s.ALL, want)
    assert_same(load("x.h5:i"), want)
    assert_same(load("x.h5:f"), want.astype("f8"))


def test_plugins_load_only_when_needed():
    plugin = pytest.importorskip("hdf5plugin")
    filters = {"blosc": plugin.Blosc(), "zstd": plugin.Zstd(), "lz4": plugin.LZ4()}
    np.save("x.npy", X)
    with h5py.File("x.h5", "w") as file:
        for key, settings in {"gzip": {"compression": "gzip"}, **filters}.items():
            file.create_dataset(key, data=X, chunks=(16, 300), **settings)
    script = (
        "import sys, numpy; from tensorop_cli.store.reader import Reader\n"
        "for key in sys.argv[1:]:\n"
        "    with Reader(1 << 20) as reader: got = reader.open('x.h5:' + key).tensor.load()\n"
        "    print((got == numpy.load('x.npy')).all(), 'hdf5plugin' in sys.modules)"
    )
    lines = python(script, "gzip", *filters).stdout.splitlines()
    assert lines == ["True False", *["True True"] * 3]
    assert [listed("x.h5")[key].filters for key in filters] == [(key,) for key in filters]


def test_an_unknown_filter_is_named():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (4,), "f4", compression=54321, allow_unknown_filter=True)
    assert "filter 54321" in refusal("x.h5")


def test_gzip_chunks_that_are_absent_unfiltered_or_damaged():
    want = np.full((60, 300), 7, "f4")
    want[:40] = X
    with h5py.File("x.h5", "w") as file:
        settings = {"chunks": (20, 300), "compression": "gzip", "fillvalue": 7}
        for key in ("x", "bad"):
            file.create_dataset(key, want.shape, "f4", **settings)[:20] = X[:20]
        file["x"].id.write_direct_chunk((20, 0), X[20:].tobytes(), filter_mask=1)
        file["bad"].id.write_direct_chunk((20, 0), b"rubbish")
    for rows in ("0:20", "20:40", "40:60", "0:60"):
        assert_same(load(f"x.h5:x[{rows}]"), want[slice(*map(int, rows.split(":")))])
    assert "x.h5:bad is damaged" in refusal("x.h5:bad")
    assert_same(load("x.h5:bad[:20]"), X[:20])


def test_a_chunk_past_the_budget_is_mentioned():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=X.shape, compression="gzip")
    with Reader(1000) as reader:
        opened = reader.open("x.h5")
        assert opened.tensor.storage.grain(opened.layout) == X.shape
        assert "--memory" in opened.warnings[0]


def test_a_listing_survives_whatever_is_in_the_file():
    with h5py.File("other.h5", "w") as file:
        file["far"] = X[1]
    with h5py.File("x.h5", "w") as file:
        file["a/dangling"] = h5py.SoftLink("/nowhere")
        file["a/loop"] = h5py.SoftLink("/a/loop")
        file["a/up"] = file["a"]
        file["lost"] = h5py.ExternalLink("lost.h5", "/x")
        file["far"] = h5py.ExternalLink("other.h5", "/far")
        file["null"] = h5py.Empty("f4")
        file["text"] = "words"
        file["type"] = np.dtype("f4")
        file["records"] = np.zeros(2, [("a", "f4"), ("b", "i2")])
        file[b"caf\xe9"] = file["z"] = X[0]
        file["near"] = h5py.SoftLink("/z")
    problems = {key: entry.problem for key, entry in listed("x.h5").items()}
    assert problems == {
        "a/dangling": "a dangling link to /nowhere",
        "a/loop": "a looping link to /a/loop",
        "a/up": "a link to a group",
        "lost": "a dangling link to lost.h5:/x",
        "null": "a null dataspace, with no shape and no values",
        "text": "an array of strings",
        "type": "a named datatype",
        "records": "an array of records with the fields a, b",
        **dict.fromkeys(["far", "near", "z", "caf\udce9"]),
    }
    for key, problem in problems.items():
        if problem is None:
            assert_same(load(f"x.h5:{key}"), X[1 if key == "far" else 0])
        elif key != "a/up":
            assert problem in refusal(f"x.h5:{key}")


def test_virtual_datasets_need_all_their_sources():
    os.mkdir("set")
    for name, part in (("a", X[:20]), ("b", X[20:])):
        with h5py.File(f"set/{name}.h5", "w") as file:
            file["x"] = part
    make_virtual("set/v.h5", ["a.h5", "b.h5"])
    make_virtual("set/outer.h5", ["v.h5"], rows=40)
    assert_same(load("set/v.h5[::3]"), X[::3])
    assert_same(load("set/outer.h5"), X)
    with h5py.File("set/b.h5", "w") as file:
        file["x"] = X[:5]
    assert "b.h5:x, of shape (5, 300), is smaller" in refusal("set/v.h5")
    h5py.File("set/b.h5", "w").close()
    assert "source b.h5:x is missing" in refusal("set/v.h5")
    os.remove("set/b.h5")
    for name in ("set/v.h5", "set/outer.h5"):
        assert "source file b.h5 is missing" in refusal(name)
    make_virtual("self.h5", ["."])
    assert "back to itself" in refusal("self.h5")


def test_external_raw_storage_must_be_whole():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, external=[("x.dat", 0, h5py.h5f.UNLIMITED)])
    assert_same(load("x.h5"), X)
    os.truncate("x.dat", 100)
    assert "x.dat, which has 100 bytes of the 48,000" in refusal("x.h5")
    os.remove("x.dat")
    assert "missing" in refusal("x.h5")


def test_behind_a_user_block():
    with h5py.File("x.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (30,), "f4", fillvalue=3)
        file["x"] = X
    assert_same(load("x.h5:x"), X)
    opened, got = read("x.h5:unwritten")
    assert_same(got, np.full(30, 3, "f4"))
    assert "never written" in opened.warnings[0]


def test_a_shape_larger_than_the_data_is_refused():
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.zeros(0x1234, "f4")
    size, claim = ((0x1234).to_bytes(8, "little"), (2**40).to_bytes(8, "little"))
    Path("x.h5").write_bytes(Path("x.h5").read_bytes().replace(size, claim))
    assert "damaged" in refusal("x.h5:x")


def test_a_damaged_root_group_is_refused(cli):
    with h5py.File("x.h5", "w", libver="latest") as file:
        file["x"] = X
    Path("x.h5").write_bytes(Path("x.h5").read_bytes().replace(b"OHDR\2", b"OHDR\7", 1))
    np.save("x.npy", X)
    for argv in (["inspect", "x.h5"], ["norm", "x.npy", "-o", "x.h5"]):
        assert "x.h5 is a damaged" in cli(*argv).stderr


def test_netcdf_packing_is_not_applied():
    stored = np.array([-1, 5], "i2")
    with h5py.File("x.nc", "w") as file:
        file["x"] = stored
        file["x"].attrs.update(scale_factor=0.5, _FillValue=-1, _Unsigned="true")
    opened, got = read("x.nc")
    assert_same(got, stored)
    assert "scale_factor, _FillValue and _Unsigned" in opened.warnings[0]


def test_matlab():
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        file["x"], file["empty"], file["s"] = X, np.array([0, 3], "u8"), np.array([[104]], "u2")
        file["empty"].attrs["MATLAB_empty"] = np.uint8(1)
        for key, kind in (("x", b"single"), ("empty", b"double"), ("s", b"char")):
            file[key].attrs["MATLAB_class"] = np.bytes_(kind)
    with open("x.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    opened, got = read("x.mat:x")
    assert_same(got, X)
    assert "300x40 in MATLAB" in opened.warnings[0]
    assert_same(load("x.mat:empty"), np.zeros((3, 0)))
    assert "MATLAB char" in refusal("x.mat:s")


def test_an_open_input_outlives_its_replacement():
    for name, array in (("x.h5", X), ("new.h5", -X)):
        with h5py.File(name, "w") as file:
            file["x"] = array
    with Reader(1 << 20) as reader:
        listing = reader.listing("x.h5")
        os.replace("new.h5", "x.h5")
        assert_same(listing.open(listing.entries[0]).tensor.load(), X)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux's peak memory")
def test_partly_read_chunks_do_not_pile_up():
    with h5py.File("x.h5", "w") as file:
        zeros = np.zeros((4096, 4096), "f4")
        file.create_dataset("x", data=zeros, chunks=(64, 512), compression="lzf")
    script = (
        "import re; from tensorop_cli.cli.main import run\n"
        "for rows in ('0:64', ':'):\n"
        "    run(['norm', f'x.h5[{rows},::50]', '--memory', '4MiB', '-q'])\n"
        "    print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    before, after = map(int, python(script).stdout.split())
    assert (after - before) << 10 < zeros.nbytes / 4
