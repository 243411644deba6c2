"""Zarr version 3 stores on disk. Listing reads their JSON; values go through the zarr package."""

import json
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout, Shape, check_limits
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.formats.base.container import (
    Container,
    Entry,
    Opener,
    chunk_warnings,
    marked_dtype,
    packing_warnings,
)
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import Output, flush
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.chunked import ChunkedStorage, Selection, choose_chunks
from tensorop_cli.tensors.flat import write_error
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

_METADATA = "zarr.json"


class ZarrStore(Container):
    """A group, or a single array, which has no key."""

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        path = self._path = source.path
        root = _read_node(path)
        if root is None:
            raise _old_version_error(path)
        self.keyed = root["node_type"] == "group"

    def entries(self, group: str = "") -> Iterator[Entry]:
        if not self.keyed:
            yield from filter(None, [self._describe("")])
        elif _is_plain(group) and self.entry(group) is None:
            yield from self._walk(group, {})

    def entry(self, key: str) -> Entry | None:
        return self._describe(key.strip("/")) if self.keyed and _is_plain(key) else None

    def storage(self, entry: Entry, view: Layout) -> Storage:
        name = f"{self._path}:{entry.key}" if entry.key else self._path
        _require_zarr(name)
        from zarr import Array
        from zarr.storage import LocalStore, StorePath

        folder = os.path.join(self._path, entry.key)
        node = _read_node(folder) or {}
        try:
            dtype = DTYPES.get(str(node["data_type"]))
            if dtype and not dtype.in_numpy:
                # The package lacks this extension, and only the bits are needed.
                node |= {"data_type": dtype.carrier, "fill_value": _bits(dtype, node["fill_value"])}
            with warnings.catch_warnings(action="ignore"):  # Of codecs outside the specification.
                array = Array.from_dict(StorePath(LocalStore(folder, read_only=True)), node)
        except Exception as error:  # Each codec has errors of its own.
            raise InputError(f"cannot read {name}: {error}") from None
        return ZarrStorage(array, name)

    def _walk(self, group: str, above: dict[str, str]) -> Iterator[Entry]:
        folder = os.path.join(self._path, group)
        if not os.path.isdir(folder):
            return
        place = os.path.realpath(folder)
        if place in above:
            yield Entry(group[:-1], None, "a link to a group", link=f"/{above[place][:-1]}")
            return
        for name in sorted(os.listdir(folder), key=natural_key):
            if entry := self._describe(group + name):
                yield entry
            elif os.path.isfile(os.path.join(folder, name, _METADATA)):
                yield from self._walk(f"{group}{name}/", above | {place: group})

    def _describe(self, key: str) -> Entry | None:
        try:
            node = _read_node(os.path.join(self._path, key))
            return self._array_entry(key, node) if node and node["node_type"] == "array" else None
        except InputError as error:
            return Entry(key, None, f"unreadable: {error.message}")
        except (KeyError, TypeError, ValueError, AttributeError):
            return Entry(key, None, f"damaged: its {_METADATA} does not describe an array")

    def _array_entry(self, key: str, node: dict[str, Any]) -> Entry:
        kind, attributes = node["data_type"], node.get("attributes") or {}
        kind = kind if isinstance(kind, str) else kind["name"]
        if kind not in DTYPES:
            return Entry(key, None, f"an array of {kind}, which tensorop cannot read")
        dtype = marked_dtype(DTYPES[kind], attributes.get("dtype")) or DTYPES[kind]
        shape = tuple(node["shape"])
        chunks, codecs = node["chunk_grid"]["configuration"]["chunk_shape"], node["codecs"]
        storage = "chunked"
        if codecs[0]["name"] == "sharding_indexed":
            inner = codecs[0]["configuration"]
            storage, chunks, codecs = "sharded", inner["chunk_shape"], inner["codecs"]
        if any(type(size) is not int or size < 0 for size in (*shape, *chunks)):
            raise ValueError
        check_limits(dtype, shape)
        layout = Layout.dense(dtype, shape)
        filters = tuple(codec["name"] for codec in codecs if codec["name"] != "bytes")
        cautions = chunk_warnings(layout, chunks, self.opener.memory) + packing_warnings(attributes)
        return Entry(key, layout, None, storage, tuple(chunks), filters, warnings=cautions)


class ZarrStorage(ChunkedStorage):
    has_many_writers = True

    def __init__(self, array: Any, name: str) -> None:
        super().__init__(array.shape, array.chunks)
        self._array = array
        self._name = name
        self._shared_chunks = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a cluster's workers. They write whole chunks, so need not share the lock."""
        return ZarrStorage, (self._array, self._name)

    def read_selection(self, selection: Selection, out: HostArray) -> None:
        try:
            values = np.asarray(self._array[selection])
        except Exception as error:  # Each codec has errors of its own.
            raise InputError(f"{self._name} is damaged: {error}") from None
        out.view(values.dtype.newbyteorder("="))[...] = values

    def write_selection(self, selection: Selection, values: HostArray) -> None:
        whole = all(
            part.step == 1
            and part.start % chunk == 0
            and (part.stop % chunk == 0 or part.stop == n)
            for part, chunk, n in zip(selection, self.chunks, self.shape, strict=True)
        )
        # Part of a chunk is read, changed and written back: two threads would undo each other.
        with nullcontext() if whole else self._shared_chunks:
            try:
                self._array[selection] = values
            except OSError as error:
                raise write_error(self._name, error) from None


class ZarrOutput(Output):
    """Arrays are made in a store of their own, and renamed into the target."""

    has_many_writers = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._moves: dict[str, str | None] = {}
        """What to rename into the store, and where to put aside the array that it replaces."""

    def check_tensors(self) -> list[str]:
        _require_zarr(self.name)
        self.refuse_keys_not_in_utf8()
        for target in self.layouts:
            if any(part == _METADATA or part[:2] == "__" for part in _parts(target)):
                raise InputError(f"Zarr keeps {_METADATA} and names that start with __ for itself")
        return [
            f"the zarr package lacks {dtype}: {target.ref} holds its bits as {dtype.carrier}, "
            f"marked so that tensorop reads them rightly; in Python use .view(ml_dtypes.{dtype})"
            for target, layout in self.layouts.items()
            if not (dtype := layout.dtype).in_numpy
        ]

    def check_existing(self) -> None:
        for target in self.layouts:
            self._part_to_move(target)

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        import zarr
        from zarr.codecs import GzipCodec, ZstdCodec

        self.finished = self.finished or self.new_path()
        layout = self.layouts[target]
        attributes: dict[str, Any] = {
            f"tensorop_{name}": value for name, value in self.options.provenance.items()
        }
        if not layout.dtype.in_numpy:
            attributes["dtype"] = layout.dtype.name
        codecs = {None: None, "gzip": GzipCodec(level=4), "zstd": ZstdCodec(level=3, checksum=True)}
        array = zarr.create_array(
            self.finished,
            name=target.key,
            shape=layout.shape,
            dtype=layout.dtype.carrier,
            chunks=choose_chunks(layout, chunk_hint),
            compressors=codecs[self.options.compress],
            attributes=attributes,
            zarr_format=3,
            # Else a chunk that compares equal to zero is left out, and -0.0 may lose its sign.
            config={"write_empty_chunks": True},
        )
        return Tensor(ZarrStorage(array, target.ref), layout)

    def prepare(self) -> None:
        if self.staged_files:
            self.finished = self.staged_files[0].staged
        for target in self.layouts:
            key, replaces = self._part_to_move(target)
            self._moves[key] = self.new_path() if replaces else None
            for folder, _, names in os.walk(os.path.join(self.finished, key)):
                for name in names:
                    if name.endswith(".partial"):  # Of a chunk whose worker was killed.
                        os.unlink(os.path.join(folder, name))
                    elif replaces:
                        flush(os.path.join(folder, name))

    def confirm(self) -> None:
        """Nothing of the store was copied, so nothing can be out of date."""

    def publish(self) -> None:
        for key, aside in self._moves.items():
            place = os.path.join(self.path, key).rstrip("/")
            if aside:
                os.rename(place, aside)
            try:
                os.rename(os.path.join(self.finished, key).rstrip("/"), place)
            except OSError:
                if aside:
                    os.rename(aside, place)
                raise
        self._refresh_summaries()

    def _part_to_move(self, target: Target) -> tuple[str, bool]:
        """The shortest start of the key that the store lacks; or all of it, to be replaced."""
        parts = _parts(target)
        for depth in range(len(parts) + 1):
            key = "/".join(parts[:depth])
            folder, where = os.path.join(self.path, key), f"{self.name}:{key}".removesuffix(":")
            node = _read_node(folder)
            if node is None:
                if any(os.path.isfile(os.path.join(folder, name)) for name in self.format.markers):
                    raise _old_version_error(where)
                if not _is_vacant(folder):
                    raise InputError(f"cannot write {target.ref}: {where} exists, and is not Zarr")
                return key, False
            if depth < len(parts) and node["node_type"] == "array":
                raise InputError(
                    f"cannot write {target.ref}: {where} is an array, not a group",
                    "Write to another store, or under another key.",
                )
            if depth == len(parts) and node["node_type"] == "group":
                raise InputError(
                    f"{target.ref} is a group, and only a tensor can be replaced",
                    f"To write into it, end it with a slash: {target.ref}/",
                )
        self.refuse_replacing(target)
        return key, True

    def _refresh_summaries(self) -> None:
        """Readers trust a group's consolidated metadata, and would not see the new arrays."""
        import zarr

        keys = [key.split("/") for key in self._moves]
        groups = {"/".join(parts[:depth]) for parts in keys for depth in range(len(parts))}
        for group in sorted(groups, reverse=True):
            folder = os.path.join(self.path, group)
            if (_read_node(folder) or {}).get("consolidated_metadata"):
                with warnings.catch_warnings(action="ignore"):
                    zarr.consolidate_metadata(folder)


def _require_zarr(name: str) -> None:
    if find_spec("zarr") is None:
        raise MachineError(
            f"{name} is Zarr, and the zarr package is not installed",
            "Install it with: pip install 'tensorop-cli[zarr]'",
        )


def _read_node(folder: str) -> dict[str, Any] | None:
    """The metadata of the array or group in this folder, if there is one."""
    path = os.path.join(folder, _METADATA)
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            node = json.load(file)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        node = None
    if not isinstance(node, dict) or node.get("node_type") not in ("array", "group"):
        raise InputError(f"{path} is damaged: it describes neither an array nor a group")
    return node


def _old_version_error(path: str) -> InputError:
    # Version 2 lets a store name pickle as its codec.
    return InputError(
        f"{path} is a Zarr version 2 store, and tensorop takes version 3",
        "Convert it with: zarr migrate v3",
    )


def _is_plain(key: str) -> bool:
    return not {".", ".."} & set(key.split("/"))


def _bits(dtype: DType, fill_value: str | float) -> int:
    if isinstance(fill_value, str) and fill_value.startswith("0x"):
        return int(fill_value, 16)
    with np.errstate(all="ignore"):
        return int(dtype.bits.encode(np.array([float(fill_value)]))[0])


def _parts(target: Target) -> list[str]:
    return (target.key or "").split("/")


def _is_vacant(folder: str) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return not os.path.lexists(folder.rstrip("/"))
