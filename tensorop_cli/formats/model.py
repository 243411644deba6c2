"""A model's folder, or the `*.index.json` in it that says which shard holds each tensor."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import Container, Entry, Opener
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.folder import TensorFolder
from tensorop_cli.tensors.tensor import Storage

_INDEX = ".index.json"
_WEIGHTS = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
)
"""In the order of preference, as a folder may hold a model in several forms."""
_FORM = re.compile(
    r"(?P<role>diffusion_|adapter_|)(?:(?:pytorch|tf|flax|rust|openvino)_)?model(?:-\d+-of-\d+)?"
    r"(?P<form>\.[^/]+?)(?:\.index\.json)?"
)
"""The files of one role hold the same weights, as model.safetensors and tf_model.h5 do."""
_EXPORTS = ("onnx/", "openvino/", "coreml/", "original/")
_NUMBER = re.compile(r"-\d+-of-\d+")
_CONFIGURATIONS = {"config.json", "adapter_config.json"}
_MAX_INDEX_BYTES = 100_000_000
# A folder of dumps is asked once for each job that reads it, and may hold any number of files.
_MAX_NAMES_SEEN = 500


class ShardIndex(Container):
    """A shard is open only while it is read, so there may be any number.

    What the shards hold and the index omits has the key `SHARD/KEY`.
    """

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self._shard_of = remembered(_read_index, source)
        self._folder = os.path.dirname(source.path)

    @cached_property
    def shards(self) -> dict[str, None]:
        """Those that it names, and any others of their numbered series."""
        names = set(self._shard_of.values())
        series = {_NUMBER.sub("", name) for name in names if _NUMBER.search(name)}
        with suppress(OSError):
            beside = filter(_NUMBER.search, os.listdir(self._folder or "."))
            names.update(name for name in beside if _NUMBER.sub("", name) in series)
        return dict.fromkeys(sorted(names, key=natural_key))

    def entries(self, group: str = "") -> Iterator[Entry]:
        keys = [key for key in self._shard_of if key.startswith(group)]
        needed = {self._shard_of[key] for key in keys}
        listed, omitted, faults = {}, [], {}
        for shard in self.shards:
            if shard not in needed and not f"{shard}/".startswith(group[: len(shard) + 1]):
                continue
            for entry in self._entries_in(shard):
                if self._shard_of.get(entry.key) == shard:
                    listed[entry.key] = entry
                elif shard in needed and not entry.key and entry.is_damaged:
                    faults[shard] = entry
                else:
                    omitted.append(entry.under(shard)._replace(is_extra=True))
        for key in keys:
            fault = faults.get(self._shard_of[key])
            yield listed.get(key) or (fault._replace(key=key) if fault else self._lacking(key))
        yield from (each for each in omitted if each.key.startswith(group))

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        return self.entries(prefix)

    def entry(self, key: str) -> Entry | None:
        if (found := self._locate(key)) is None:
            return None
        shard, inner = found
        try:
            entry = self.opener.entry_in(self._readable_path(shard), inner)
        except InputError as error:
            return Entry(key, None, f"unreadable: {error.message}")
        if key in self._shard_of:
            return entry or self._lacking(key)
        return entry and entry.under(shard)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        found = self._locate(entry.key)
        assert found is not None
        path = self._readable_path(found[0])
        return self.opener.storage_in(path, entry._replace(key=found[1]), view)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        if found := self._locate(key):
            return iter([(self._path(found[0]), found[1])])
        shards = (shard for each, shard in self._shard_of.items() if each.startswith(key))
        return ((self._path(shard), "") for shard in shards)

    def _locate(self, key: str) -> tuple[str, str] | None:
        """The shard, and the key in it."""
        if key in self._shard_of:
            return self._shard_of[key], key
        found = (shard for shard in self.shards if f"{key}/".startswith(f"{shard}/"))
        return next(((shard, key[len(shard) + 1 :]) for shard in found), None)

    def _entries_in(self, shard: str) -> list[Entry]:
        try:
            return self.opener.entries_in(self._readable_path(shard))
        except InputError as error:
            return [Entry("", None, f"unreadable: {error.message}")]

    def _lacking(self, key: str) -> Entry:
        return Entry(key, None, f"unreadable: its shard {self._path(self._shard_of[key])} lacks it")

    def _path(self, shard: str) -> str:
        return os.path.join(self._folder, shard)

    def _readable_path(self, shard: str) -> str:
        if not os.path.isfile(path := self._path(shard)):
            raise InputError(f"its shard {path} is missing")
        if path.lower().endswith(_INDEX):
            raise InputError(f"its shard {path} is itself an index")
        return path


class ModelFolder(Container):
    """The keys of its index or its one file of weights, then those of a folder for all else."""

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        name, *others = _weights_in(source.path)
        if others:
            raise InputError(
                f"{source.name} has several indexes: {format_list([name, *others])}", "Name one."
            )
        self._path = os.path.join(source.path, name)
        self._weights = opener.container(self._path)
        self._others = _OtherFiles(source, opener, name, self._weights)
        self.records_order = self._weights.records_order
        self.keyed = self._weights.keyed or any(self._others.entries())

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_weights_in(source.path))

    def entries(self, group: str = "") -> Iterator[Entry]:
        main = self._weights.entries(group) if self._weights.keyed or not group else ()
        return chain(main, () if self._others.is_taken(group[:-1]) else self._others.entries(group))

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        is_main_group = prefix.endswith(".") and self._others.is_taken(prefix[:-1])
        others = () if is_main_group else self._others.starting_with(prefix)
        return chain(self._weights.starting_with(prefix), others)

    def entry(self, key: str) -> Entry | None:
        return self._weights.entry(key) or self._others.entry(key)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        is_other = entry.is_extra and self._weights.entry(entry.key) is None
        return (self._others if is_other else self._weights).storage(entry, view)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        yield self._path, key
        yield from self._weights.places_behind(key)
        if not self._others.is_taken(key):
            yield from self._others.places_behind(key)


class _OtherFiles(TensorFolder):
    """The tensors of a model's folder that lie outside its main weights."""

    foreign_weights = re.compile(rf"\.bin$|{TensorFolder.foreign_weights.pattern}")

    def __init__(self, source: Source, opener: Opener, name: str, weights: Container) -> None:
        super().__init__(source, opener)
        self._name, self._weights = name, weights

    def is_taken(self, key: str) -> bool:
        """Whether the main weights have it, as a key or as a group that ends at a dot."""
        return bool(
            key and (self._weights.entry(key) or any(self._weights.starting_with(f"{key}.")))
        )

    def entry(self, key: str) -> Entry | None:
        entry = None if self.is_taken(key) else super().entry(key)
        return entry and entry._replace(is_extra=True)

    def _in_file(self, name: str) -> Iterable[Entry]:
        shards = self._weights.shards if isinstance(self._weights, ShardIndex) else ()
        return () if name == self._name or name in shards else super()._in_file(name)

    def _inside(self, name: str, label: str, group: str) -> list[Entry]:
        entries = super()._inside(name, label, group)
        is_lone = [each.key for each in entries] == [label]
        clashes = self.is_taken if is_lone else self._weights.entry
        if label != name and any(clashes(each.key) for each in entries):
            return self._inside(name, name, group)
        # Settings such as training_args.bin are no part of the weights.
        return [self._extra(each, name) for each in entries if each.layout or each.is_broken]

    def _as_bytes(self, name: str) -> Entry:
        return self._extra(super()._as_bytes(name), name)

    def _extra(self, entry: Entry, name: str) -> Entry:
        own, main = _FORM.fullmatch(name), _FORM.fullmatch(self._name)
        is_copy = own and main and own["role"] == main["role"] and own["form"] != main["form"]
        return entry._replace(is_extra=True, is_optional=bool(is_copy) or name.startswith(_EXPORTS))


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
