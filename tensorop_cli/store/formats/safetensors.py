"""safetensors: the length of a JSON header, the header, then little-endian tensors with no gaps.

The format's own library gives no offsets and writes only whole arrays, so it cannot stream.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape, check_limits
from tensorop_cli.core.text import format_shape
from tensorop_cli.store.container import Container, Entry
from tensorop_cli.store.flat import FileStorage
from tensorop_cli.store.output import Options, Output, copy_bytes, write_bytes
from tensorop_cli.store.source import Source
from tensorop_cli.store.staging import Staging
from tensorop_cli.store.targets import Target
from tensorop_cli.store.tensor import Storage, Tensor

_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {dtype.short.upper(): dtype for dtype in DTYPES.values() if dtype.name != "complex128"}


class _Slot(NamedTuple):
    """A tensor in the header's terms, and the bytes that it takes in an open file."""

    dtype: str
    shape: Shape
    nbytes: int
    start: int = 0
    descriptor: int = -1


class SafetensorsFile(Container):
    format = "safetensors"

    def __init__(self, source: Source) -> None:
        self._source = source
        name, size = source.name, source.size or 0
        length = int.from_bytes(source.peek(0, 8), "little")
        if 8 + length > size:
            raise _truncated(name, 8 + length, size)
        if length > _MAX_HEADER_BYTES:
            raise InputError(f"{name} has a header of {length:,} bytes, past the format's limit")
        try:
            header = json.loads(source.peek(8, length))
            self.metadata = header.pop(_METADATA, None)
            self.slots = {key: self._slot(fields, 8 + length) for key, fields in header.items()}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError(f"{name} is damaged: its safetensors header cannot be read") from None
        end = 8 + length
        for key, slot in sorted(self.slots.items(), key=lambda item: (item[1].start, item[1][2])):
            if slot.start != end:
                raise InputError(f"{name} is damaged: {key!r} does not follow the tensor before it")
            end += slot.nbytes
        if end > size:
            raise _truncated(name, end, size)

    def entries(self, group: str = "") -> Iterator[Entry]:
        return (self._describe(key) for key in sorted(self.slots) if key.startswith(group))

    def entry(self, key: str) -> Entry | None:
        return self._describe(key) if key in self.slots else None

    def storage(self, entry: Entry, view: Layout) -> Storage:
        return FileStorage(self._source.descriptor, self._source.name, self.slots[entry.key].start)

    def _slot(self, fields: Any, data_start: int) -> _Slot:
        shape, (begin, end) = tuple(fields["shape"]), fields["data_offsets"]
        if any(type(number) is not int for number in (*shape, begin, end)):
            raise TypeError
        if min(*shape, begin, end - begin) < 0:
            raise ValueError
        start = data_start + begin
        return _Slot(str(fields["dtype"]), shape, end - begin, start, self._source.descriptor)

    def _describe(self, key: str) -> Entry:
        slot = self.slots[key]
        dtype, problem = _DTYPES.get(slot.dtype), None
        if slot.dtype.startswith("F8_"):
            dtype = DTYPES["uint8"]
            problem = f"an array of 8-bit floats ({slot.dtype}), which tensorop cannot read"
        if dtype is None:
            return Entry(key, None, f"an array of {slot.dtype}, which tensorop cannot read")
        try:
            check_limits(dtype, slot.shape)
        except InputError as error:
            return Entry(key, None, f"too large: {error.message}")
        layout = Layout.dense(dtype, slot.shape)
        if layout.nbytes != slot.nbytes:
            claim = f"{slot.dtype} of shape {format_shape(slot.shape)} takes {layout.nbytes:,}"
            return Entry(key, None, f"damaged: it has {slot.nbytes:,} bytes, but {claim}")
        return Entry(key, layout, problem)


class SafetensorsOutput(Output):
    def __init__(self, path: str, layouts: Mapping[Target, Layout], options: Options) -> None:
        super().__init__(path, layouts, options)
        self._slots: dict[str, _Slot] = {}

    def check_tensors(self) -> list[str]:
        for target, layout in self.layouts.items():
            if layout.dtype not in _DTYPES.values():
                raise InputError(f"safetensors cannot hold {layout.dtype}", "Write to .npy or .h5.")
            if target.key == _METADATA:
                raise InputError(f"safetensors keeps the key {_METADATA} for itself")
        return []

    def check_existing(self) -> None:
        if self.existing_size():
            with self.open_existing() as source:
                keys = SafetensorsFile(source).slots
            for target in self.layouts:
                if target.key in keys:
                    self.refuse_replacing(target)

    def space_needed(self) -> int:
        size = self.existing_size()
        return 2 * self.nbytes + size if size else self.nbytes

    def create(self, target: Target, chunk_hint: Shape | None, staging: Staging) -> Tensor:
        if not self._slots:
            slots = {
                each.key or "": _Slot(layout.dtype.short.upper(), layout.shape, layout.nbytes)
                for each, layout in self.layouts.items()
            }
            self._slots = self._begin_file(slots, None, staging)
        slot = self._slots[target.key or ""]
        return Tensor(FileStorage(slot.descriptor, target.ref, slot.start), self.layouts[target])

    def assemble(self, staging: Staging) -> None:
        if not self.existing_size():
            return
        with self.open_existing() as source:
            old = SafetensorsFile(source)
            slots = old.slots | self._slots
            for key, into in self._begin_file(slots, old.metadata, staging).items():
                slot = slots[key]
                copy_bytes(slot.descriptor, slot.start, slot.nbytes, into.descriptor, into.start)

    def _begin_file(
        self, slots: Mapping[str, _Slot], metadata: object, staging: Staging
    ) -> dict[str, _Slot]:
        """Write the header of a new `finished` file, and say where each tensor goes."""
        header = {} if metadata is None else {_METADATA: metadata}
        begins, end = {}, 0
        # The widest elements first, so that every tensor is aligned for those who map it.
        for key in sorted(slots, key=lambda key: -_itemsize(slots[key])):
            begins[key], end = end, end + slots[key].nbytes
            dtype, shape, *_ = slots[key]
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": (begins[key], end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.finished, descriptor = self.new_file(staging)
        write_bytes(descriptor, len(text).to_bytes(8, "little") + text, 0)
        return {
            key: slots[key]._replace(start=8 + len(text) + begin, descriptor=descriptor)
            for key, begin in begins.items()
        }


def _itemsize(slot: _Slot) -> int:
    return _DTYPES[slot.dtype].itemsize if slot.dtype in _DTYPES else 1


def _truncated(name: str, claimed: int, size: int) -> InputError:
    return InputError(
        f"{name} is truncated: its safetensors header promises {claimed:,} bytes, "
        f"and it has {size:,}",
        "Was its copy or download cut short?",
    )
