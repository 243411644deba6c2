"""Writing HDF5. New tensors go into a file of their own, which becomes the target if there is
none. Otherwise they are moved into a copy of the target, or with `--in-place` into the target.
"""

import fcntl
import json
import os
from contextlib import suppress
from typing import Any

import h5py
from h5py import h5d, h5p, h5s

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import Output, copy_bytes
from tensorop_cli.formats.hdf5.data import DatasetStorage
from tensorop_cli.formats.hdf5.datatypes import has_type, make_type
from tensorop_cli.formats.hdf5.dimensions import detach_scales, is_needed_as_dimension
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS, encode, locked_error, open_file
from tensorop_cli.formats.hdf5.reading import close_readers
from tensorop_cli.tensors.chunked import choose_chunks
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Tensor

_MAX_NETCDF_NAME = 255
_GZIP_LEVEL = 4
_ZSTD_FILTER, _ZSTD_LEVEL = 32015, 3


class Hdf5Output(Output):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._staged: Any = None
        self._datasets: dict[Target, Any] = {}
        self._live: Any = None
        """The target itself, while it is being added to in place."""
        self._unlinked: dict[Target, Any] = {}
        self._is_named_netcdf = self.name.lower().endswith(".nc")

    def check_tensors(self) -> list[str]:
        for layout in self.layouts.values():
            if not has_type(layout.dtype):
                raise InputError(f"HDF5 cannot hold {layout.dtype}", "Write to .npy or .zarr.")
        if self._is_named_netcdf:
            self._check_for_netcdf()
        return []

    def check_existing(self) -> None:
        if self.existing_size():
            self.open_existing().close()
            with open_file(self.name) as file:
                self._check_keys(file)

    def space_needed(self) -> int:
        if not (size := self.existing_size()):
            return self.nbytes
        return 2 * self.nbytes + (0 if self.options.in_place else size)

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        if self._staged is None:
            self.finished = self.new_path()
            # With no chunk cache, a full disk is met by the write and not at closing.
            self._staged = self._open(self.finished, "x", rdcc_nbytes=0)
        layout = self.layouts[target]
        compressed = self.options.compress and layout.size and layout.shape
        chunks = choose_chunks(layout, chunk_hint) if compressed else None
        dataset = self._datasets[target] = self._make_dataset(self._staged, layout, chunks)
        _link(self._staged, target, dataset)
        if chunks:
            return Tensor(DatasetStorage(dataset.id, target.ref), layout)
        descriptor = self._staged.id.get_vfd_handle()
        return Tensor(FileStorage(descriptor, target.ref, dataset.id.get_offset() or 0), layout)

    def prepare(self) -> None:
        if not (self.options.in_place and self.existing_size()):
            super().prepare()
            return
        if self.staged_files:
            (made,) = self.staged_files
            self._staged = self._open(made.staged, "r")
            self._datasets = {each: self._staged[encode(each.key or "")] for each in self.layouts}
        self._live = open_file(self.name, writable=True)
        self.callback(_close_quietly, self._live)
        self._check_keys(self._live)
        # Until they are linked, the file's own tree is untouched, and closing frees them.
        self._unlinked = {target: self._transfer(target, self._live) for target in self.layouts}
        self._live.flush()
        os.fsync(self._live.id.get_vfd_handle())

    def release_inputs(self) -> None:
        if self.options.in_place and self.existing_size():
            close_readers(self.path)

    def assemble(self) -> None:
        if self.existing_size():
            merged = self._open_copy()
            for target in self.layouts:
                _link(merged, target, self._transfer(target, merged))
            merged.close()
        self._staged.close()

    def merge_staged(self) -> None:
        """However many staged files there are, the old file is copied once."""
        if self.existing_size():
            merged = self._open_copy()
        else:
            self.finished = self.new_path()
            merged = self._open(self.finished, "x")
        _start_with_small_cache(merged)
        for made in self.staged_files:
            with h5py.File(made.staged, "r", locking=False) as file:
                for target in made.layouts:
                    key = target.key or ""
                    group, rest = _deepest_group(merged, key)
                    links = _link_settings(target)
                    h5py.h5o.copy(file.id, encode(key), group.id, encode(rest), lcpl=links)
        merged.close()

    def confirm(self) -> None:
        if self._live is None:
            super().confirm()

    def publish(self) -> None:
        if self._live is None:
            super().publish()
            return
        for target, dataset in self._unlinked.items():
            _unlink(self._live, target)
            _link(self._live, target, dataset)
        self._live.close()

    def _open(self, path: str, mode: str, **settings: int) -> Any:
        if mode == "x" and self._is_named_netcdf:
            settings["track_order"] = True  # Without it, netCDF cannot add to the file.
        file = h5py.File(path, mode, locking=False, **settings)
        self.callback(_close_quietly, file)
        return file

    def _open_copy(self) -> Any:
        """Make `finished` a copy of the old file without the tensors to replace, and open it."""
        source = self.enter_context(self.open_existing())
        try:
            # HDF5's own kind of lock: no program starts to write what is about to be replaced.
            fcntl.flock(source.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise locked_error(self.name, in_place=False) from None
        except OSError:
            pass  # A file system without locks.
        self.finished, descriptor = self.new_file()
        copy_bytes(source.descriptor, 0, source.size or 0, descriptor, 0)
        copy = self._open(self.finished, "r+")
        # Removed first, so that the new tensors take their room.
        for target in self.layouts:
            _unlink(copy, target)
        return copy

    def _check_for_netcdf(self) -> None:
        """Each of these makes the netCDF library fail, or crash, on the file."""
        self.refuse_keys_not_in_utf8("netCDF")
        for target, layout in self.layouts.items():
            if layout.dtype.is_float and layout.dtype.itemsize < 4:
                raise InputError(
                    f"{self.name} is netCDF, which cannot hold {layout.dtype}",
                    "Pass --out-dtype f32, or write to a plain .h5 file.",
                )
            if max(map(len, encode(target.key or "").split(b"/"))) > _MAX_NETCDF_NAME:
                raise InputError(f"a name in netCDF can have {_MAX_NETCDF_NAME} bytes at most")
        if self.options.compress == "lzf":
            raise InputError(f"{self.name} is netCDF, which cannot read lzf", "Use gzip or zstd.")

    def _check_keys(self, file: Any) -> None:
        if "_NCProperties" in file.attrs and not self.staged_files:
            self._check_for_netcdf()
        for target in self.layouts:
            *groups, last = (target.key or "").split("/")
            parent = file["/"]
            for depth, name in enumerate(groups):
                if not parent.id.links.exists(encode(name)):
                    break
                parent = _follow(parent, name)
                where = f"{self.name}:{'/'.join(groups[: depth + 1])}"
                if not isinstance(parent, h5py.Group):
                    raise InputError(f"cannot write {target.ref}: {where} is not a group")
                if parent.id.fileno != file.id.fileno:
                    raise InputError(
                        f"cannot write {target.ref}: {where} is a link to another file",
                        f"Name that file itself: {parent.file.filename}.",
                    )
            else:
                if not parent.id.links.exists(encode(last)):
                    continue
                if isinstance(stored := _follow(parent, last), h5py.Group):
                    raise InputError(
                        f"{target.ref} is a group, and only a tensor can be replaced",
                        f"To write into it, end it with a slash: {target.ref}/",
                    )
                if is_needed_as_dimension(stored):
                    raise InputError(
                        f"{target.ref} is a dimension scale: replacing it would damage the file",
                        "Write under another key.",
                    )
                self.refuse_replacing(target)

    def _make_dataset(self, file: Any, layout: Layout, chunks: Shape | None) -> Any:
        """A dataset with no name yet."""
        plist = h5p.create(h5p.DATASET_CREATE)
        plist.set_obj_track_times(False)
        if chunks is None:
            plist.set_alloc_time(h5d.ALLOC_TIME_EARLY)
            plist.set_fill_time(h5d.FILL_TIME_NEVER)
        else:
            plist.set_chunk(chunks)
            _set_filters(plist, self.options.compress)
        space = h5s.create_simple(layout.shape) if layout.shape else h5s.create(h5s.SCALAR)
        dataset = h5py.Dataset(h5d.create(file.id, None, make_type(layout.dtype), space, plist))
        for name, value in self.options.provenance.items():
            text = value if isinstance(value, str) else json.dumps(value)
            dataset.attrs[f"tensorop_{name}"] = text
        return dataset

    def _transfer(self, target: Target, file: Any) -> Any:
        """A staged dataset's stored bytes, in a new one of `file`. Nothing is compressed twice."""
        staged, layout = self._datasets[target], self.layouts[target]
        dataset = self._make_dataset(file, layout, staged.chunks)
        if staged.chunks:
            chunks: list[Any] = []
            # A callback in Python would turn Ctrl-C into a SystemError.
            staged.id.chunk_iter(chunks.append)
            for origin in (chunk.chunk_offset for chunk in chunks):
                skipped_filters, data = staged.id.read_direct_chunk(origin)
                dataset.id.write_direct_chunk(origin, data, skipped_filters)
        elif layout.size:
            source, into = self._staged.id.get_vfd_handle(), file.id.get_vfd_handle()
            copy_bytes(source, staged.id.get_offset(), layout.nbytes, into, dataset.id.get_offset())
        return dataset


def _start_with_small_cache(file: Any) -> None:
    """New datasets are not looked at again, and take ten times their size in HDF5's cache."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = 128 << 10
    file.id.set_mdc_config(config)


def _set_filters(plist: Any, compress: str | None) -> None:
    plist.set_shuffle()
    if compress == "gzip":
        plist.set_deflate(_GZIP_LEVEL)
    elif compress == "lzf":
        plist.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL)
    else:
        import hdf5plugin  # noqa: F401

        plist.set_filter(_ZSTD_FILTER, h5py.h5z.FLAG_OPTIONAL, (_ZSTD_LEVEL,))


def _follow(group: Any, name: str) -> Any:
    try:
        return group[encode(name)]
    except LIBRARY_ERRORS:
        return None


def _deepest_group(file: Any, key: str) -> tuple[Any, str]:
    """And the rest of the key. HDF5 cannot copy an object to a path that has a soft link in it."""
    name, slash, rest = key.partition("/")
    group = _follow(file, name) if slash else None
    return (file, key) if group is None else _deepest_group(group, rest)


def _link(file: Any, target: Target, dataset: Any) -> None:
    h5py.h5o.link(dataset.id, file.id, encode(target.key or ""), lcpl=_link_settings(target))


def _link_settings(target: Target) -> Any:
    links = h5p.create(h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    is_ascii = (target.key or "").isascii()
    links.set_char_encoding(h5py.h5t.CSET_ASCII if is_ascii else h5py.h5t.CSET_UTF8)
    return links


def _unlink(file: Any, target: Target) -> None:
    key = encode(target.key or "")
    with suppress(KeyError, RuntimeError):
        if file.id.links.get_info(key).type == h5py.h5l.TYPE_HARD:
            detach_scales(file[key])
    with suppress(KeyError):
        del file[key]


def _close_quietly(file: Any) -> None:
    """For a file that is being given up: the error that led here is the one to report."""
    with suppress(*LIBRARY_ERRORS):
        file.close()
