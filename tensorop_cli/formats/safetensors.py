"""safetensors: the length of a JSON header, the header, then little-endian tensors with no gaps.

The format's own library gives no offsets and writes only whole arrays, so it cannot stream.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DTYPES, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape, check_limits
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.formats.base.container import (
    CUT_SHORT_HINT,
    Entry,
    IndexedContainer,
    Opener,
    shared_layout,
    unknown_elements,
)
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.output import Output, copy_bytes, write_bytes
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage, Tensor

_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000
_NAMES = "BOOL U8 U16 U32 U64 I8 I16 I32 I64 F16 BF16 F32 F64 C64"
_DTYPES = {name: parse_dtype(name) for name in _NAMES.split()}
_FLOAT8 = {"E4M3": "e4m3fn", "E5M2": "e5m2", "E4M3FNUZ": "e4m3fnuz", "E5M2FNUZ": "e5m2fnuz"}
_DTYPES |= {f"F8_{name}": parse_dtype(ours) for name, ours in _FLOAT8.items()}
_NAME_OF = {dtype: name for name, dtype in _DTYPES.items()}


class _Slot(NamedTuple):
    """A tensor in the header's terms, and the bytes that it takes in its file."""

    dtype: str
    shape: Shape
    nbytes: int
    start: int = 0


class _Header(NamedTuple):
    metadata: object
    slots: Mapping[str, _Slot]


class SafetensorsFile(IndexedContainer):
    index: Mapping[str, _Slot]
    records_order = False  # The library sorts by dtype and name.

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_header, source).slots

    @staticmethod
    def recognises(source: Source) -> bool:
        return source.peek(8, 1024).lstrip()[:1] in (b"{", b"")

    def storage(self, entry: Entry, view: Layout) -> Storage:
        return FileStorage(self.source.descriptor, self.source.name, self.index[entry.key].start)

    def describe(self, key: str) -> Entry:
        slot = self.index[key]
        dtype, problem = _DTYPES.get(slot.dtype), None
        if dtype is None and slot.dtype.startswith("F8_"):
            dtype = DTYPES["uint8"]
            problem = f"an array of 8-bit floats ({slot.dtype}), which tensorop cannot read"
        if dtype is None:
            # Its elements are smaller than a byte, or unknown. Its bytes can still be compared.
            _, problem = unknown_elements(slot.dtype, 1)
            return Entry(key, shared_layout(DTYPES["uint8"], (slot.nbytes,)), problem)
        try:
            check_limits(dtype, slot.shape)
        except InputError as error:
            return Entry(key, None, f"too large: {error.message}")
        layout = shared_layout(dtype, slot.shape)
        if layout.nbytes != slot.nbytes:
            claim = f"{slot.dtype} of shape {format_shape(slot.shape)} takes {layout.nbytes:,}"
            return Entry(key, None, f"damaged: it has {slot.nbytes:,} bytes, but {claim}")
        return Entry(key, layout, problem)


def _read_header(source: Source) -> _Header:
    name, size = source.name, source.size or 0
    length = int.from_bytes(source.peek(0, 8), "little")
    if 8 + length > size:
        raise _truncated(name, 8 + length, size)
    if length > _MAX_HEADER_BYTES:
        raise InputError(f"{name} has a header of {length:,} bytes, past the format's limit")
    shared: dict[object, tuple[str, Shape, int]] = {}

    def as_slot(fields: dict[str, Any]) -> object:
        """At once, since a tensor's fields take several times the room of its slot."""
        if not isinstance(fields.get("data_offsets"), list):
            return fields
        shape, (begin, end) = tuple(fields["shape"]), fields["data_offsets"]
        if any(type(number) is not int for number in (*shape, begin, end)):
            raise TypeError
        if min(*shape, begin, end - begin) < 0:
            raise ValueError
        kind = str(fields["dtype"]), shape, end - begin
        return _Slot(*shared.setdefault(kind, kind), 8 + length + begin)

    try:
        header = json.loads(source.peek(8, length), object_hook=as_slot)
        metadata = header.pop(_METADATA, None)
        if not all(isinstance(slot, _Slot) for slot in header.values()):
            raise TypeError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{name} is damaged: its safetensors header cannot be read") from None
    end = 8 + length
    for key in sorted(header, key=lambda key: (header[key].start, header[key].nbytes)):
        if header[key].start != end:
            raise InputError(f"{name} is damaged: {key!r} does not follow the tensor before it")
        end += header[key].nbytes
    if end > size:
        raise _truncated(name, end, size)
    if end < size:
        raise InputError(
            f"{name} is damaged: it has {plural(size - end, 'byte')} after its tensors"
        )
    return _Header(metadata, {key: header[key] for key in sorted(header, key=natural_key)})


class SafetensorsOutput(Output):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._slots: dict[str, _Slot] = {}
        self._descriptor = -1
        """Of `finished`."""

    def check_tensors(self) -> list[str]:
        self.refuse_keys_not_in_utf8()
        for target, layout in self.layouts.items():
            if layout.dtype not in _NAME_OF:
                raise InputError(f"safetensors cannot hold {layout.dtype}", "Write to .npy or .h5.")
            if target.key == _METADATA:
                raise InputError(f"safetensors keeps the key {_METADATA} for itself")
        return []

    def check_existing(self) -> None:
        if self.existing_size():
            with self.open_existing() as source:
                self.refuse_replacing_keys(SafetensorsFile(source, self.opener).index)

    def space_needed(self) -> int:
        size = self.existing_size()
        return 2 * self.nbytes + size if size else self.nbytes

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        if not self._slots:
            slots = {
                each.key or "": _Slot(_NAME_OF[layout.dtype], layout.shape, layout.nbytes)
                for each, layout in self.layouts.items()
            }
            self._slots = self._begin_file(slots, None)
        slot = self._slots[target.key or ""]
        return Tensor(FileStorage(self._descriptor, target.ref, slot.start), self.layouts[target])

    def assemble(self) -> None:
        if self.existing_size():
            self._merge({self.finished: self._slots})

    def merge_staged(self) -> None:
        added = {}
        for each in self.staged_files:
            with Source(each.staged) as source:
                added[each.staged] = _read_header(source).slots
        self._merge(added)

    def _merge(self, added: Mapping[str, Mapping[str, _Slot]]) -> None:
        """Make `finished` of the old file, and of the tensors in these staged ones."""
        new = {key: slot for slots in added.values() for key, slot in slots.items()}
        if self.existing_size():
            with self.open_existing() as source:
                old = remembered(_read_header, source)
                kept = {key: slot for key, slot in old.slots.items() if key not in new}
                places = self._begin_file(kept | new, old.metadata)
                self._copy(source, kept, places)
        else:
            places = self._begin_file(new, None)
        for path, slots in added.items():
            with Source(path) as source:
                self._copy(source, slots, places)

    def _copy(self, source: Source, slots: Mapping[str, _Slot], to: Mapping[str, _Slot]) -> None:
        for key, slot in slots.items():
            copy_bytes(source.descriptor, slot.start, slot.nbytes, self._descriptor, to[key].start)

    def _begin_file(self, slots: Mapping[str, _Slot], metadata: object) -> dict[str, _Slot]:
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
        if len(text) > _MAX_HEADER_BYTES:
            raise InputError(f"the header of {self.name} would be past the format's limit")
        self.finished, self._descriptor = self.new_file()
        write_bytes(self._descriptor, len(text).to_bytes(8, "little") + text, 0)
        return {
            key: slots[key]._replace(start=8 + len(text) + begin) for key, begin in begins.items()
        }


def _itemsize(slot: _Slot) -> int:
    return _DTYPES[slot.dtype].itemsize if slot.dtype in _DTYPES else 1


def _truncated(name: str, claimed: int, size: int) -> InputError:
    return InputError(
        f"{name} is truncated: its safetensors header promises {claimed:,} bytes, "
        f"and it has {size:,}",
        CUT_SHORT_HINT,
    )
