"""What every format offers a reader: entries under keys, and the storage behind each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_bytes, format_list

if TYPE_CHECKING:
    from tensorop_cli.store.tensor import Storage


PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Entry(NamedTuple):
    """One named thing in a file, as its header describes it.

    Where `problem` is set it says what the thing is instead of a tensor. It still has a layout,
    of unsigned integers, if `@DTYPE` can give its bytes a meaning.
    """

    key: str
    layout: Layout | None
    problem: str | None = None
    storage: str = "contiguous"
    chunks: Shape | None = None
    filters: tuple[str, ...] = ()
    big_endian: bool = False
    link: str | None = None
    warnings: tuple[str, ...] = ()


class Container(ABC):
    """An open file. One that has no keys holds a single entry, whose key is empty."""

    format: str
    keyed = True

    @abstractmethod
    def entries(self, group: str = "") -> Iterator[Entry]:
        """All that lies under `group`, which is empty or ends in a slash."""

    @abstractmethod
    def entry(self, key: str) -> Entry | None:
        """None where the key names nothing, or a group."""

    @abstractmethod
    def storage(self, entry: Entry, view: Layout) -> Storage:
        """The entry's elements, of which only those in `view` will be read."""

    def close(self) -> None:  # noqa: B027
        """Release what the format's library holds."""


def bits_dtype(itemsize: int) -> DType | None:
    """The dtype that stands in for elements whose meaning the file does not give."""
    return DTYPES.get(f"uint{8 * itemsize}")


def chunk_warnings(layout: Layout, chunks: Shape | None, memory: int) -> tuple[str, ...]:
    size = prod(chunks) * layout.dtype.itemsize if chunks else 0
    if size <= memory:
        return ()
    return (f"has chunks of {format_bytes(size)}, each decoded whole: more than --memory allows",)


def packing_warnings(attributes: Collection[str]) -> tuple[str, ...]:
    """For the attributes by which netCDF readers turn stored numbers into other values."""
    found = [name for name in PACKING if name in attributes]
    if not found:
        return ()
    return (f"has {format_list(found)}, not applied: the stored values are used as they are",)
