"""A folder of tensor files: `dump:a/x` is `dump/a/x.npy`, and `dump:b/y` is `dump/b.npz:y`.

Files whose keys would be the same keep their suffixes in them.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import Container, Entry
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.tensor import Storage

_SUFFIXES = (
    *(".npy", ".npz", ".h5", ".hdf5", ".hdf", ".nc", ".safetensors", ".zarr"),
    *(".pt", ".pth", ".pb", ".onnx", ".gguf"),
)
_SHARED_SUFFIXES = (".bin", ".ckpt", ".mat")
"""Other files have these too, so the content must confirm them."""
_ALL_SUFFIXES = _SUFFIXES + _SHARED_SUFFIXES
_MAX_NAMES_SEEN = 100_000


class TensorFolder(Container):
    """Each file is open only while it is read, so there may be any number."""

    @staticmethod
    def recognises(source: Source) -> bool:
        names = islice(_names_under(source.path), _MAX_NAMES_SEEN)
        return any(name.endswith(_ALL_SUFFIXES) for name in names)

    def entries(self, group: str = "") -> Iterator[Entry]:
        if _is_plain(group) and self._is_subfolder(group.rstrip("/")):
            return self._walk(group, ())
        found = self._locate(group.rstrip("/"))
        return self._inside(*found[:2], f"{found[2]}/".lstrip("/")) if found else iter(())

    def entry(self, key: str) -> Entry | None:
        if (found := self._locate(key)) is None:
            return None
        path, label, inner = found
        with self.opener.another() as own:
            entry = _entry_in(own.container(path), inner)
        return entry and entry._replace(key=f"{label}/{entry.key}" if entry.key else label)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        found = self._locate(entry.key)
        if found is None:
            raise InputError(f"{self.source.name}:{entry.key} was removed while it was being read")
        path, _, inner = found
        return self.opener.owned_by_storage(
            lambda own: own.container(path).storage(entry._replace(key=inner), view)
        )

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        if found := self._locate(key):
            path, _, inner = found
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
            return (self._path(names[0]), label, inner) if names else None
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
            if self._is_member(name):
                stem = os.path.splitext(name)[0]
                is_clear = self._members_called(stem) == [name] and not self._is_member(stem)
                # Only a key with no more after it can share its name with a folder.
                is_clear &= name.endswith(".npy") or not self._is_subfolder(stem)
                yield from self._inside(self._path(name), stem if is_clear else name, "")
            elif self._is_subfolder(name):
                yield from self._walk(f"{name}/", (*above, place))

    def _inside(self, path: str, label: str, group: str) -> Iterator[Entry]:
        try:
            with self.opener.another() as own:
                container = own.container(path)
                entries = list(container.entries(group)) if container.keyed or not group else []
        except InputError as error:
            entries = [Entry("", None, f"unreadable: {error.message}")]
        return (each._replace(key=f"{label}/{each.key}" if each.key else label) for each in entries)

    def _members_called(self, stem: str) -> list[str]:
        return [stem + suffix for suffix in _ALL_SUFFIXES if self._is_member(stem + suffix)]

    def _is_member(self, name: str) -> bool:
        if not name.endswith(_ALL_SUFFIXES):
            return False
        if name.endswith(".zarr"):
            return os.path.isfile(os.path.join(self._path(name), "zarr.json"))
        if not os.path.isfile(path := self._path(name)):
            return False
        if name.endswith(_SUFFIXES):
            return True
        with suppress(InputError), Source(path) as source:
            return self.opener.format_of(source) is not None
        return False

    def _is_subfolder(self, name: str) -> bool:
        return os.path.isdir(self._path(name)) and not self._is_member(name)

    def _path(self, name: str) -> str:
        return os.path.join(self.source.path, name)


def _entry_in(container: Container, key: str) -> Entry | None:
    if container.keyed:
        return container.entry(key) if key else None
    return None if key else next(container.entries())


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
