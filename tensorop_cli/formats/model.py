"""A model's folder, or the `*.index.json` in it that says which shard holds each tensor."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import Container, Entry, IndexedContainer, Opener
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.tensor import Storage

_INDEX = ".index.json"
_WEIGHTS = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
)
"""In the order of preference, as a folder may hold a model in several forms."""
_CONFIGURATIONS = {"config.json", "adapter_config.json"}
_MAX_INDEX_BYTES = 100_000_000
# A folder of dumps is asked once for each job that reads it, and may hold any number of files.
_MAX_NAMES_SEEN = 500


class ShardIndex(IndexedContainer):
    """A shard is opened when one of its tensors is first asked for."""

    index: Mapping[str, str]
    records_order = False

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_index, source)

    def describe(self, key: str) -> Entry:
        try:
            entry = self._shard(key).entry(key)
        except InputError as error:
            return Entry(key, None, f"unreadable: {error.message}")
        return entry or Entry(key, None, f"unreadable: its shard {self._path(key)} lacks it")

    def storage(self, entry: Entry, view: Layout) -> Storage:
        return self._shard(entry.key).storage(entry, view)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        keys = [key] if key in self.index else (each for each in self.index if each.startswith(key))
        return ((self._path(each), each if each == key else "") for each in keys)

    def _path(self, key: str) -> str:
        return os.path.join(os.path.dirname(self.source.path), self.index[key])

    def _shard(self, key: str) -> Container:
        if not os.path.isfile(path := self._path(key)):
            raise InputError(f"its shard {path} is missing")
        if isinstance(shard := self.opener.container(path), ShardIndex):
            raise InputError(f"its shard {path} is itself an index")
        return shard


class ModelFolder(Container):
    """It stands for its index, or for its one file of weights."""

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        name, *others = _weights_in(source.path)
        if others:
            raise InputError(
                f"{source.name} has several indexes: {format_list([name, *others])}", "Name one."
            )
        self._path = os.path.join(source.path, name)
        self._weights = opener.container(self._path)
        self.records_order, self.keyed = self._weights.records_order, self._weights.keyed

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_weights_in(source.path))

    def entries(self, group: str = "") -> Iterator[Entry]:
        return self._weights.entries(group)

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        return self._weights.starting_with(prefix)

    def entry(self, key: str) -> Entry | None:
        return self._weights.entry(key)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        return self._weights.storage(entry, view)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        yield self._path, key
        yield from self._weights.places_behind(key)


def _weights_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as found:
            names = {each.name for each in islice(found, _MAX_NAMES_SEEN) if each.is_file()}
    except OSError:
        return []
    names = {name for name in names if not name.startswith(".")}
    # Beside other files, and with no configuration, a file of such a name is one dump of many.
    is_model = bool(names & _CONFIGURATIONS) or not any(
        name.endswith((".npy", ".npz", ".h5", ".pt")) for name in names
    )
    for name in _WEIGHTS:
        if name in names and is_model:
            return [name]
        if os.path.isfile(os.path.join(folder, name + _INDEX)):
            return [name + _INDEX]
    return sorted(name for name in names if name.endswith(_INDEX))


def _read_index(source: Source) -> dict[str, str]:
    size = source.size or 0
    if size > _MAX_INDEX_BYTES:
        raise InputError(f"{source.name} is past the limit of {_MAX_INDEX_BYTES:,} bytes")
    try:
        shards = json.loads(source.peek(0, size))["weight_map"]
        for name in set(shards.values()):
            os.fsencode(name)
            if "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
                raise InputError(f"{source.name} names the shard {name!r}, outside its folder")
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{source.name} is not an index: it has no weight_map of files") from None
    return {key: shards[key] for key in sorted(shards, key=natural_key)}
