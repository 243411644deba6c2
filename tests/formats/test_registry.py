"""A new format needs only its module and its row, and a new dtype is stored rightly or refused."""

import os
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
from store_support import (
    assert_same,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    read,
    refusal,
    values,
    write,
)

from tensorop_cli.core import dtypes
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.formats import registry
from tensorop_cli.formats.base.container import Container, Entry
from tensorop_cli.formats.base.format import Format
from tensorop_cli.formats.base.output import Output, SingleOutput
from tensorop_cli.tensors.flat import FileStorage

X = values(3, 4)
CODES = np.arange(256, dtype=np.uint8)


class Bytes(Container):
    keyed = False

    def entries(self, group=""):
        yield Entry("", Layout.dense(dtypes.DTYPES["uint8"], (self.source.size,)))

    def storage(self, entry, view):
        return FileStorage(self.source.descriptor, self.source.name)


class MarkedZip(Bytes):
    @staticmethod
    def recognises(source):
        return source.peek(30, 4) == b"mark"


class Folder(Container):
    def entries(self, group=""):
        return map(self.entry, sorted(os.listdir(self.source.path)))

    def entry(self, key):
        if key not in os.listdir(self.source.path):
            return None
        return next(self._file(key).entries())._replace(key=key)

    def storage(self, entry, view):
        return self._file(entry.key).storage(next(self._file(entry.key).entries()), view)

    def _file(self, key):
        return self.opener.container(os.path.join(self.source.path, key))


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorop_cli.formats.toy", sys.modules[__name__])
    return lambda row: monkeypatch.setattr(registry, "FORMATS", (row, *registry.FORMATS))


@pytest.mark.parametrize("format", registry.FORMATS, ids=str)
def test_each_row_names_its_classes(format):
    assert issubclass(registry.load_class(format.container), Container)
    if format.output:
        kind = Output if format.keyed else SingleOutput
        assert issubclass(registry.load_class(format.output), kind)
        assert registry.format_by_suffix(f"out{format.suffixes[0]}") == format


def test_a_format_known_by_its_suffix(register):
    register(Format("Toy", "toy:Bytes", suffixes=(".toy",), known_by_suffix=True, keyed=False))
    CODES.tofile("x.toy")
    opened, got = read("x.toy[::2]")
    assert opened.format == "Toy"
    assert_same(got, CODES[::2])


def test_a_format_that_shares_a_signature(register):
    register(Format("Toy", "toy:MarkedZip", signatures=(b"PK\3\4",), keyed=False))
    with zipfile.ZipFile("marked.npz", "w") as archive:
        archive.writestr("mark", "")
    np.savez("plain.npz", x=X)
    Path("words.txt").write_text("words")
    assert [read(path)[0].format for path in ("marked.npz", "plain.npz")] == ["Toy", "NPZ"]
    assert "not Toy, NPY, " in refusal("words.txt")


def test_a_folder_of_files_in_other_formats(register):
    register(Format("Toy", "toy:Folder", is_folder=True))
    os.mkdir("dump")
    np.save("dump/a.npy", X)
    np.savez("dump/b.npz", x=-X)
    assert list(listed("dump")) == ["a.npy", "b.npz"]
    assert_same(load("dump:a.npy"), X)
    assert_same(load("dump:b.npz[1]"), -X[1])


@pytest.mark.parametrize("ref", ["o.npy", "o.npz:y", "o.h5:y", "o.zarr:y", "o.safetensors:y"])
@pytest.mark.parametrize("name", ["e5m2", "e4m3fn", "e4m3fnuz"])
def test_float8_reads_back_or_is_refused(ref, name):
    if "zarr" in ref and find_spec("zarr") is None:
        pytest.skip("needs zarr")
    dtype = dtypes.parse_dtype(name)
    if "h5" in ref and "fnuz" in name:
        with pytest.raises(InputError, match=f"cannot hold {dtype}"):
            write(ref, CODES, dtype.name)
        return
    warnings = write(ref, CODES, dtype.name)
    if ".np" in ref:
        assert f"{ref}@{dtype.short}" in warnings[0]
        assert f"{ref}@{dtype.short}" in refusal(ref)
        ref += f"@{dtype.short}"
    opened, got = read(ref)
    assert opened.layout.dtype == dtype
    assert_same(got, CODES)


def test_hdf5_itself_reads_the_values_of_a_new_float():
    write("o.h5:y", CODES, "float8_e5m2")
    with h5py.File("o.h5") as file:
        got = file["y"].astype("f4")[:]
    # E5M2 is the upper byte of a float16.
    np.testing.assert_array_equal(got, (CODES.astype(np.uint16) << 8).view(np.float16))
