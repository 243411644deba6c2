"""NPY, NPZ, safetensors, raw dumps and Zarr, and files that are none of them."""

import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.lib import format as npy_format
from store_support import (
    MEMORY,
    assert_same,
    bfloat16_bits,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    python,
    read,
    refusal,
    values,
)

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.store.reader import Reader

X = values(4, 5, 6)
NUMPY_DTYPES = [name for name in DTYPES if DTYPES[name].in_numpy]


class Bomb:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    npy_format.write_array(buffer, array, version)
    return buffer.getvalue()


def npy_claiming(shape):
    buffer = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue() + bytes(8)


def safetensors_bytes(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_in_every_order(dtype):
    plain = np.abs(X).astype(dtype) * (1 + 2j if "complex" in dtype else True)
    swapped = plain.astype(plain.dtype.newbyteorder(">"))
    for array in (plain, swapped, np.asfortranarray(swapped), plain[0, 0, 0, ...], plain[:, :0]):
        np.save("x.npy", array)
        np.savez("x.npz", x=array)
        np.savez_compressed("z.npz", x=array)
        with h5py.File("x.h5", "w") as file:
            file["x"] = array
        for name in ("x.npy", "x.npz", "z.npz", "x.h5"):
            opened, got = read(name)
            assert opened.layout.dtype.name == dtype
            assert_same(got, array)


def test_fortran_order_has_its_true_strides():
    np.save("x.npy", np.asfortranarray(X))
    opened, _ = read("x.npy")
    assert (opened.layout.strides, opened.view) == ((1, 4, 20), False)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_old_and_new_headers():
    for version in ((1, 0), (2, 0), (3, 0)):
        Path("x.npy").write_bytes(npy_bytes(X, version))
        assert_same(load("x.npy"), X)
    Path("x.npy").write_bytes(npy_bytes(X).replace(b"(4, 5, 6)", b"(4L,5L,6)"))
    assert_same(load("x.npy"), X)


def test_a_second_array_in_an_npy_file_is_mentioned():
    Path("x.npy").write_bytes(npy_bytes(X) * 2)
    opened, got = read("x.npy")
    assert_same(got, X)
    assert "608 bytes after its first array" in opened.warnings[0]


def test_bfloat16_in_npy_must_be_named():
    bits = bfloat16_bits(X)
    np.save("x.npy", bits.view("V2"))
    assert "x.npy@bf16" in refusal("x.npy")
    opened, got = read("x.npy@bf16")
    assert opened.layout.dtype == BFLOAT16
    assert_same(got, bits)
    assert "2 bytes" in refusal("x.npy@f32")
    script = (
        "import sys; from tensorop_cli.store.reader import Reader\n"
        "with Reader(1) as reader: reader.open('x.npy@bf16').tensor.load()\n"
        "print({'ml_dtypes', 'h5py', 'zipfile'} & set(sys.modules))"
    )
    assert python(script).stdout.strip() == "set()"


def test_nothing_is_unpickled():
    np.save("objects.npy", np.array([Bomb()]))
    np.savez("objects.npz", bad=np.array([Bomb()]), good=X)
    Path("old.pt").write_bytes(pickle.dumps(Bomb(), 2))
    with zipfile.ZipFile("new.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Bomb()))
    os.mkdir("old.zarr")
    Path("old.zarr/.zarray").write_text('{"compressor": {"id": "pickle"}}')
    Path("old.zarr/0").write_bytes(pickle.dumps(Bomb()))
    for ref in ("objects.npy", "objects.npz:bad", "old.pt", "new.pt"):
        assert "never unpickles" in refusal(ref)
    assert "version 2" in refusal("old.zarr")
    assert_same(load("objects.npz:good"), X)
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty (0 bytes)"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"CDF\x01" + bytes(40), "netCDF-3"),
        (b"MATLAB 5.0 MAT-file" + bytes(200), "MATLAB"),
        (gzip.compress(npy_bytes(X)), "gzip"),
        (b"1.0, 2.0\n3.0, 4.0\n", "is text"),
        (X.tobytes(), "x.npy@f32:"),
        (npy_bytes(np.array(["a"])), "strings"),
        (npy_bytes(np.zeros(2, "f4,i2")), "records"),
        (npy_bytes(np.zeros(2, "datetime64[s]")), "datetime64"),
        (npy_claiming((2**40, 2**10)), "promises 4,503,599,627,370,496 bytes"),
        (npy_claiming((2**40, 2**40)), "past the limit"),
        (npy_claiming((-1, 2)), "damaged"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged"),
        ((2**31).to_bytes(8, "little") + b"{}", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_named_for_what_it_is(content, words):
    Path("x.npy").write_bytes(content)
    assert words in refusal("x.npy")


def whole_files():
    np.savez("x.npz", x=X)
    np.savez_compressed("z.npz", x=X)
    with h5py.File("x.h5", "w") as file:
        file["x"] = X
    header = {"x": {"dtype": "F32", "shape": X.shape, "data_offsets": [0, X.nbytes]}}
    made = [Path(name).read_bytes() for name in ("x.npz", "z.npz", "x.h5")]
    return [*made, npy_bytes(X), safetensors_bytes(header, X.tobytes())]


def test_content_decides_the_format():
    for content in whole_files():
        Path("misnamed.npy").write_bytes(content)
        assert_same(load("misnamed.npy"), X)


def test_a_file_cut_anywhere_is_refused():
    for content in whole_files():
        for size in range(9, len(content), 13):
            Path("cut").write_bytes(content[:size])
            assert "truncated" in refusal("cut"), (content[:8], size)


def test_damage_gives_values_or_a_message():
    rng = np.random.default_rng(0)
    # HDF5's own parser is not ours to harden.
    for content in (each for each in whole_files() if b"HDF" not in each[:4]):
        for _ in range(300):
            damaged = bytearray(content)
            damaged[rng.integers(-130, 130)] = rng.integers(256)
            Path("x").write_bytes(damaged)
            try:
                got = load("x")
            except InputError:
                continue
            if content.startswith(b"PK"):  # Only zip has a checksum.
                assert_same(got, X)


def test_a_zip_member_cannot_claim_more_than_it_could_hold():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_claiming((2**38,)))
        archive.getinfo("x.npy").file_size = 128 + 2**40
    assert "damaged" in listed("x.npz")["x"].problem


def test_npz_members_stream_within_the_budget():
    np.savez_compressed("z.npz", x=np.zeros(16 << 20, "f4"))
    script = (
        "import tracemalloc, numpy; from tensorop_cli.store.reader import Reader\n"
        "with Reader(1 << 20) as reader:\n"
        "    x = reader.open('z.npz').tensor; tracemalloc.start()\n"
        "    for start in (15 << 20, 0): assert not x.tile(((start, 1000),)).load().any()\n"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    assert int(python(script).stdout) < 8 << 20


def test_slices_of_npz_members():
    for save in (np.savez, np.savez_compressed):
        save("x.npz", **{"a/b": np.asfortranarray(X), "c": X})
        assert_same(load("x.npz:a/b[1,::-2]"), X[1, ::-2])
        assert_same(load("x.npz:c.npy[:2]"), X[:2])


def test_raw_dumps():
    X.tofile("dump.bin")
    for shape in ("4,5,6", "4x5x6", "[4,5,6]", "(4, 5, 6)", "torch.Size([4, 5, 6])"):
        assert_same(load(f"dump.bin@float32:{shape}"), X)
        assert_same(load(f"dump.bin@f32:{shape}[1,:,::2]"), X[1, :, ::2])
    for shape, needed in (("4,5", "80"), ("4,5,7", "560")):
        assert "has 480 bytes" in (message := refusal(f"dump.bin@f32:{shape}"))
        assert f"takes {needed}" in message
    assert "dtype of 4 bytes" in refusal("dump.bin@f16:4,5,6")
    np.save("x.npy", X)
    assert "It is NPY" in refusal("x.npy@f32:4,5,6")


def test_pipes_are_read_late_and_once(monkeypatch):
    stdin = io.BytesIO(npy_bytes(np.asfortranarray(X.astype(">f4"))))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(stdin))
    with Reader(MEMORY) as reader:
        whole, part = reader.open("-"), reader.open("-[2]")
        assert (stdin.tell(), whole.path) == (128, None)
        for _ in range(2):
            assert_same(part.tensor.load(), X[2])
            assert_same(whole.tensor.load(), X)


@pytest.mark.parametrize(
    ("ref", "content", "words"),
    [
        ("-", npy_bytes(X)[:-4], "only 476 follow"),
        ("-", b"", "standard input is empty"),
        ("-", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5, which cannot be read from a pipe"),
        ("-@f32:4,5", X.tobytes(), "has 480 bytes"),
    ],
    ids=range(4),
)
def test_bad_pipes(monkeypatch, ref, content, words):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert words in refusal(ref)


def test_safetensors_from_its_library():
    library = pytest.importorskip("safetensors.numpy")
    arrays = {f"m.{name}": np.abs(X).astype(name) for name in NUMPY_DTYPES if name != "complex128"}
    arrays |= {"scalar": np.array(2.5), "empty": X[:0]}
    library.save_file(arrays, "x.safetensors", {"format": "pt"})
    assert set(listed("x.safetensors")) == set(arrays)
    for key, array in arrays.items():
        assert_same(load(f"x.safetensors:{key}"), array)


def test_safetensors_small_floats_and_false_claims():
    bits = bfloat16_bits([1, -2])
    header = {
        "bf": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},
        "f8": {"dtype": "F8_E8M0", "shape": [2], "data_offsets": [4, 6]},
        "liar": {"dtype": "F32", "shape": [2**40], "data_offsets": [6, 10]},
    }
    Path("x").write_bytes(safetensors_bytes(header, bits.tobytes() + bytes(6)))
    assert read("x:bf")[0].layout.dtype == BFLOAT16
    assert_same(load("x:bf"), bits)
    assert "F8_E8M0" in refusal("x:f8")
    assert "has 4 bytes" in refusal("x:liar")
    header["f8"]["data_offsets"] = [2, 4]
    Path("x").write_bytes(safetensors_bytes(header, bytes(10)))
    assert "damaged" in refusal("x:bf")


def test_zarr_from_its_library():
    zarr = pytest.importorskip("zarr")
    big = zarr.codecs.BytesCodec(endian="big")
    zarr.create_array("x.zarr", name="a/plain", data=X, chunks=(3, 2, 4))
    zarr.create_array("x.zarr", name="a/sharded", data=X, chunks=(1, 5, 3), shards=(2, 5, 6))
    zarr.create_array("x.zarr", name="big", data=X, serializer=big)
    zarr.create_array("x.zarr", name="scalar", data=np.array(1.5))
    zarr.create_array("x.zarr", name="text", shape=(2,), dtype=str)
    zarr.create_array("root.zarr", data=X)
    for ref in ("x.zarr:a/plain", "x.zarr/:/a/sharded", "x.zarr:big", "root.zarr", "x.zarr/big"):
        assert_same(load(ref), X)
        assert_same(load(f"{ref}[::-1,1,1::2]"), X[::-1, 1, 1::2])
    assert_same(load("x.zarr:scalar"), np.array(1.5))
    entries = listed("x.zarr")
    assert list(entries) == ["a/plain", "a/sharded", "big", "scalar", "text"]
    assert (entries["a/sharded"].chunks, entries["a/plain"].filters) == ((1, 5, 3), ("zstd",))
    assert "string" in refusal("x.zarr:text")
    assert "no tensor" in refusal("x.zarr:../root.zarr")
    Path("x.zarr/a/plain/c/0/0/0").write_bytes(b"rubbish")
    assert "damaged" in refusal("x.zarr:a/plain")


def test_zarr_bfloat16_extension():
    zarr = pytest.importorskip("zarr")
    array = zarr.create_array("x.zarr", shape=(4,), chunks=(2,), dtype="uint16")
    array[:2] = bfloat16_bits([1.5, -2])
    metadata = Path("x.zarr/zarr.json")
    node = json.loads(metadata.read_text()) | {"data_type": "bfloat16", "fill_value": 3.0}
    metadata.write_text(json.dumps(node))
    opened, got = read("x.zarr")
    assert opened.layout.dtype == BFLOAT16
    assert_same(got, bfloat16_bits([1.5, -2, 3, 3]))
