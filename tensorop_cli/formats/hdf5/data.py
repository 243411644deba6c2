"""The values of an HDF5 dataset: read from the file directly where they lie plainly in it."""

import os
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import deflate
import numpy as np
from h5py import h5d, h5i, h5p, h5s, h5t, h5z

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.formats.hdf5.datatypes import describe_type
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS, encode, reason
from tensorop_cli.formats.hdf5.sources import check_sources
from tensorop_cli.formats.hdf5.virtual import FewSourcesAtOnce, sources_at_once
from tensorop_cli.tensors.chunked import ChunkedStorage, Selection
from tensorop_cli.tensors.flat import FileStorage, write_error
from tensorop_cli.tensors.memory import empty_tensor
from tensorop_cli.tensors.tensor import HostArray, Storage

# Below this, Python's cost for each chunk outweighs what inflating on several threads saves.
_MIN_INFLATED_BYTES = 8 << 10
# The library spends kilobytes on each chunk that one call meets, however small the chunk.
_CHUNKS_PER_CALL = 128


def dataset_storage(root: Any, entry: Entry, name: str, memory: int) -> Storage:
    layout = entry.layout
    assert layout is not None
    if layout.size == 0:
        return empty_tensor(layout.dtype, layout.shape).storage
    chunk_bytes = prod(entry.chunks or ()) * layout.dtype.itemsize
    access = h5p.create(h5p.DATASET_ACCESS)
    if entry.filters:
        # A tile that takes part of a chunk must not make the next one decode it again.
        # At a preemption policy of 1, HDF5 would keep every partly read chunk, past any size.
        access.set_chunk_cache(10007, max(chunk_bytes, min(memory // 16, 16 << 20)), 0.75)
    dataset = h5d.open(root, encode(entry.key), access)
    if entry.storage in ("virtual", "external"):
        check_sources(dataset, name)
    # Behind a user block, data that was never written has an offset too.
    plain = entry.storage == "contiguous" and dataset.get_storage_size()
    if plain and not describe_type(dataset.get_type()).converted:
        return _ContiguousStorage(dataset, layout, name, entry.big_endian)
    load_filters(dataset, name)
    if entry.storage == "virtual" and (most := sources_at_once(dataset, name)):
        key = encode(entry.key)
        return FewSourcesAtOnce(dataset, lambda: DatasetStorage(h5d.open(root, key), name), most)
    if entry.filters in (("gzip",), ("shuffle", "gzip")) and chunk_bytes >= _MIN_INFLATED_BYTES:
        return _GzipStorage(dataset, name)
    return DatasetStorage(dataset, name)


def load_filters(dataset: Any, name: str) -> None:
    plist = dataset.get_create_plist()
    filters = [plist.get_filter(index) for index in range(plist.get_nfilters())]
    if plist.get_layout() != h5d.VIRTUAL and all(h5z.filter_avail(each[0]) for each in filters):
        return
    import hdf5plugin  # noqa: F401

    for number, _, _, title in filters:
        if not h5z.filter_avail(number):
            raise InputError(
                f"{name} needs the HDF5 filter {number} ({title.decode(errors='replace')[:60]!r}), "
                "which neither h5py nor hdf5plugin has",
                "Set HDF5_PLUGIN_PATH to the folder that holds its plugin.",
            )


class _ContiguousStorage(FileStorage):
    def __init__(self, dataset: Any, layout: Layout, name: str, swapped: bool) -> None:
        # The library's own descriptor: by now the path may name a newer file. Holding the
        # dataset keeps that file open, also when it was reached by an external link.
        self._dataset = dataset
        descriptor = h5i.get_file_id(dataset).get_vfd_handle()
        super().__init__(descriptor, name, dataset.get_offset(), swapped)
        room = min(dataset.get_storage_size(), os.fstat(descriptor).st_size - self.start)
        if layout.nbytes > room:
            raise InputError(
                f"{name} is damaged: its header promises {layout.nbytes:,} bytes, "
                f"but the file has room for {max(room, 0):,}"
            )


class DatasetStorage(ChunkedStorage):
    """Through the library, which serves one thread at a time."""

    def __init__(self, dataset: Any, name: str) -> None:
        plist = dataset.get_create_plist()
        self._chunked = plist.get_layout() == h5d.CHUNKED
        super().__init__(dataset.shape, plist.get_chunk() if self._chunked else dataset.shape)
        self.dataset = dataset
        self.name = name
        if self._chunked and _has_undefined_part(dataset, plist):
            self.warnings = ("is only partly written, and has no fill value: the rest reads as 0",)
        self._block = _block_of_chunks(self.shape, self.chunks)
        self.compressed = plist.get_nfilters() > 0
        # Asking for the stored type itself spares the library's slow conversions.
        self._type = dataset.get_type()
        element = describe_type(self._type)
        self.converted = element.converted
        self.swapped = element.big_endian and not element.converted
        if element.converted and element.dtype:
            self._type = h5t.py_create(np.dtype(element.dtype.name))

    def grain(self, layout: Layout) -> Shape | None:
        return super().grain(layout) if self._chunked else None

    def read_selection(self, selection: Selection, out: HostArray) -> None:
        # Where nothing was written and there is no fill value, the library leaves `out` alone.
        out.fill(0)
        try:
            for parts in product(*map(_cut, selection, self._block)):
                piece = tuple(
                    slice(origin + inside.start, origin + inside.stop, inside.step)
                    for origin, inside, _ in parts
                )
                into = _space(out.shape, tuple(place for _, _, place in parts))
                self.dataset.read(into, _space(self.shape, piece), out, self._type)
        except LIBRARY_ERRORS as error:
            raise InputError(f"{self.name} is damaged: {reason(error)}") from None
        if self.swapped:
            out.byteswap(inplace=True)

    def write_selection(self, selection: Selection, values: HostArray) -> None:
        try:
            self.dataset.write(
                h5s.create_simple(values.shape) if selection else h5s.ALL,
                _space(self.shape, selection),
                values,
                self._type,
            )
        except LIBRARY_ERRORS as error:
            raise write_error(self.name, error) from None


class _GzipStorage(DatasetStorage):
    """Inflates with libdeflate, which outruns the library's zlib and needs none of its locks."""

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(dataset, name)
        self._shuffled = dataset.get_create_plist().get_nfilters() == 2

    def read_selection(self, selection: Selection, out: HostArray) -> None:
        cuts = [list(_cut(*each)) for each in zip(selection, self.chunks, strict=True)]
        touched = prod(
            min(len(cut) * chunk, size)
            for cut, chunk, size in zip(cuts, self.chunks, self.shape, strict=True)
        )
        # The library's cache serves better when later tiles will want the rest of these chunks.
        if self.converted or 2 * out.size <= touched or not self._inflate_all(cuts, out):
            super().read_selection(selection, out)
        elif self.swapped:
            out.byteswap(inplace=True)

    def _inflate_all(self, cuts: list[list[tuple[int, slice, slice]]], out: HostArray) -> bool:
        """False at any chunk out of the ordinary, which is the library's to read or refuse."""
        size = prod(self.chunks) * out.itemsize
        # Shuffling stores every element's first byte, then every second byte, and so on.
        out_planes = list(np.moveaxis(out[..., None].view(np.uint8), -1, 0))
        for parts in product(*cuts):
            origin, inside, place = zip(*parts, strict=True)
            try:
                skipped_filters, stored = self.dataset.read_direct_chunk(origin)
                data = b"" if skipped_filters else deflate.zlib_decompress(stored, size)
            except (*LIBRARY_ERRORS, MemoryError, deflate.DeflateError):
                return False
            if len(data) != size:
                return False
            if not self._shuffled:
                out[place] = np.frombuffer(data, out.dtype).reshape(self.chunks)[inside]
                continue
            planes = np.frombuffer(data, np.uint8).reshape(out.itemsize, *self.chunks)
            for byte, out_plane in enumerate(out_planes):
                out_plane[place] = planes[(byte, *inside)]
        return True


def _has_undefined_part(dataset: Any, plist: Any) -> bool:
    never = plist.get_fill_time() == h5d.FILL_TIME_NEVER
    if not never and plist.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED:
        return False
    chunks = prod(-(-n // chunk) for n, chunk in zip(dataset.shape, plist.get_chunk(), strict=True))
    return bool(0 < dataset.get_num_chunks() < chunks)


def _space(shape: Shape, selection: Selection) -> Any:
    if not selection:
        return h5s.ALL
    space = h5s.create_simple(shape)
    ranges = [range(size)[part] for size, part in zip(shape, selection, strict=True)]
    space.select_hyperslab(*zip(*((r.start, len(r), r.step) for r in ranges), strict=True))
    return space


def _block_of_chunks(shape: Shape, chunks: Shape) -> Shape:
    block, room = [], _CHUNKS_PER_CALL
    for size, chunk in zip(reversed(shape), reversed(chunks), strict=True):
        count = max(1, min(room, -(-size // chunk)))
        block.append(count * chunk)
        room //= count
    return tuple(reversed(block))


def _cut(part: slice, chunk: int) -> Iterator[tuple[int, slice, slice]]:
    """For each chunk that a slice meets: its origin, the part within it, its place in the whole."""
    index, done = part.start, 0
    while index < part.stop:
        origin = index - index % chunk
        stop = min(part.stop, origin + chunk)
        count = len(range(index, stop, part.step))
        yield origin, slice(index - origin, stop - origin, part.step), slice(done, done + count)
        index, done = index + count * part.step, done + count
