"""GGUF: metadata, a table of tensors, then their values, which may be quantised in blocks.

The gguf package dequantises. Its reader is not used: it parses every word of the vocabulary into
arrays, and trusts each count in the file.
"""

from collections.abc import Mapping
from math import prod
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, FLOAT32, parse_dtype
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import MAX_RANK, Layout, Shape, check_limits
from tensorop_cli.formats.base.container import CUT_SHORT_HINT, Entry, IndexedContainer, Opener
from tensorop_cli.formats.base.cursor import Cursor
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.chunked import ChunkedStorage, Selection
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

_PLAIN = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_MAX_NESTING = 16
_MAX_ITEMS = 10_000_000


class _Stored(NamedTuple):
    kind: int
    shape: Shape
    start: int
    big_endian: bool


class _Blocks(NamedTuple):
    """A quantised type: so many `elements` of a row take `nbytes`."""

    name: str
    elements: int
    nbytes: int


class GgufFile(IndexedContainer):
    index: Mapping[str, _Stored]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_index, source)

    def describe(self, key: str) -> Entry:
        kind, shape, _, big_endian = self.index[key]
        if kind in _PLAIN:
            return Entry(key, Layout.dense(parse_dtype(_PLAIN[kind]), shape), big_endian=big_endian)
        blocks = _blocks_of(kind)
        if big_endian or (blocks is None and _package()):
            what = "big-endian" if big_endian else f"of the unknown type {kind}"
            problem = f"quantised and {what}, which tensorop cannot read"
            return Entry(key, None, problem, hides_values=True)
        if blocks and (not shape or shape[-1] % blocks.elements):
            return Entry(key, None, f"damaged: its rows are not whole blocks of {blocks.name}")
        name = blocks.name if blocks else f"type {kind}"
        note = f"is quantised as {name}: its dequantised values are used"
        layout = Layout.dense(FLOAT32, shape)
        return Entry(key, layout, storage="quantised", filters=(name,), warnings=(note,))

    def storage(self, entry: Entry, view: Layout) -> Storage:
        stored, name = self.index[entry.key], f"{self.source.name}:{entry.key}"
        file = FileStorage(self.source.descriptor, name, stored.start, stored.big_endian)
        if stored.kind in _PLAIN:
            return file
        if (blocks := _blocks_of(stored.kind)) is None:
            raise MachineError(
                f"{name} is quantised, and the gguf package is not installed",
                "Install it with: pip install 'tensorop-cli[gguf]'",
            )
        return _QuantisedStorage(file, stored, blocks)


class _QuantisedStorage(ChunkedStorage):
    compressed = True

    def __init__(self, file: FileStorage, stored: _Stored, blocks: _Blocks) -> None:
        *outer, width = stored.shape
        super().__init__(stored.shape, (*[1] * len(outer), blocks.elements))
        self._file, self._kind, self._blocks = file, stored.kind, blocks
        self._bytes = Layout.dense(
            DTYPES["uint8"], (*outer, width // blocks.elements, blocks.nbytes)
        )

    def read_selection(self, selection: Selection, out: HostArray) -> None:
        from gguf import GGMLQuantizationType, dequantize

        *outer, along = selection
        name, elements, nbytes = self._blocks
        first = along.start // elements
        parts = (*outer, slice(first, -(-along.stop // elements), 1), slice(0, nbytes, 1))
        steps = list(zip(parts, self._bytes.strides, strict=True))
        layout = Layout(
            self._bytes.dtype,
            tuple(len(range(part.start, part.stop, part.step)) for part in parts),
            tuple(part.step * stride for part, stride in steps),
            sum(part.start * stride for part, stride in steps),
        )
        data = Tensor(self._file, layout).load().reshape(1, -1)
        try:
            with np.errstate(all="ignore"):
                values = dequantize(data, GGMLQuantizationType(self._kind))
        except NotImplementedError:
            raise InputError(f"{self._file.path} is {name}, which gguf cannot dequantise") from None
        rows = values.reshape(*out.shape[:-1], -1)[..., along.start - first * elements :]
        out.view(np.float32)[...] = rows[..., : along.stop - along.start : along.step]

    def write_selection(self, selection: Selection, values: HostArray) -> None:
        raise TypeError("an input is read-only")


class _Header:
    def __init__(self, source: Source) -> None:
        self._name, self.cursor = source.name, Cursor(source, 4)
        self.order: Literal["little", "big"] = "big" if source.peek(4, 2) == b"\0\0" else "little"
        self._items = 0

    def number(self, size: int = 8) -> int:
        return int.from_bytes(self.cursor.take(size), self.order)

    def text(self) -> str:
        return self.cursor.text(self.number())

    def counted(self, count: int) -> range:
        self._items += count
        if self._items > _MAX_ITEMS or count > self.cursor.end - self.cursor.position:
            raise self.damaged(f"claims {count:,} items")
        return range(count)

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _VALUE_BYTES:
            self.cursor.skip(count * _VALUE_BYTES[kind])
        elif kind == _STRING:
            for _ in self.counted(count):
                self.cursor.skip(self.number())
        elif kind == _ARRAY and depth < _MAX_NESTING:
            for _ in self.counted(count):
                self.skip_values(self.number(4), self.number(), depth + 1)
        else:
            raise self.damaged("has a value of an unknown type")

    def damaged(self, fault: str) -> InputError:
        return InputError(f"{self._name} is damaged: its GGUF header {fault}")


def _read_index(source: Source) -> dict[str, _Stored]:
    header, alignment, index = _Header(source), 32, {}
    if (version := header.number(4)) not in (2, 3):
        raise InputError(f"{source.name} is GGUF version {version}, and tensorop takes 2 and 3")
    tensors, values = header.counted(header.number()), header.counted(header.number())
    for _ in values:
        name, kind = header.text(), header.number(4)
        if name != "general.alignment":
            header.skip_values(kind)
        elif kind != _UINT32 or (alignment := header.number(4)).bit_count() != 1:
            raise header.damaged("has an alignment that is not a power of two")
    for _ in tensors:
        name, rank = header.text(), header.number(4)
        if rank > MAX_RANK or name in index or not name:
            raise header.damaged(f"has a bad entry for {name!r}")
        # The fastest axis comes first.
        shape = tuple([header.number() for _ in range(rank)][::-1])
        index[name] = _Stored(header.number(4), shape, header.number(), header.order == "big")
    data_start = -(-header.cursor.position // alignment) * alignment
    for name, stored in index.items():
        check_limits(DTYPES["float64"], stored.shape)
        index[name] = stored._replace(start=data_start + stored.start)
        if (end := index[name].start + _size_of(stored)) > (source.size or 0):
            raise InputError(
                f"{source.name} is truncated: {name!r} ends at byte {end:,} of {source.size:,}",
                CUT_SHORT_HINT,
            )
    return index


def _size_of(stored: _Stored) -> int:
    """0 where the type is unknown."""
    if stored.kind in _PLAIN:
        return prod(stored.shape) * parse_dtype(_PLAIN[stored.kind]).itemsize
    blocks = _blocks_of(stored.kind)
    return prod(stored.shape) // blocks.elements * blocks.nbytes if blocks else 0


def _blocks_of(kind: int) -> _Blocks | None:
    gguf = _package()
    if gguf is None or kind not in gguf.GGML_QUANT_SIZES:
        return None
    return _Blocks(gguf.GGMLQuantizationType(kind).name, *gguf.GGML_QUANT_SIZES[kind])


def _package() -> ModuleType | None:
    try:
        import gguf
    except ImportError:
        return None
    return gguf
