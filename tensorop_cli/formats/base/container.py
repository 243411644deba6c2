"""What every format offers a reader: entries under keys, and the storage behind each."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_bytes, format_list
from tensorop_cli.formats.base.format import Format
from tensorop_cli.formats.base.source import Source

if TYPE_CHECKING:
    from tensorop_cli.tensors.tensor import Storage


PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
CUT_SHORT_HINT = "Was its copy or download cut short?"
PICKLE_HINT = (
    "tensorop never unpickles, since that runs code from the file. If you trust it, load it "
    "where it was made and save the tensors with numpy.save or safetensors."
)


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
    hides_values: bool = False
    """It is sound and holds numbers, in a form that cannot be read."""
    is_extra: bool = False
    """It is not among the main tensors: it lies in another file, or in a node of a graph."""
    is_optional: bool = False
    """A copy of the model may well lack it, as it would a second form of the same weights."""

    def under(self, label: str) -> Entry:
        """As a member of the folder or model in which `label` names its file."""
        return self._replace(key=f"{label}/{self.key}" if self.key else label)

    @property
    def is_damaged(self) -> bool:
        return (self.problem or "").startswith(("damaged", "truncated", "unreadable"))

    @property
    def is_broken(self) -> bool:
        """Whether it is meant to hold numbers, and cannot be read."""
        return self.is_damaged or self.hides_values or (self.problem or "").startswith("too large")


class Container(ABC):
    """An open file. One that has no keys holds a single entry, whose key is empty."""

    format: str
    keyed = True
    records_order = False
    """Whether entries come in the order of their writing. If not, they come in natural order."""

    def __init__(self, source: Source, opener: Opener) -> None:
        self.source, self.opener = source, opener

    @staticmethod
    def recognises(source: Source) -> bool:
        """A closer look, for a format that shares its signature or markers with another."""
        return True

    @abstractmethod
    def entries(self, group: str = "") -> Iterator[Entry]:
        """All that lies under `group`, which is empty or ends in a slash."""

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        group = prefix[: prefix.rfind("/") + 1]
        return (entry for entry in self.entries(group) if entry.key.startswith(prefix))

    def entry(self, key: str) -> Entry | None:
        """None where the key names nothing, or a group. A format with keys overrides this."""
        return None

    @abstractmethod
    def storage(self, entry: Entry, view: Layout) -> Storage:
        """The entry's elements, of which only those in `view` will be read."""

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        """Each other path and key that this key, or this group, takes its values from."""
        return iter(())

    def close(self) -> None:  # noqa: B027
        """Release what the format's library holds."""


class IndexedContainer(Container):
    """One whose keys are all in one table, in which a slash is a character like any other."""

    index: Collection[str]
    records_order = True

    @abstractmethod
    def describe(self, key: str) -> Entry: ...

    def entries(self, group: str = "") -> Iterator[Entry]:
        return (self.describe(key) for key in self.index if key.startswith(group))

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        return self.entries(prefix)

    def entry(self, key: str) -> Entry | None:
        return self.describe(key) if key in self.index else None


class Opener(ExitStack, ABC):
    """How one format reaches the others. `memory` bounds chunk caches."""

    memory: int

    @abstractmethod
    def format_of(self, source: Source) -> Format | None: ...

    @abstractmethod
    def container(self, path: str) -> Container:
        """It stays open until the opener closes."""

    @abstractmethod
    def another(self) -> Opener:
        """One that can be closed sooner."""

    def entries_in(self, path: str, group: str = "") -> list[Entry]:
        """The file is closed again. One that cannot be read is a single entry, which says why."""
        try:
            with self.another() as own:
                container = own.container(path)
                return list(container.entries(group)) if container.keyed or not group else []
        except InputError as error:
            return [Entry("", None, f"unreadable: {error.message}")]

    def entry_in(self, path: str, key: str) -> Entry | None:
        """The file is closed again. The empty key names the tensor of a file with no keys."""
        with self.another() as own:
            container = own.container(path)
            if container.keyed:
                return container.entry(key) if key else None
            return None if key else next(container.entries())

    def storage_in(self, path: str, entry: Entry, view: Layout) -> Storage:
        return self.owned_by_storage(lambda own: own.container(path).storage(entry, view))

    def owned_by_storage(self, make: Callable[[Opener], Storage]) -> Storage:
        """What `make` opens is closed with the storage, so a walk holds one file at a time."""
        with ExitStack() as on_failure:
            storage = make(on_failure.enter_context(self.another()))
            weakref.finalize(storage, on_failure.pop_all().close)
        return storage


@lru_cache(maxsize=256)
def shared_layout(dtype: DType, shape: Shape) -> Layout:
    """The dense one. Thousands of tensors have a few shapes between them."""
    return Layout.dense(dtype, shape)


def marked_dtype(stored: DType, mark: object) -> DType | None:
    """The dtype that NumPy lacks, where an attribute says that these integers are its bits."""
    lacking = (each for each in DTYPES.values() if not each.in_numpy)
    return next(
        (each for each in lacking if (each.name, each.carrier) == (mark, stored.name)), None
    )


def bits_dtype(itemsize: int) -> DType | None:
    """The dtype that stands in for elements whose meaning the file does not give."""
    return DTYPES.get(f"uint{8 * itemsize}")


def unknown_elements(name: str, itemsize: int) -> tuple[DType | None, str]:
    """For a type that has no dtype here: what reads its bits, if anything, and its problem."""
    return bits_dtype(itemsize), f"an array of {name[:40]}, which tensorop cannot read"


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
