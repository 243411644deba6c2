"""Writing Zarr version 3. Arrays are made in a store of their own, and renamed into the target."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorop_cli.core.dtypes import BFLOAT16
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.store.chunked import choose_chunks
from tensorop_cli.store.detect import is_zarr
from tensorop_cli.store.formats.zarr import (
    METADATA,
    ZarrStorage,
    old_version_error,
    read_node,
    require_zarr,
)
from tensorop_cli.store.output import Options, Output, flush
from tensorop_cli.store.staging import Staging
from tensorop_cli.store.targets import Target
from tensorop_cli.store.tensor import Tensor


class ZarrOutput(Output):
    compressions = ("gzip", "zstd")
    adds_in_place = True
    has_many_writers = True

    def __init__(self, path: str, layouts: Mapping[Target, Layout], options: Options) -> None:
        super().__init__(path, layouts, options)
        self._moves: dict[str, str | None] = {}
        """What to rename into the store, and where to put aside the array that it replaces."""

    def check_tensors(self) -> list[str]:
        require_zarr(self.name)
        for target in self.layouts:
            if any(part == METADATA or part[:2] == "__" for part in _parts(target)):
                raise InputError(f"Zarr keeps {METADATA} and names that start with __ for itself")
        return [
            f"the zarr package lacks bfloat16: {target.ref} holds its bits as uint16, marked so "
            "that tensorop reads them rightly; in Python use .view(ml_dtypes.bfloat16)"
            for target, layout in self.layouts.items()
            if layout.dtype == BFLOAT16
        ]

    def check_existing(self) -> None:
        for target in self.layouts:
            self._part_to_move(target)

    def create(self, target: Target, chunk_hint: Shape | None, staging: Staging) -> Tensor:
        import zarr
        from zarr.codecs import GzipCodec, ZstdCodec

        self.finished = self.finished or self.new_path(staging)
        layout = self.layouts[target]
        attributes: dict[str, Any] = {
            f"tensorop_{name}": value for name, value in self.options.provenance.items()
        }
        if layout.dtype == BFLOAT16:
            attributes["dtype"] = "bfloat16"
        codecs = {None: None, "gzip": GzipCodec(level=4), "zstd": ZstdCodec(level=3, checksum=True)}
        array = zarr.create_array(
            self.finished,
            name=target.key,
            shape=layout.shape,
            dtype=layout.dtype.carrier,
            chunks=choose_chunks(layout, chunk_hint),
            compressors=codecs[self.options.compress],
            attributes=attributes,
            zarr_format=3,
            # Else a chunk that compares equal to zero is left out, and -0.0 may lose its sign.
            config={"write_empty_chunks": True},
        )
        return Tensor(ZarrStorage(array, target.ref), layout)

    def prepare(self, staging: Staging) -> None:
        if self.parcels:
            self.finished = self.parcels[0].staged
        for target in self.layouts:
            key, replaces = self._part_to_move(target)
            self._moves[key] = self.new_path(staging) if replaces else None
            for folder, _, names in os.walk(os.path.join(self.finished, key)):
                for name in names:
                    if name.endswith(".partial"):  # Of a chunk whose worker was killed.
                        os.unlink(os.path.join(folder, name))
                    elif replaces:
                        flush(os.path.join(folder, name))

    def confirm(self) -> None:
        """Nothing of the store was copied, so nothing can be out of date."""

    def publish(self) -> None:
        for key, aside in self._moves.items():
            place = os.path.join(self.path, key).rstrip("/")
            if aside:
                os.rename(place, aside)
            try:
                os.rename(os.path.join(self.finished, key).rstrip("/"), place)
            except OSError:
                if aside:
                    os.rename(aside, place)
                raise
        self._refresh_summaries()

    def _part_to_move(self, target: Target) -> tuple[str, bool]:
        """The shortest start of the key that the store lacks; or all of it, to be replaced."""
        parts = _parts(target)
        for depth in range(len(parts) + 1):
            key = "/".join(parts[:depth])
            folder, where = os.path.join(self.path, key), f"{self.name}:{key}".removesuffix(":")
            node = read_node(folder)
            if node is None:
                if is_zarr(folder):
                    raise old_version_error(where)
                if not _is_vacant(folder):
                    raise InputError(f"cannot write {target.ref}: {where} exists, and is not Zarr")
                return key, False
            if depth < len(parts) and node["node_type"] == "array":
                raise InputError(
                    f"cannot write {target.ref}: {where} is an array, not a group",
                    "Write to another store, or under another key.",
                )
            if depth == len(parts) and node["node_type"] == "group":
                raise InputError(
                    f"{target.ref} is a group, and only a tensor can be replaced",
                    f"To write into it, end it with a slash: {target.ref}/",
                )
        self.refuse_replacing(target)
        return key, True

    def _refresh_summaries(self) -> None:
        """Readers trust a group's consolidated metadata, and would not see the new arrays."""
        import zarr

        keys = [key.split("/") for key in self._moves]
        groups = {"/".join(parts[:depth]) for parts in keys for depth in range(len(parts))}
        for group in sorted(groups, reverse=True):
            folder = os.path.join(self.path, group)
            if (read_node(folder) or {}).get("consolidated_metadata"):
                with warnings.catch_warnings(action="ignore"):
                    zarr.consolidate_metadata(folder)


def _parts(target: Target) -> list[str]:
    return (target.key or "").split("/")


def _is_vacant(folder: str) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return not os.path.lexists(folder.rstrip("/"))
