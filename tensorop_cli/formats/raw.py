"""Raw dumps: little-endian elements in C order, with no header."""

from collections.abc import Iterator

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape, check_limits
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.formats.base.container import (
    Container,
    Entry,
    Opener,
)
from tensorop_cli.formats.base.output import SingleOutput
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.deferred import BLOCK_BYTES, DeferredStorage, spool
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage


class RawFile(Container):
    keyed = False

    def __init__(self, source: Source, opener: Opener, dtype: DType, shape: Shape) -> None:
        check_limits(dtype, shape)
        super().__init__(source, opener)
        self._layout = Layout.dense(dtype, shape)
        self._storage: Storage
        if source.size is None:
            self._storage = DeferredStorage(self._drain)
        else:
            self._check_size(source.size)
            self._storage = FileStorage(source.descriptor, source.name, source.start)

    def entries(self, group: str = "") -> Iterator[Entry]:
        yield Entry("", self._layout)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        return self._storage

    def _drain(self) -> Storage:
        source = self.source
        source.peek(0, 16)  # To name the format, if the size turns out wrong.
        # A pipe may be endless, so its surplus is counted only so far.
        limit = self._layout.nbytes + BLOCK_BYTES
        storage, count = spool(source.stream, limit, source.name, 0, False)
        self._check_size(count, "at least " if count == limit else "")
        return storage

    def _check_size(self, size: int, bound: str = "") -> None:
        layout = self._layout
        if size == layout.nbytes:
            return
        hint = "Check the dtype and the shape."
        if found := self.opener.format_of(self.source):
            hint = f"It is {found}, which records its own shape: leave out @DTYPE:SHAPE."
        elif layout.size and size % layout.size == 0 and size // layout.size in (1, 2, 4, 8):
            hint = f"That shape would fit a dtype of {plural(size // layout.size, 'byte')}."
        elif size % layout.dtype.itemsize == 0 and not bound:
            hint = f"It holds {size // layout.dtype.itemsize:,} values of that dtype."
        raise InputError(
            f"{self.source.name} has {bound}{size:,} bytes, but {layout.dtype} of shape "
            f"{format_shape(layout.shape)} takes {layout.nbytes:,}",
            hint,
        )


class RawOutput(SingleOutput):
    def check_tensors(self) -> list[str]:
        ((target, layout),) = self.layouts.items()
        shape = ",".join(map(str, layout.shape)) or "()"
        return [
            "a raw dump records neither dtype nor shape: read it back as "
            f"{target.ref}@{layout.dtype.short}:{shape}"
        ]
