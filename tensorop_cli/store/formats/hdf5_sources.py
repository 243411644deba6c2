"""Datasets whose values lie in other files. HDF5 gives zeros for whatever of them is missing."""

import os
from typing import Any

import h5py
from h5py import h5d, h5f, h5s

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_shape
from tensorop_cli.store.formats.hdf5_files import LIBRARY_ERRORS, open_file

_HINT = "HDF5 would read zeros in its place. Restore it, beside the file that refers to it."


def check_sources(dataset: Any, name: str, above: tuple[tuple[str, str], ...] = ()) -> None:
    plist = dataset.get_create_plist()
    if plist.get_layout() == h5d.VIRTUAL:
        owner = os.fsdecode(h5f.get_name(dataset))
        for index in range(plist.get_virtual_count()):
            _check_virtual(plist, index, owner, name, above)
    elif plist.get_external_count():
        _check_external(dataset, plist, name)


def _check_virtual(
    plist: Any, index: int, owner: str, name: str, above: tuple[tuple[str, str], ...]
) -> None:
    file_name, key = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
    if "%b" in file_name + key:
        # A numbered series ends where its files do, but must have a first one.
        file_name, key = file_name.replace("%b", "0"), key.replace("%b", "0")
    file_name, key = file_name.replace("%%", "%"), key.replace("%%", "%")
    path = owner if file_name == "." else _find(file_name, owner)
    source = f"{owner if file_name == '.' else file_name}:{key}"
    if path is None:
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


def _find(file_name: str, owner: str) -> str | None:
    """The file that HDF5 would open, by the order of its search."""
    home = os.path.dirname(os.path.abspath(owner))
    relative = os.path.basename(file_name) if os.path.isabs(file_name) else file_name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = [*filter(None, prefixes), home, "", os.path.dirname(os.path.realpath(owner))]
    paths = [file_name] if os.path.isabs(file_name) else []
    paths += [os.path.join(folder, relative) for folder in folders]
    return next(filter(os.path.isfile, paths), None)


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
