"""From a reference, as typed, to a tensor. Opening reads headers only."""

from __future__ import annotations

import os
import re
import stat
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import DType, find_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.notation import MAX_TEXT, is_layout_text, parse_layout
from tensorop_cli.core.text import plural
from tensorop_cli.core.views import indexed
from tensorop_cli.store.container import Container, Entry
from tensorop_cli.store.detect import is_zarr, open_container
from tensorop_cli.store.reference import Suffix, cuts, parse_suffix
from tensorop_cli.store.source import STDIN, Source

if TYPE_CHECKING:
    from tensorop_cli.store.tensor import Tensor

_MAX_NAMES_COMPARED = 500


class Input(NamedTuple):
    """`tensor` and `entry` are None for a layout with no data; `path` is None for stdin too."""

    ref: str
    layout: AnyLayout
    tensor: Tensor | None
    view: bool
    warnings: tuple[str, ...]
    path: str | None
    entry: Entry | None = None
    format: str | None = None


class Listing(NamedTuple):
    """Entries of a container: all that lie under `group`, or those that fit a pattern.

    `dtype`, as in `acts.npz@bf16`, has been given to every entry of its width.
    """

    path: str
    container: Container
    group: str
    entries: list[Entry]
    dtype: DType | None = None

    def ref(self, entry: Entry) -> str:
        if self.dtype and entry.layout and entry.layout.dtype == self.dtype:
            return f"{self.path}:{entry.key}@{self.dtype.short}"
        return f"{self.path}:{entry.key}"

    def open(self, entry: Entry) -> Input:
        return _open_entry(self.ref(entry), self.path, self.container, entry, Suffix())


class Reader(ExitStack):
    """Opens each file once, and keeps it open until it closes. `memory` bounds chunk caches."""

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self._sources: dict[tuple[int, int] | None, Source] = {}
        self._containers: dict[object, Container] = {}

    def open(self, text: str) -> Input:
        located = _split_path(text)
        if located is None:
            return Input(text, parse_layout(text), None, False, (), None)
        path, rest = located
        if rest.startswith(":"):
            container = self._container(path)
            entry, rest = _find_key(container, rest[1:]) or _only_entry(path, container, rest[1:])
            suffix = parse_suffix(rest)
            if suffix.shape is not None:
                raise InputError(
                    f"{text} gives a shape to a tensor that has one",
                    "Only a raw dump takes @DTYPE:SHAPE. Use reshape to change a shape.",
                )
        else:
            suffix = parse_suffix(rest)
            container = self._container(path, suffix)
            entry, _ = _only_entry(path, container, "")
        return _open_entry(text, path, container, entry, suffix)

    def listing(self, text: str) -> Listing | None:
        """What a container, a group or a pattern holds. None where the text names one tensor."""
        path, rest = _split_path(text) or (None, "")
        before, at, after = rest.rpartition("@")
        dtype = find_dtype(after) if at else None
        place = before if dtype else rest
        if path is None or place[:1] not in ("", ":"):
            return None
        container = self._container(path)
        if not container.keyed or (rest[:1] == ":" and _find_key(container, rest[1:])):
            return None
        group = _as_group(place[1:])
        entries = list(container.entries(group))
        if group and not entries:
            group, entries = "", _fitting(path, container, place[1:])
            if not entries:
                return None
        if dtype:
            entries = [_retyped(entry, dtype) for entry in entries]
        return Listing(path, container, group, entries, dtype)

    def _container(self, path: str, suffix: Suffix = Suffix()) -> Container:  # noqa: B008
        status = None if path == STDIN else os.stat(path)
        file = (status.st_dev, status.st_ino) if status else None
        reading = file if suffix.shape is None else (file, suffix.dtype, suffix.shape)
        if reading in self._containers:
            return self._containers[reading]
        container: Container
        if status and stat.S_ISDIR(status.st_mode):
            from tensorop_cli.store.formats.zarr import ZarrStore

            container = ZarrStore(path, self.memory)
        else:
            if file not in self._sources:
                self._sources[file] = self.enter_context(Source(path))
            elif self._sources[file].size is None:
                raise InputError(f"{self._sources[file].name} is a pipe, and is named in two ways")
            if suffix.dtype is not None and suffix.shape is not None:
                from tensorop_cli.store.formats.raw import RawFile

                container = RawFile(self._sources[file], suffix.dtype, suffix.shape)
            else:
                container = open_container(self._sources[file], self.memory)
        self.callback(container.close)
        self._containers[reading] = container
        return container


def _split_path(text: str) -> tuple[str, str] | None:
    """The file that the text starts with, and the rest. None for a layout."""
    if len(text) > MAX_TEXT:
        raise InputError(f"a name of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    for name, rest in cuts(text, ":@["):
        if name == STDIN:
            return name, rest
        # The shell leaves ~ alone inside the quotes that a slice needs.
        for path in (name, os.path.expanduser(name)) if name[:1] == "~" else (name,):
            if os.path.exists(path) and (not os.path.isdir(path) or is_zarr(path)):
                return path, rest
    if is_layout_text(text):
        return None
    raise _no_such_file(text)


def _no_such_file(text: str) -> InputError:
    if re.match(r"[a-z0-9]+://", text):
        return InputError(f"{text} is not a local file", "Download it first.")
    folder, base = "", text
    for name, _ in cuts(text, "/"):
        if name != text and os.path.isdir(name):
            folder, base = f"{name}/", text[len(name) + 1 :]
            break
    path = folder + re.split(r"[:@\[]", base)[0]
    if not path:
        return InputError(f"{text!r} names no file", "Name a file, or a layout: 'f32[2,3]'.")
    if os.path.isdir(path):
        return InputError(f"{path} is a folder, and not a Zarr store", "Name a file in it.")
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            return InputError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    except (OSError, ValueError) as error:
        return InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}")
    hint = None
    if re.fullmatch(r"\w+\[.*", text):
        hint = "If it is a layout, start it with a dtype such as f32, bf16 or i64."
    elif os.access(folder or ".", os.R_OK):
        from difflib import get_close_matches

        names = os.listdir(folder or ".")
        # Among thousands of numbered dumps the nearest name is slow to find, and says nothing.
        names = names if len(names) <= _MAX_NAMES_COMPARED else []
        near = get_close_matches(path[len(folder) :], names, 1, 0.7)
        hint = f"Did you mean {folder}{near[0]}?" if near else f"Looked from {os.getcwd()}."
    return InputError(f"{path}: no such file", hint)


def _as_group(key: str) -> str:
    return f"{key.strip('/')}/".lstrip("/")


def _fitting(path: str, container: Container, key: str) -> list[Entry]:
    """Empty where the key is no pattern. Brackets that fit nothing are more likely a slice."""
    if not re.search(r"[*?\[]", key):
        return []
    from fnmatch import translate

    pattern = key.strip("/")
    matches = re.compile(f"{translate(pattern)}|{translate(pattern + '/*')}").match
    under = _as_group(re.split(r"[*?\[]", pattern)[0].rpartition("/")[0])
    entries = [entry for entry in container.entries(under) if matches(entry.key)]
    if not entries and re.search(r"[*?]", key):
        raise _no_such_key(f"no key in {path} fits {key!r}", key, container)
    return entries


def _retyped(entry: Entry, dtype: DType) -> Entry:
    if entry.layout is None or entry.layout.dtype.itemsize != dtype.itemsize:
        return entry
    return entry._replace(layout=entry.layout._replace(dtype=dtype), problem=None)


def _find_key(container: Container, text: str) -> tuple[Entry, str] | None:
    for key, rest in cuts(text, "@["):
        for spelling in dict.fromkeys((key, key.lstrip("/"), f"/{key}")):
            if spelling.strip("/") and (entry := container.entry(spelling)):
                return entry, rest
    return None


def _only_entry(path: str, container: Container, text: str) -> tuple[Entry, str]:
    """The one tensor of a file named with no key; else the error that `text` deserves."""
    key = re.split(r"[@\[]", text)[0]
    if key.strip("/") and not container.keyed:
        raise InputError(f"{path} holds one tensor, with no key", f"Leave out ':{key}'.")
    if key.strip("/"):
        inside = [entry.key for entry in container.entries(_as_group(key))]
        if inside:
            raise _no_such_key(f"{path}:{key} is a group, not a tensor", "", container, inside)
        raise _no_such_key(f"{path} has no tensor {key!r}", key, container)
    entries = list(container.entries())
    tensors = [entry for entry in entries if entry.layout is not None] or entries
    if len(tensors) > 1:
        tensors = [entry for entry in tensors if entry.link is None] or tensors
    if len(tensors) == 1:
        return tensors[0], text[len(key) :]
    keys = [entry.key for entry in tensors if entry.layout is not None]
    if not keys:
        raise InputError(f"{path} holds no tensor", "tensorop inspect lists what it does hold.")
    message = f"{path} holds {plural(len(keys), 'tensor')}: name one, as in {path}:{keys[0]}"
    raise _no_such_key(message, "", container, keys)


def _no_such_key(
    message: str, wanted: str, container: Container, keys: list[str] | None = None
) -> InputError:
    from tensorop_cli.store.nearest import list_nearest

    keys = keys or [entry.key for entry in container.entries() if entry.layout is not None]
    if not keys:
        return InputError(message, "It holds no tensor.")
    order = ", nearest first" if wanted else ""
    return InputError(message, f"Keys{order}: {list_nearest(wanted.strip('/'), keys)}")


def _open_entry(ref: str, path: str, container: Container, entry: Entry, suffix: Suffix) -> Input:
    from tensorop_cli.store.tensor import Tensor

    name = f"{path}:{entry.key}" if entry.key else path
    layout = _typed_layout(name, entry, suffix)
    for index in suffix.indices:
        layout = indexed(layout, index)
    storage = container.storage(entry, layout)
    warnings = tuple(f"{name} {warning}" for warning in entry.warnings)
    file = None if path == STDIN else path
    tensor, is_view = Tensor(storage, layout), bool(suffix.indices)
    return Input(ref, layout, tensor, is_view, warnings, file, entry, container.format)


def _typed_layout(name: str, entry: Entry, suffix: Suffix) -> Layout:
    if entry.layout is None:
        raise InputError(f"{name} is {entry.problem}", "Only arrays of numbers can be read.")
    stored = entry.layout.dtype
    if suffix.dtype is None:
        if entry.problem is None:
            return entry.layout
        hint = f"{name}@{stored.short} reads its bits as integers."
        if stored.itemsize == 2:
            hint = f"This is how bfloat16 is usually saved. If it is that, write {name}@bf16."
        raise InputError(f"{name} is {entry.problem}", hint)
    if suffix.dtype.itemsize != stored.itemsize:
        raise InputError(
            f"{name} has elements of {plural(stored.itemsize, 'byte')} "
            f"({entry.problem or stored}), but {suffix.dtype} takes {suffix.dtype.itemsize}",
            "@DTYPE says what the stored bytes are. --out-dtype converts a result.",
        )
    return entry.layout._replace(dtype=suffix.dtype)
