"""A listing reuses what the library said of one dataset for those with the same header."""

import itertools

import h5py
import numpy as np
import pytest
from store_support import in_tmp_path  # noqa: F401

from tensorop_cli.formats.hdf5 import reading as hdf5
from tensorop_cli.store.reader import Reader

STORAGE = (
    {},
    {"chunks": (1, 2)},
    {"chunks": (2, 2)},
    {"chunks": (1, 2), "compression": "gzip"},
    {"chunks": (1, 2), "compression": "lzf", "maxshape": (None, None)},
)
ATTRIBUTES = ({}, {"dtype": "bfloat16"}, {"dtype": "other"}, {"scale_factor": 2})
FILES = [{}, {"libver": "latest"}, {"userblock_size": 1024, "libver": "v110"}]


@pytest.mark.parametrize("settings", FILES)
def test_a_listing_agrees_with_opening_each_dataset(settings):
    kinds = itertools.product(("<u2", ">u2"), ((2, 3), (3, 2)), STORAGE, ATTRIBUTES, (True, False))
    with h5py.File("x.h5", "w", **settings) as file:
        for n, (dtype, shape, storage, attributes, written) in enumerate(kinds):
            extras = {"track_order": n % 3 == 0, "track_times": n % 5 == 0}
            dataset = file.create_dataset(str(n), shape, dtype, **storage, **extras)
            if written:
                dataset[...] = n
            # Enough to push the attributes that matter into a further block of the header.
            dataset.attrs.update({"padding": np.full(n % 7 * 8, n), **attributes})
        for key, sizes in (("empty", [0, 3]), ("void", [4, 0])):
            file[key] = np.array(sizes, "u8")
            file[key].attrs.update(MATLAB_empty=1, MATLAB_class=np.bytes_("double"))
    with Reader(1 << 20) as reader:
        listing = reader.listing("x.h5")
        assert len(listing.entries) == 162
        assert listing.entries == [listing.container.entry(each.key) for each in listing.entries]


@pytest.mark.parametrize("settings", FILES)
def test_the_library_is_asked_once_for_each_kind_of_header(monkeypatch, settings):
    with h5py.File("x.h5", "w", **settings) as file:
        for n, storage in itertools.product(range(20), STORAGE[:2] + STORAGE[3:]):
            dataset = file.create_dataset(f"{n}-{len(storage)}", data=np.eye(4) * n, **storage)
            dataset.attrs.update(step=n, note="n" * n, history=np.arange(40) * n)
    opened, open_object = [], hdf5.h5o.open
    monkeypatch.setattr(hdf5.h5o, "open", lambda *args: opened.append(args) or open_object(*args))
    with Reader(1 << 20) as reader:
        assert len(reader.listing("x.h5").entries) == 80
    assert 4 <= len(opened) <= 8  # The messages of a header may come in another order.
