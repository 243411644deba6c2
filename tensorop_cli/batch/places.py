"""Where a line reads and writes, in a form that shows when two lines meet."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from tensorop_cli.core.notation import MAX_TEXT, is_layout_text
from tensorop_cli.store.reference import cuts
from tensorop_cli.store.targets import Target, format_by_suffix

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


def place_of(target: Target, path: str) -> Place:
    """`path` is the target's, with its links resolved."""
    return _place(path, target.key or "", target.format == "Zarr")


def read_of(ref: str) -> Read | None:
    """None for a layout. The file need not exist yet."""
    names = [name for name, _ in cuts(ref[:MAX_TEXT], ":@[")]
    path = next((name for name in names if os.path.exists(os.path.expanduser(name))), None)
    path = path or next((name for name in reversed(names) if format_by_suffix(name)), None)
    if path is None and is_layout_text(ref):
        return None
    path = path or names[-1]
    rest, real = ref[len(path) :], real_path(os.path.expanduser(path))
    if not rest.startswith(":"):
        return Read(ref, path, (Place(real),))
    keys = [key for key, _ in cuts(rest[1:], "@[")]
    if re.search(r"[*?]", rest):
        keys = [re.split(r"[*?\[]", rest[1:])[0].rpartition("/")[0]]
    is_zarr = format_by_suffix(path) == "Zarr" or os.path.isdir(real)
    return Read(ref, path, tuple(_place(real, key, is_zarr) for key in keys))


def is_alias(place: Place) -> bool:
    """Whether it is an HDF5 key that stands for some other place."""
    if not place.key or format_by_suffix(place.path) in ("NPZ", "safetensors"):
        return False
    from tensorop_cli.store.formats.hdf5_links import is_indirect

    return os.path.isfile(place.path) and is_indirect(place.path, place.key)


def real_path(path: str) -> str:
    """`os.path.realpath`, which looks at each folder only once. No job changes a folder."""
    folder, name = os.path.split(path)
    if name in ("", ".", "..") or os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(_real_folder(os.getcwd(), folder), name)


@lru_cache(maxsize=256)
def _real_folder(working: str, folder: str) -> str:
    return os.path.realpath(os.path.join(working, folder))


def _place(path: str, key: str, is_zarr: bool) -> Place:
    place = Place(path, "/".join(filter(None, key.split("/"))))
    return Place(place.name) if is_zarr else place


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
    while name := name.rpartition("/")[0]:
        yield name
