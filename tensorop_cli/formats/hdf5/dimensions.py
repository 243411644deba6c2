"""Dimension scales, of which netCDF-4 makes its dimensions."""

from contextlib import suppress
from typing import Any

import h5py

from tensorop_cli.formats.base.container import Entry
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS

ATTRIBUTES = ("NAME", "DIMENSION_LIST", "REFERENCE_LIST")
_NO_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"


class Dimensions:
    """Those of one file. An unlimited one is as long as the longest variable along it."""

    def __init__(self) -> None:
        self._lengths: dict[Any, int] = {}

    def described(self, entry: Entry, dataset: Any) -> Entry:
        with suppress(*LIBRARY_ERRORS, IndexError):
            if dataset.is_scale and h5py.h5ds.get_scale_name(dataset.id).startswith(_NO_VARIABLE):
                return Entry(entry.key, None, "a netCDF dimension, with no values", link=entry.link)
            for axis, size in enumerate(dataset.shape):
                if dataset.maxshape[axis] is not None:
                    continue
                if size < (length := max(map(self._length, _scales(dataset, axis)), default=0)):
                    warning = (
                        f"stores {size:,} of the {length:,} steps of its unlimited axis {axis}: "
                        "only those are read, where netCDF would add fill values"
                    )
                    entry = entry._replace(warnings=(*entry.warnings, warning))
        return entry

    def _length(self, scale: Any) -> int:
        if scale.id not in self._lengths:
            users = scale.attrs.get("REFERENCE_LIST", ())
            sizes = [scale.file[reference].shape[axis] for reference, axis in users]
            self._lengths[scale.id] = max([scale.shape[0], *sizes])
        return self._lengths[scale.id]


def _scales(dataset: Any, axis: int) -> list[Any]:
    if dataset.is_scale:
        return [dataset] if axis == 0 else []
    return list(dataset.dims[axis].values())


def is_needed_as_dimension(dataset: Any) -> bool:
    names = ("REFERENCE_LIST", "_Netcdf4Dimid")
    return (
        isinstance(dataset, h5py.Dataset)
        and dataset.is_scale
        and any(name in dataset.attrs for name in names)
    )


def detach_scales(dataset: Any) -> None:
    """Before it is removed, since each scale refers back to it."""
    if isinstance(dataset, h5py.Dataset) and "DIMENSION_LIST" in dataset.attrs:
        with suppress(*LIBRARY_ERRORS):
            for dimension in dataset.dims:
                for scale in dimension.values():
                    dimension.detach_scale(scale)
