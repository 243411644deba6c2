"""What an HDF5 file holds, netCDF-4 and MATLAB 7.3 included.

h5py's low-level calls are used throughout: they list a large file several times faster.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
from h5py import h5a, h5d, h5g, h5i, h5l, h5o, h5s, h5z

from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, check_limits
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.formats.base.container import (
    PACKING,
    Container,
    Entry,
    Opener,
    chunk_warnings,
    marked_dtype,
    packing_warnings,
)
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.hdf5 import dimensions
from tensorop_cli.formats.hdf5.data import dataset_storage
from tensorop_cli.formats.hdf5.datatypes import Element, describe_type
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS, decode, encode, open_file, reason
from tensorop_cli.formats.hdf5.headers import HeaderKey, Headers
from tensorop_cli.formats.hdf5.sources import places_behind
from tensorop_cli.tensors.tensor import Storage

_STORAGE = {
    h5d.COMPACT: "compact",
    h5d.CONTIGUOUS: "contiguous",
    h5d.CHUNKED: "chunked",
    h5d.VIRTUAL: "virtual",
}
_FILTERS = {
    h5z.FILTER_DEFLATE: "gzip",
    h5z.FILTER_SHUFFLE: "shuffle",
    h5z.FILTER_FLETCHER32: "fletcher32",
    h5z.FILTER_SZIP: "szip",
    h5z.FILTER_NBIT: "nbit",
    h5z.FILTER_SCALEOFFSET: "scaleoffset",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32026: "blosc2",
}
_MATLAB_NUMBERS = {
    **{name: dtype for name, dtype in DTYPES.items() if dtype.kind == "int"},
    "double": DTYPES["float64"],
    "single": DTYPES["float32"],
    "logical": DTYPES["uint8"],
}
_CONVENTIONS = ("dtype", "MATLAB_class", "MATLAB_empty", *PACKING, *dimensions.ATTRIBUTES)
"""Every attribute that bears on how a dataset is described."""
_HEADERS_REMEMBERED = 10_000

_opened = threading.local()


class Hdf5File(Container):
    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self._file = open_file(source.path)
        # A walk meets each header once, so a cache that grew on misses would only fill memory.
        cache = self._file.id.get_mdc_config()
        cache.lower_hr_threshold = 0.0
        # It takes ten times its size, and still grows to fit one large item.
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = 256 << 10
        self._file.id.set_mdc_config(cache)
        self._root = h5g.open(self._file.id, b"/")
        self._types: dict[bytes, Element] = {}
        self._dimensions = dimensions.Dimensions()
        self.records_order = bool(self._root.get_create_plist().get_link_creation_order())
        self.status = os.fstat(self._file.id.get_vfd_handle())
        self._folder = os.path.realpath(os.path.dirname(source.path))
        # HDF5 opens a file once, and follows its links from the folder of the first name.
        self._first_folder: str = next(
            (e._first_folder for e in _open_in_thread() if os.path.samestat(e.status, self.status)),
            self._folder,
        )
        _open_in_thread().add(self)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        return places_behind(self._file, key)

    def entries(self, group: str = "") -> Iterator[Entry]:
        try:
            top = h5g.open(self._root, encode(group)) if group else self._root
        except LIBRARY_ERRORS:
            return
        headers = Headers(h5i.get_file_id(top), _CONVENTIONS)
        described: dict[HeaderKey | None, Entry] = {}
        # Hard links can lead to one group by many ways, or round in a circle.
        seen = {_address(top): group}
        stack = [(top, group, iter(self._links(top, group)))]
        while stack:
            parent, prefix, links = stack[-1]
            for name, kind, address in links:
                key = prefix + decode(name)
                header = headers.key_of(address) if kind == h5l.TYPE_HARD else None
                if header in described:
                    yield Entry(key, *described[header][1:])
                    continue
                found = self._visit(parent, name, key, kind)
                if isinstance(found, Entry):
                    # MATLAB's empty arrays are described by their values.
                    reusable = found.layout and found.layout.size
                    if header and reusable and len(described) < _HEADERS_REMEMBERED:
                        described[header] = found
                    yield found
                elif kind != h5l.TYPE_HARD:
                    yield Entry(key, None, "a link to a group", link=_link_text(parent, name, kind))
                elif (first := seen.setdefault(_address(found), f"{key}/")) != f"{key}/":
                    yield Entry(key, None, "a link to a group", link=f"/{first}".rstrip("/") or "/")
                else:
                    stack.append((found, f"{key}/", iter(self._links(found, key))))
                    break
            else:
                stack.pop()

    def entry(self, key: str) -> Entry | None:
        key = "/".join(part for part in key.split("/") if part)
        try:
            kind = self._root.links.get_info(encode(key)).type
        except LIBRARY_ERRORS:
            return None
        found = self._visit(self._root, encode(key), key, kind)
        return found if isinstance(found, Entry) else None

    def storage(self, entry: Entry, view: Layout) -> Storage:
        name = f"{self.source.path}:{entry.key}"
        if self._folder != self._first_folder and any(
            path != os.path.realpath(self.source.path) for path, _ in self.places_behind(entry.key)
        ):
            raise InputError(
                f"{name} lies in another file, which HDF5 would look for in {self._first_folder}",
                f"{self.source.path} is also open from there. Replace the link with a copy.",
            )
        try:
            return dataset_storage(self._root, entry, name, self.opener.memory)
        except InputError:
            raise
        except LIBRARY_ERRORS as error:
            raise InputError(f"cannot read {name}: {reason(error)}") from None

    def close(self) -> None:
        _open_in_thread().discard(self)
        self._file.close()

    def _links(self, group: Any, key: str) -> list[tuple[bytes, int, int]]:
        """Each link's name and kind, and the address of a hard one's object, in their order."""
        names: list[bytes] = []
        try:
            # In a callback written in Python, h5py would turn Ctrl-C into a SystemError.
            group.links.iterate(names.append)
            links = [
                (
                    link.corder if link.corder_valid else natural_key(decode(name)),
                    name,
                    link.type,
                    link.u,
                )
                for name, link in zip(names, map(group.links.get_info, names), strict=True)
            ]
            return [link[1:] for link in sorted(links)]
        except LIBRARY_ERRORS as error:
            raise InputError(
                f"{self.source.path} is damaged: cannot list the group /{key}: {reason(error)}"
            ) from None

    def _visit(self, parent: Any, name: bytes, key: str, kind: int) -> Any:
        """The entry for a link, or the group that it leads to."""
        link = None if kind == h5l.TYPE_HARD else _link_text(parent, name, kind)
        try:
            found = h5o.open(parent, name)
            if isinstance(found, h5g.GroupID):
                return found
            if isinstance(found, h5d.DatasetID):
                return self._describe(found, key, link)
            return Entry(key, None, "a named datatype", link=link)
        except InputError as error:
            return Entry(key, None, f"too large: {error.message}", link=link)
        except LIBRARY_ERRORS as error:
            if link is None:
                return Entry(key, None, f"damaged: {reason(error)}")
            fault = "looping" if "too many links" in str(error) else "dangling"
            return Entry(key, None, f"a {fault} link to {link}", link=link)

    def _describe(self, dataset: Any, key: str, link: str | None) -> Entry:
        space, stored = dataset.get_space(), dataset.get_type()
        shape = space.get_simple_extent_dims()
        if not shape and space.get_simple_extent_type() == h5s.NULL:
            return Entry(key, None, "a null dataspace, with no shape and no values", link=link)
        if (element := self._types.get(code := stored.encode())) is None:
            element = self._types[code] = describe_type(stored)
        if element.dtype is None:
            return Entry(key, None, element.problem, link=link)
        check_limits(element.dtype, shape)
        layout = Layout.dense(element.dtype, shape)
        entry = Entry(key, layout, element.problem, big_endian=element.big_endian, link=link)
        size = dataset.get_storage_size() if (offset := dataset.get_offset()) else 0
        # Only plain contiguous data has both. Asking for the property list is the slow part.
        if not (offset and size):
            entry = self._with_storage(entry, layout, dataset)
        if not h5a.get_num_attrs(dataset):
            return entry
        entry = _with_conventions(entry, layout, dataset)
        if any(h5a.exists(dataset, name.encode()) for name in dimensions.ATTRIBUTES):
            return self._dimensions.described(entry, h5py.Dataset(dataset))
        return entry

    def _with_storage(self, entry: Entry, layout: Layout, dataset: Any) -> Entry:
        plist = dataset.get_create_plist()
        storage = "external" if plist.get_external_count() else _STORAGE[plist.get_layout()]
        chunks = plist.get_chunk() if storage == "chunked" else None
        filters = tuple(
            _FILTERS.get(number := plist.get_filter(index)[0], f"filter {number}")
            for index in range(plist.get_nfilters())
        )
        warnings = chunk_warnings(layout, chunks if filters else None, self.opener.memory)
        unwritten = storage in ("contiguous", "chunked") and not dataset.get_storage_size()
        if unwritten and layout.size:
            fill = "0" if plist.get_fill_time() == h5d.FILL_TIME_NEVER else "its fill value"
            warnings = (f"was never written: every element is {fill}",)
        return entry._replace(storage=storage, chunks=chunks, filters=filters, warnings=warnings)


def close_readers(path: str) -> None:
    """HDF5 cannot open for writing a file that this process has open for reading."""
    status = os.stat(path)
    for file in list(_open_in_thread()):
        if os.path.samestat(file.status, status):
            file.close()


def _open_in_thread() -> "weakref.WeakSet[Hdf5File]":
    files: weakref.WeakSet[Hdf5File] = vars(_opened).setdefault("files", weakref.WeakSet())
    return files


def _address(group: Any) -> tuple[int, int]:
    status = h5g.get_objinfo(group)
    return status.fileno, status.objno


def _link_text(parent: Any, name: bytes, kind: int) -> str:
    if kind == h5l.TYPE_SOFT:
        return decode(parent.links.get_val(name))
    if kind == h5l.TYPE_EXTERNAL:
        return ":".join(map(decode, parent.links.get_val(name)))
    return "a user-defined place"


def _with_conventions(entry: Entry, layout: Layout, dataset: Any) -> Entry:
    """What attributes say of the values, in the ways of Keras, netCDF and MATLAB."""
    encoded: list[bytes] = []
    h5a.iterate(dataset, encoded.append)
    names = set(map(decode, encoded))
    may_hold_bits = "dtype" in names and layout.dtype.kind == "int"
    if may_hold_bits and (dtype := marked_dtype(layout.dtype, _text_attribute(dataset, "dtype"))):
        return entry._replace(layout=layout._replace(dtype=dtype), problem=None)
    entry = entry._replace(warnings=entry.warnings + packing_warnings(names))
    if "MATLAB_class" not in names:
        return entry
    kind = _text_attribute(dataset, "MATLAB_class")
    if kind not in _MATLAB_NUMBERS:
        return entry._replace(layout=None, problem=f"a MATLAB {kind} array")
    if "MATLAB_empty" in names:
        # The dataset holds the array's sizes in place of values.
        sizes = h5py.Dataset(dataset)[()].ravel().tolist() if layout.size <= 32 else []
        if 0 not in sizes:
            return entry._replace(layout=None, problem="an empty MATLAB array with no sizes")
        layout = Layout.dense(_MATLAB_NUMBERS[kind], [int(size) for size in reversed(sizes)])
    matlab_shape = "x".join(map(str, reversed(layout.shape)))
    warning = f"is {matlab_shape} in MATLAB, which stores its axes in the reverse order"
    return entry._replace(layout=layout, warnings=(*entry.warnings, warning))


def _text_attribute(dataset: Any, name: str) -> str:
    with suppress(*LIBRARY_ERRORS):
        value = h5py.Dataset(dataset).attrs[name]
        return decode(value) if isinstance(value, bytes) else str(value)
    return "unknown"
