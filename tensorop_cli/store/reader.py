"""From a reference, as typed, to a tensor. Opening reads headers only."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import DTYPES, DType, find_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.notation import parse_layout
from tensorop_cli.core.text import format_list, plural
from tensorop_cli.core.views import indexed
from tensorop_cli.formats.base.container import Container, Entry
from tensorop_cli.formats.base.source import STDIN
from tensorop_cli.formats.registry import OpenFiles
from tensorop_cli.store.references import Suffix, cuts, parse_suffix, split_input

if TYPE_CHECKING:
    from tensorop_cli.tensors.tensor import Tensor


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


class Reader(OpenFiles):
    """Opens references. Each file stays open until the reader closes."""

    def open(self, text: str) -> Input:
        located = split_input(text)
        if located is None:
            return Input(text, parse_layout(text), None, False, (), None)
        path, rest = located
        if rest.startswith(":"):
            container = self.container(path)
            entry, rest = _find_key(container, rest[1:]) or _only_entry(path, container, rest[1:])
            suffix = parse_suffix(rest)
            if suffix.shape is not None:
                raise InputError(
                    f"{text} gives a shape to a tensor that has one",
                    "Only a raw dump takes @DTYPE:SHAPE. Use reshape to change a shape.",
                )
        else:
            suffix = parse_suffix(rest)
            raw = (
                (suffix.dtype, suffix.shape) if suffix.dtype and suffix.shape is not None else None
            )
            container = self.container(path, raw)
            entry, _ = _only_entry(path, container, "")
        return _open_entry(text, path, container, entry, suffix)

    def listing(self, text: str) -> Listing | None:
        """What a container, a group or a pattern holds. None where the text names one tensor."""
        path, rest = split_input(text) or (None, "")
        before, at, after = rest.rpartition("@")
        dtype = find_dtype(after) if at else None
        place = before if dtype else rest
        if path is None or place[:1] not in ("", ":"):
            return None
        container = self.container(path)
        if not container.keyed or (rest[:1] == ":" and _find_key(container, rest[1:])):
            return None
        group, entries = _group(container, place[1:])
        if group and not entries:
            group, entries = "", _fitting(path, container, place[1:])
            if not entries:
                return None
        if dtype:
            entries = [_retyped(entry, dtype) for entry in entries]
        return Listing(path, container, group, entries, dtype)


def _as_group(key: str) -> str:
    return f"{key.strip('/')}/".lstrip("/")


def _group(container: Container, key: str) -> tuple[str, list[Entry]]:
    """The start that a group's keys share, and its entries. It ends in a slash, or else a dot."""
    group = _as_group(key)
    entries = list(container.entries(group))
    if group and not entries and not key.endswith("/"):
        group = key.lstrip("/").removesuffix(".") + "."
        entries = list(container.starting_with(group))
    return group, entries


def _fitting(path: str, container: Container, key: str) -> list[Entry]:
    """Empty where the key is no pattern. Brackets that fit nothing are more likely a slice."""
    if not re.search(r"[*?\[]", key):
        return []
    from fnmatch import translate

    pattern = key.strip("/")
    matches = re.compile(f"{translate(pattern)}|{translate(pattern + '[/.]*')}").match
    start = re.split(r"[*?\[]", pattern)[0]
    entries = [entry for entry in container.starting_with(start) if matches(entry.key)]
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
    """The one tensor of a file named with no key; else an error that says what is wrong."""
    key = re.split(r"[@\[]", text)[0]
    if key.strip("/") and not container.keyed:
        raise InputError(f"{path} holds one tensor, with no key", f"Leave out ':{key}'.")
    if key.strip("/"):
        inside = [entry.key for entry in _group(container, key)[1]]
        if inside:
            raise _no_such_key(f"{path}:{key} is a group, not a tensor", "", container, inside)
        raise _no_such_key(f"{path} has no tensor {key!r}", key, container)
    entries = list(container.entries())
    tensors = [entry for entry in entries if entry.layout is not None] or entries
    if len(tensors) > 1:
        tensors = [each for each in tensors if each.link is None and not each.is_extra] or tensors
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
    from tensorop_cli.tensors.tensor import Tensor

    name = f"{path}:{entry.key}" if entry.key else path
    layout = _typed_layout(name, entry, suffix)
    for index in suffix.indices:
        layout = indexed(layout, index)
    storage = container.storage(entry, layout)
    warnings = tuple(f"{name} {warning}" for warning in (*entry.warnings, *storage.warnings))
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
        likely = [each for each in DTYPES.values() if each.carrier == stored.name != each.name]
        if likely and not entry.problem.endswith("cannot read"):
            refs = format_list((f"{name}@{each.short}" for each in likely), "or")
            what = format_list(likely, "or")
            hint = f"This is how {what} is usually saved. If it is that, write {refs}."
        raise InputError(f"{name} is {entry.problem}", hint)
    if suffix.dtype.itemsize != stored.itemsize:
        raise InputError(
            f"{name} has elements of {plural(stored.itemsize, 'byte')} "
            f"({entry.problem or stored}), but {suffix.dtype} takes {suffix.dtype.itemsize}",
            "@DTYPE says what the stored bytes are. --out-dtype converts a result.",
        )
    return entry.layout._replace(dtype=suffix.dtype)
