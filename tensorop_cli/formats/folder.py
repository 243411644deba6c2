"""A folder of tensor files: `dump:a/x` is `dump/a/x.npy`, and `dump:b/y` is `dump/b.npz:y`.

Files whose keys would be the same keep their suffixes in them.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import Container, Entry
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage

_SUFFIXES = (
    *(".npy", ".npz", ".h5", ".hdf5", ".hdf", ".nc", ".safetensors", ".zarr"),
    *(".pt", ".pth", ".pb", ".onnx", ".gguf"),
)
_SHARED_SUFFIXES = (".bin", ".ckpt", ".mat")
"""Other files have these too, so the content must confirm them."""
_ALL_SUFFIXES = _SUFFIXES + _SHARED_SUFFIXES
_PYTORCH_WEIGHTS = re.compile(r"((pytorch|adapter)_model[^/]*\.bin|\.pth?\.tar)$")
"""These need no confirming: if one cannot be read, that is a fault."""
_INDEXES = (".safetensors.index.json", ".bin.index.json")
_FOREIGN_WEIGHTS = re.compile(
    r"(model[^/]*\.bin|\.data-\d+-of-\d+"
    r"|\.(ckpt|distcp|keras|mlmodel|msgpack|nemo|ort|ot|pdiparams|pdparams|pt2|pte|tflite))$"
)
_MAX_NAMES_SEEN = 100_000


class TensorFolder(Container):
    """Each file is open only while it is read, so there may be any number.

    A file of weights in another format is listed as its bytes, which can be compared.
    """

    foreign_weights = _FOREIGN_WEIGHTS

    @staticmethod
    def recognises(source: Source) -> bool:
        names = islice(_names_under(source.path), _MAX_NAMES_SEEN)
        return any(map(_may_be_member, names))

    def entries(self, group: str = "") -> Iterator[Entry]:
        if _is_plain(group) and self._is_subfolder(group.rstrip("/")):
            return self._walk(group, ())
        if (found := self._locate(group.rstrip("/"))) is None:
            return iter(())
        name, label, inner = found
        return iter(self._inside(name, label, f"{inner}/".lstrip("/")))

    def entry(self, key: str) -> Entry | None:
        if (found := self._locate(key)) is None:
            return self._as_bytes(key) if _is_plain(key) and self._is_foreign(key) else None
        name, label, inner = found
        entry = self.opener.entry_in(self._path(name), inner)
        return entry and entry.under(label)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        if entry.storage == "bytes":
            path = self._path(entry.key)
            return self.opener.owned_by_storage(
                lambda own: FileStorage(own.enter_context(Source(path)).descriptor, path)
            )
        if (found := self._locate(entry.key)) is None:
            raise InputError(f"{self.source.name}:{entry.key} was removed while it was being read")
        name, _, inner = found
        return self.opener.storage_in(self._path(name), entry._replace(key=inner), view)

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        if found := self._locate(key):
            path, inner = self._path(found[0]), found[2]
            yield path, inner
            with self.opener.another() as own:
                yield from own.container(path).places_behind(inner)

    def _locate(self, key: str) -> tuple[str, str, str] | None:
        """The file that holds the key, the start of the key that names it, and the rest."""
        parts = key.split("/") if _is_plain(key) else []
        for depth in range(1, len(parts) + 1):
            label, inner = "/".join(parts[:depth]), "/".join(parts[depth:])
            if inner and self._is_subfolder(label):
                continue
            names = [label] if self._is_member(label) else self._members_called(label)
            if len(names) > 1:
                raise InputError(
                    f"{self.source.name}:{label} could be {format_list(names, 'or')}",
                    "Write the key with its suffix.",
                )
            return (names[0], label, inner) if names else None
        return None

    def _walk(self, group: str, above: tuple[str, ...]) -> Iterator[Entry]:
        folder = self._path(group)
        if (place := os.path.realpath(folder)) in above:
            yield Entry(group[:-1], None, "a link to a folder that holds it")
            return
        try:
            names = [group + name for name in os.listdir(folder) if not name.startswith(".")]
        except OSError as error:
            yield Entry(group[:-1], None, f"unreadable: {error.strerror}")
            return
        for name in sorted(names, key=lambda name: (natural_key(os.path.splitext(name)[0]), name)):
            if self._is_subfolder(name):
                yield from self._walk(f"{name}/", (*above, place))
            else:
                yield from self._in_file(name)

    def _in_file(self, name: str) -> Iterable[Entry]:
        path, stem = self._path(name), os.path.splitext(name)[0]
        if self._is_member(name):
            is_clear = self._members_called(stem) == [name] and not self._is_member(stem)
            # Only a key with no more after it can share its name with a folder.
            is_clear &= name.endswith(".npy") or not self._is_subfolder(stem)
            return self._inside(name, stem if is_clear else name, "")
        if self._is_foreign(name):
            return [self._as_bytes(name)]
        if name.endswith(_INDEXES) and os.path.isfile(path):
            # Its shards are listed as files, but only the index knows of one that is missing.
            return [each for each in self._inside(name, name, "") if each.is_damaged]
        names_weights = _may_be_member(name) or name.endswith(_INDEXES)
        if (names_weights or self.foreign_weights.search(name)) and not os.path.exists(path):
            return [Entry(name, None, "unreadable: it is a link to a file that does not exist")]
        return []

    def _inside(self, name: str, label: str, group: str) -> list[Entry]:
        return [each.under(label) for each in self.opener.entries_in(self._path(name), group)]

    def _as_bytes(self, name: str) -> Entry:
        layout = Layout.dense(DTYPES["uint8"], (os.path.getsize(self._path(name)),))
        return Entry(name, layout, storage="bytes", is_extra=True)

    def _members_called(self, stem: str) -> list[str]:
        return [stem + suffix for suffix in _ALL_SUFFIXES if self._is_member(stem + suffix)]

    def _is_member(self, name: str) -> bool:
        if not _may_be_member(name):
            return False
        if name.endswith(".zarr"):
            markers = ("zarr.json", ".zgroup", ".zarray")
            return any(os.path.isfile(os.path.join(self._path(name), each)) for each in markers)
        if not os.path.isfile(path := self._path(name)):
            return False
        if name.endswith(_SUFFIXES) or _PYTORCH_WEIGHTS.search(name):
            return True
        try:
            with Source(path) as source:
                return self.opener.format_of(source) is not None
        except InputError:
            return True  # It may not be read, and is listed so.

    def _is_foreign(self, name: str) -> bool:
        return bool(self.foreign_weights.search(name)) and os.path.isfile(self._path(name))

    def _is_subfolder(self, name: str) -> bool:
        return os.path.isdir(self._path(name)) and not self._is_member(name)

    def _path(self, name: str) -> str:
        return os.path.join(self.source.path, name)


def _may_be_member(name: str) -> bool:
    return name.endswith(_ALL_SUFFIXES) or bool(_PYTORCH_WEIGHTS.search(name))


def _is_plain(key: str) -> bool:
    """Whether it stays inside the folder."""
    return not key.startswith("/") and not {".", ".."} & set(key.split("/"))


def _names_under(top: str) -> Iterator[str]:
    """Lazily, since the first will usually do."""
    folders = [top]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as found:
            for each in found:
                if not each.name.startswith("."):
                    yield each.name
                    folders += [each.path] * each.is_dir(follow_symlinks=False)
