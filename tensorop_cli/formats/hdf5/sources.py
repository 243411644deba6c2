"""Datasets whose values lie in other files. HDF5 gives zeros for whatever of them is missing."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import h5py
from h5py import h5d, h5f, h5l, h5s

from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.text import format_shape
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS, decode, encode, open_file

# Links in a circle can lead to ever longer keys.
_MAX_PLACES, _MAX_KEY = 1_000_000, 4096
_HINT = "HDF5 would read zeros in its place. Restore it, beside the file that refers to it."


def check_sources(dataset: Any, name: str, above: tuple[tuple[str, str], ...] = ()) -> None:
    plist = dataset.get_create_plist()
    if plist.get_layout() == h5d.VIRTUAL:
        owner = os.fsdecode(h5f.get_name(dataset))
        for index in range(plist.get_virtual_count()):
            _check_virtual(plist, index, owner, name, above)
    elif plist.get_external_count():
        _check_external(dataset, plist, name)


def count_source_files(dataset: Any) -> int:
    paths = {path for path, _ in _value_places(dataset, os.fsdecode(h5f.get_name(dataset)))}
    return len({os.path.realpath(path) for path in paths if os.path.isfile(path)})


def places_behind(file: Any, key: str) -> Iterator[tuple[str, str]]:
    """Where the key's links lead and its values lie, as far as can be told, present or not."""
    seen = {(os.path.realpath(file.filename), key)}
    waiting = _next_places(file, key)
    while waiting and len(seen) < _MAX_PLACES:
        path, key = waiting.pop()
        if (place := (os.path.realpath(path), key)) in seen or len(key) > _MAX_KEY:
            continue
        seen.add(place)
        yield place
        if os.path.isfile(path) and h5py.is_hdf5(path):
            with suppress(TensorOpError), open_file(path) as other:
                waiting += _next_places(other, key)


def _next_places(file: Any, key: str) -> list[tuple[str, str]]:
    parts, places = [part for part in key.split("/") if part], []
    with suppress(*LIBRARY_ERRORS):
        for depth in range(1, len(parts) + 1):
            name, rest = "/".join(parts[:depth]), parts[depth:]
            if not file.id.links.exists(encode(name)):
                return []
            if (kind := file.id.links.get_info(encode(name)).type) != h5l.TYPE_HARD:
                return _link_places(file, name, kind, rest)
        node = h5py.h5o.open(file.id, encode(key or "/"))
        if isinstance(node, h5d.DatasetID):
            return list(_value_places(node, file.filename))
        names: list[bytes] = []
        node.links.visit(names.append)
        for name in (posixpath.join(key, decode(each)) for each in names):
            if (kind := file.id.links.get_info(encode(name)).type) != h5l.TYPE_HARD:
                places += _link_places(file, name, kind, [])
            elif isinstance(node := h5py.h5o.open(file.id, encode(name)), h5d.DatasetID):
                places += _value_places(node, file.filename)
    return places


def _link_places(file: Any, name: str, kind: int, rest: list[str]) -> list[tuple[str, str]]:
    value = file.id.links.get_val(encode(name))
    if kind == h5l.TYPE_SOFT:
        paths, key = [file.filename], posixpath.join(posixpath.dirname(name), decode(value))
    else:
        paths, key = _tried(decode(value[0]), file.filename, "HDF5_EXT_PREFIX"), decode(value[1])
    key = "/".join(part for part in (*key.split("/"), *rest) if part not in ("", "."))
    return [(path, key) for path in paths]


def _value_places(dataset: Any, owner: str) -> Iterator[tuple[str, str]]:
    plist = dataset.get_create_plist()
    for index in range(plist.get_external_count()):
        prefix = os.fsdecode(dataset.get_access_plist().get_efile_prefix())
        yield os.path.join(prefix, os.fsdecode(plist.get_external(index)[0])), ""
    for index in range(plist.get_virtual_count() if plist.get_layout() == h5d.VIRTUAL else 0):
        names = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
        # A numbered series ends where its files do. Numbered keys stand for all of their file.
        for number in count():
            name, key = (each.replace("%b", str(number)).replace("%%", "%") for each in names)
            paths = [owner] if name == "." else _tried(name, owner, "HDF5_VDS_PREFIX")
            yield from ((path, "" if "%b" in names[1] else key.strip("/")) for path in paths)
            if "%b" not in names[0] or not os.path.isfile(paths[-1]):
                break


def _check_virtual(
    plist: Any, index: int, owner: str, name: str, above: tuple[tuple[str, str], ...]
) -> None:
    file_name, key = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
    if "%b" in file_name + key:
        # A numbered series ends where its files do, but must have a first one.
        file_name, key = file_name.replace("%b", "0"), key.replace("%b", "0")
    file_name, key = file_name.replace("%%", "%"), key.replace("%%", "%")
    path = owner if file_name == "." else _tried(file_name, owner, "HDF5_VDS_PREFIX")[-1]
    source = f"{owner if file_name == '.' else file_name}:{key}"
    if not os.path.isfile(path):
        raise InputError(f"{name} is virtual, and its source file {file_name} is missing", _HINT)
    place = (os.path.realpath(path), key.strip("/"))
    if place in above:
        raise InputError(f"{name} is virtual, and its source {source} leads back to itself")
    with open_file(path) as file:
        try:
            found = file[key]
        except LIBRARY_ERRORS:
            found = None
        if not isinstance(found, h5py.Dataset):
            raise InputError(f"{name} is virtual, and its source {source} is missing", _HINT)
        if _falls_short(found, plist, index):
            raise InputError(
                f"{name} is virtual, and its source {source}, of shape "
                f"{format_shape(found.shape)}, is smaller than the part taken from it"
            )
        check_sources(found.id, name, (*above, place))


def _falls_short(source: Any, plist: Any, index: int) -> bool:
    try:
        taken = plist.get_virtual_srcspace(index)
        if taken.get_select_type() == h5s.SEL_ALL:
            return bool((source.size or 0) < plist.get_virtual_vspace(index).get_select_npoints())
        _, last = taken.get_select_bounds()
        # An unlimited selection takes as much as there is.
        return any(size <= end < 2**63 for end, size in zip(last, source.shape, strict=True))
    except LIBRARY_ERRORS:
        return False


def _tried(file_name: str, owner: str, variable: str) -> list[str]:
    """The paths that HDF5 would try, in its order, up to the first that is there."""
    home = os.path.dirname(os.path.abspath(owner))
    relative = os.path.basename(file_name) if os.path.isabs(file_name) else file_name
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = [*filter(None, prefixes), home, "", os.path.dirname(os.path.realpath(owner))]
    paths = [file_name] if os.path.isabs(file_name) else []
    paths += [os.path.join(folder, relative) for folder in folders]
    found = next((n for n, path in enumerate(paths) if os.path.isfile(path)), len(paths))
    return paths[: found + 1]


def _check_external(dataset: Any, plist: Any, name: str) -> None:
    prefix = os.fsdecode(dataset.get_access_plist().get_efile_prefix())
    left = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for index in range(plist.get_external_count()):
        file_name, offset, size = plist.get_external(index)
        path, size = os.path.join(prefix, os.fsdecode(file_name)), min(size, left)
        left -= size
        if size and not os.path.isfile(path):
            raise InputError(
                f"{name} keeps its values in {path}, which is missing",
                "HDF5 looks from the working folder, or from HDF5_EXTFILE_PREFIX.",
            )
        if size and os.path.getsize(path) < offset + size:
            raise InputError(
                f"{name} keeps its values in {path}, which has {os.path.getsize(path):,} bytes "
                f"of the {offset + size:,} needed"
            )
