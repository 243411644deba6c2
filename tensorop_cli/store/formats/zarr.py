"""Zarr version 3 stores on disk. Listing reads their JSON; values go through the zarr package."""

import json
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout, check_limits
from tensorop_cli.store.chunked import ChunkedStorage, Selection
from tensorop_cli.store.container import Container, Entry, chunk_warnings, packing_warnings
from tensorop_cli.store.flat import write_error
from tensorop_cli.store.tensor import HostArray, Storage

METADATA = "zarr.json"


class ZarrStore(Container):
    """A group, or a single array, which has no key."""

    format = "Zarr"

    def __init__(self, path: str, memory: int) -> None:
        self._path = path
        self._memory = memory
        root = read_node(path)
        if root is None:
            raise old_version_error(path)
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
        require_zarr(name)
        from zarr import Array
        from zarr.storage import LocalStore, StorePath

        folder = os.path.join(self._path, entry.key)
        node = read_node(folder) or {}
        try:
            if node["data_type"] == "bfloat16":
                # The package lacks this extension, and only the bits are needed.
                node |= {"data_type": "uint16", "fill_value": _bfloat16_bits(node["fill_value"])}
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
        for name in sorted(os.listdir(folder)):
            if entry := self._describe(group + name):
                yield entry
            elif os.path.isfile(os.path.join(folder, name, METADATA)):
                yield from self._walk(f"{group}{name}/", above | {place: group})

    def _describe(self, key: str) -> Entry | None:
        try:
            node = read_node(os.path.join(self._path, key))
            return self._array_entry(key, node) if node and node["node_type"] == "array" else None
        except InputError as error:
            return Entry(key, None, f"unreadable: {error.message}")
        except (KeyError, TypeError, ValueError, AttributeError):
            return Entry(key, None, f"damaged: its {METADATA} does not describe an array")

    def _array_entry(self, key: str, node: dict[str, Any]) -> Entry:
        kind, attributes = node["data_type"], node.get("attributes") or {}
        kind = kind if isinstance(kind, str) else kind["name"]
        if kind not in DTYPES:
            return Entry(key, None, f"an array of {kind}, which tensorop cannot read")
        marked = kind == "uint16" and attributes.get("dtype") == "bfloat16"
        dtype = BFLOAT16 if marked else DTYPES[kind]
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
        cautions = chunk_warnings(layout, chunks, self._memory) + packing_warnings(attributes)
        return Entry(key, layout, None, storage, tuple(chunks), filters, warnings=cautions)


class ZarrStorage(ChunkedStorage):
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


def require_zarr(name: str) -> None:
    if find_spec("zarr") is None:
        raise MachineError(
            f"{name} is Zarr, and the zarr package is not installed",
            "Install it with: pip install 'tensorop-cli[zarr]'",
        )


def read_node(folder: str) -> dict[str, Any] | None:
    """The metadata of the array or group in this folder, if there is one."""
    path = os.path.join(folder, METADATA)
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


def old_version_error(path: str) -> InputError:
    # Version 2 lets a store name pickle as its codec.
    return InputError(
        f"{path} is a Zarr version 2 store, and tensorop takes version 3",
        "Convert it with: zarr migrate v3",
    )


def _is_plain(key: str) -> bool:
    return not {".", ".."} & set(key.split("/"))


def _bfloat16_bits(fill_value: str | float) -> int:
    if isinstance(fill_value, str) and fill_value.startswith("0x"):
        return int(fill_value, 16)
    bits = int(np.float32(float(fill_value)).view(np.uint32))
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
