"""Where a line reads and writes, in a form that shows when two lines meet."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from tensorop_cli.formats import registry
from tensorop_cli.formats.base.format import Target
from tensorop_cli.store.references import split_future_input

_Value = TypeVar("_Value")


class Place(NamedTuple):
    """A file with its links resolved, and a key in it; an empty key is all of the file.

    An array of a Zarr store changes apart from the others, so its folder counts as the file.
    """

    path: str
    key: str = ""

    @property
    def name(self) -> str:
        return f"{self.path}/{self.key}" if self.key else self.path


class Read(NamedTuple):
    """A key may hold @ or [, so a reference can mean several places. The longest is first."""

    ref: str
    path: str
    """As it was typed."""
    places: tuple[Place, ...]
    keys: tuple[str, ...]
    is_folder: bool


def place_of(target: Target, path: str) -> Place:
    """`path` is the target's, with its links resolved."""
    return _place(path, target.key or "", target.format.is_folder)


def read_of(ref: str) -> Read | None:
    """None for a layout. The file need not exist yet."""
    if (split := split_future_input(ref)) is None:
        return None
    path, keys = split
    real, format = real_path(os.path.expanduser(path)), registry.format_by_suffix(path)
    is_folder = (format is not None and format.is_folder) or os.path.isdir(real)
    places = tuple(_place(real, key, is_folder) for key in keys)
    return Read(ref, path, places, tuple(key.strip("/") for key in keys), is_folder)


def places_behind(reads: Iterable[Read]) -> tuple[Place, ...]:
    """The other places that their values come from: by links, or as a folder's files."""
    with registry.OpenFiles(memory=0) as files:
        found = [
            place
            for read in reads
            for key in read.keys
            for place in files.places_behind(os.path.expanduser(read.path), key)
        ]
    return tuple({_place(real_path(path), key, os.path.isdir(path)): None for path, key in found})


def has_alias(places: Iterable[Place]) -> bool:
    """Whether any is a key that stands for some other place."""
    with registry.OpenFiles(memory=0) as files:
        return any(place.key and files.places_behind(place.path, place.key) for place in places)


def dotted(place: Place) -> Place:
    """All whose names go on from its own after a dot: a group's keys, or a file's suffix."""
    return Place(place.name.removesuffix(".") + ".")


def real_path(path: str) -> str:
    """`os.path.realpath`, which looks at each folder only once. No job changes a folder."""
    folder, name = os.path.split(path)
    if name in ("", ".", "..") or os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(_real_folder(os.getcwd(), folder), name)


@lru_cache(maxsize=256)
def _real_folder(working: str, folder: str) -> str:
    return os.path.realpath(os.path.join(working, folder))


def _place(path: str, key: str, is_folder: bool) -> Place:
    place = Place(path, "/".join(filter(None, key.split("/"))))
    return Place(place.name) if is_folder else place


class PlaceMap(Generic[_Value]):
    """Finds the places that hold a given one, or lie in it, without looking at the rest."""

    def __init__(self) -> None:
        self._values: dict[str, _Value] = {}
        self._inside: dict[str, dict[str, None]] = {}

    def get(self, place: Place) -> _Value | None:
        return self._values.get(place.name)

    def put(self, place: Place, value: _Value) -> None:
        name = place.name
        self._values[name] = value
        for outer in _enclosing(name):
            self._inside.setdefault(outer, {})[name] = None

    def remove(self, place: Place) -> None:
        name = place.name
        if self._values.pop(name, None) is not None:
            for outer in _enclosing(name):
                del self._inside[outer][name]
                if not self._inside[outer]:
                    del self._inside[outer]

    def meeting(self, places: tuple[Place, ...]) -> Iterator[_Value]:
        for place in places if self._values else ():
            for name in (place.name, *_enclosing(place.name), *self._inside.get(place.name, ())):
                if name in self._values:
                    yield self._values[name]


def _enclosing(name: str) -> Iterator[str]:
    yield from (name[: dot.end()] for dot in re.finditer(r"\.(?=.)", name))
    while name := name.rpartition("/")[0]:
        yield name
