"""ONNX: a lone TensorProto, or the initialisers of a model's graph.

The protobuf library would load every value to parse one, so the fields are walked here.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK, Layout, check_limits
from tensorop_cli.formats.base.container import Entry, IndexedContainer, Opener
from tensorop_cli.formats.base.cursor import Cursor
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.deferred import BLOCK_BYTES, DeferredStorage, spool
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import HostArray, Storage

# By their numbers in TensorProto.DataType, from 1.
_TYPE_NAMES = (
    "f32 u8 i8 u16 i16 i32 i64 strings bool f16 f64 u32 u64 c64 c128 bf16 "
    "f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz uint4 int4 float4_e2m1 float8_e8m0 uint2 int2"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split(), 1))

# Wire types, then field numbers: of a model, a graph and a tensor.
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_IR_VERSION, _GRAPH = 1, 7
_INITIALISER, _SPARSE_INITIALISER = 5, 15
_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOATS, _INT32S, _INT64S, _DOUBLES, _UINT64S = 4, 5, 7, 10, 11
_TYPED_FIELDS = {
    "f32": _FLOATS,
    "c64": _FLOATS,
    "f64": _DOUBLES,
    "c128": _DOUBLES,
    "i64": _INT64S,
    "u32": _UINT64S,
    "u64": _UINT64S,
}
"""All other types are in int32_data, the floats among them as their bits."""
_MAX_VARINT_BYTES = 10


class _Field(NamedTuple):
    """Its value lies from byte `start` to `end`. `integer` is that of a varint."""

    number: int
    wire: int
    start: int
    end: int
    integer: int = 0


@dataclass(slots=True)
class _Proto:
    """A TensorProto. A repeated field may come in many parts, of which `last` has the last."""

    start: int
    end: int
    name: str = ""
    kind: int = 0
    dims: list[int] = field(default_factory=list)
    last: dict[int, _Field] = field(default_factory=dict)
    nbytes: dict[int, int] = field(default_factory=dict)
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False
    is_sparse: bool = False

    def values_field(self, dtype: DType) -> int:
        return _RAW if _RAW in self.last else _TYPED_FIELDS.get(dtype.short, _INT32S)


class OnnxFile(IndexedContainer):
    index: Mapping[str, _Proto]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_index, source)
        self.keyed = "" not in self.index

    def describe(self, key: str) -> Entry:
        proto = self.index[key]
        if proto.is_sparse or _SEGMENT in proto.last:
            what = "a sparse tensor" if proto.is_sparse else "a sequence, or part of a tensor"
            return Entry(key, None, f"{what}, which tensorop cannot read")
        name = _TYPES.get(proto.kind, f"type {proto.kind}")
        try:
            dtype = parse_dtype(name)
        except InputError:
            return Entry(key, None, f"an array of {name}, which tensorop cannot read")
        try:
            check_limits(dtype, tuple(proto.dims))
        except InputError as error:
            return Entry(key, None, f"too large: {error.message}")
        layout = Layout.dense(dtype, proto.dims)
        if proto.is_external:
            try:
                self._external_place(proto, layout)
            except InputError as error:
                return Entry(key, None, f"unreadable: {error.message}")
            return Entry(key, layout, storage="external")
        number = proto.values_field(dtype)
        found, is_plain = proto.nbytes.get(number, 0), number in (_RAW, _FLOATS, _DOUBLES)
        if found != layout.nbytes if is_plain else found < layout.size:
            return Entry(
                key, None, f"damaged: it has {found:,} bytes for {layout.size:,} of {dtype}"
            )
        return Entry(key, layout)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        proto, layout = self.index[entry.key], self.describe(entry.key).layout
        name = f"{self.source.name}:{entry.key}".removesuffix(":")
        assert layout is not None
        if proto.is_external:
            path, offset = self._external_place(proto, layout)
            # A model may have a file for each of thousands of tensors.
            return self.opener.owned_by_storage(
                lambda own: FileStorage(own.enter_context(Source(path)).descriptor, path, offset)
            )
        number = proto.values_field(layout.dtype)
        last = proto.last.get(number)
        if number in (_RAW, _FLOATS, _DOUBLES) and last and last.end - last.start == layout.nbytes:
            return FileStorage(self.source.descriptor, name, last.start)
        return DeferredStorage(lambda: self._decoded(proto, layout, name))

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        for proto in [self.index[key]] if key in self.index else self.index.values():
            if proto.is_external and proto.name.startswith(key):
                with suppress(InputError):
                    yield self._external_path(proto), ""

    def _external_path(self, proto: _Proto) -> str:
        location, model = proto.external.get("location", ""), self.source.path
        path = os.path.join(os.path.dirname(model), location)
        # In a cache of downloads, the model and its data are both links into one other folder.
        homes = os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model))
        is_plain = location and "\0" not in location and not os.path.isabs(location)
        if is_plain and ".." not in os.path.normpath(location).split("/"):
            real = os.path.realpath(path)
            if any(os.path.commonpath((home, real)) == home for home in homes):
                return path
        raise InputError(f"its values are in {location!r}, which is not under the model's folder")

    def _external_place(self, proto: _Proto, layout: Layout) -> tuple[str, int]:
        path = self._external_path(proto)
        if not os.path.isfile(path):
            raise InputError(f"its values are in {path}, which is missing")
        offset, length = proto.external.get("offset", "0"), proto.external.get("length")
        if not offset.isdecimal() or len(offset) > 20 or length not in (None, str(layout.nbytes)):
            raise InputError(f"its offset and length in {path} do not fit its shape")
        if (end := int(offset) + layout.nbytes) > (size := os.path.getsize(path)):
            raise InputError(f"its values end at byte {end:,} of {path}, which has {size:,}")
        return path, int(offset)

    def _decoded(self, proto: _Proto, layout: Layout, name: str) -> Storage:
        number = proto.values_field(layout.dtype)
        blocks = (
            block
            for part in _fields(self.source, proto.start, proto.end)
            if part.number == number
            for block in _blocks(self.source, part, layout.dtype)
        )
        storage, count = spool(lambda _: next(blocks, b""), layout.nbytes + 1, name, 0, False)
        if count != layout.nbytes:
            raise InputError(f"{name} is damaged: it does not hold {layout.size:,} values")
        return storage


def _read_index(source: Source) -> dict[str, _Proto]:
    graphs, seen, size = [], set(), source.size or 0
    for each in _fields(source, 0, size):
        if (each.number, each.wire) == (_DATA_TYPE, _VARINT):  # A model has text there.
            return {"": _read_proto(source, 0, size)}
        seen.add((each.number, each.wire))
        graphs += [each] * ((each.number, each.wire) == (_GRAPH, _BYTES))
    if not graphs or (_IR_VERSION, _VARINT) not in seen:
        raise InputError(f"{source.name} is neither an ONNX model nor an ONNX tensor")
    index: dict[str, _Proto] = {}
    for each in (part for graph in graphs for part in _fields(source, graph.start, graph.end)):
        if each.wire != _BYTES or each.number not in (_INITIALISER, _SPARSE_INITIALISER):
            continue
        is_sparse = each.number == _SPARSE_INITIALISER
        values = next(_fields(source, each.start, each.end), each) if is_sparse else each
        proto = _read_proto(source, values.start, values.end)
        proto.is_sparse = is_sparse
        if not proto.name or index.setdefault(proto.name, proto) is not proto:
            raise _damaged(source, f"an initialiser has no name of its own ({proto.name!r})")
    return index


def _read_proto(source: Source, start: int, end: int) -> _Proto:
    proto = _Proto(start, end)
    for each in _fields(source, start, end):
        if each.number == _DIMS:
            cursor = Cursor(source, each.start, each.end)
            while cursor.position < each.end and len(proto.dims) <= MAX_RANK:
                proto.dims.append(_varint(cursor, source))
        elif each.number == _DATA_TYPE:
            proto.kind = each.integer
        elif each.number == _NAME:
            proto.name = _text(source, each)
        elif each.number == _LOCATION:
            proto.is_external = each.integer == 1
        elif each.number == _EXTERNAL:
            pair = {part.number: _text(source, part) for part in _fields(source, *each[2:4])}
            proto.external[pair.get(1, "")] = pair.get(2, "")
        elif each.number < _EXTERNAL:
            before = 0 if each.number == _RAW else proto.nbytes.get(each.number, 0)
            proto.last[each.number] = each
            proto.nbytes[each.number] = before + each.end - each.start
    return proto


def _fields(source: Source, start: int, end: int) -> Iterator[_Field]:
    cursor = Cursor(source, start, end)
    while cursor.position < end:
        number, wire = divmod(_varint(cursor, source), 8)
        if number == 0 or wire not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            raise _damaged(source, f"byte {cursor.position - 1:,} starts no field")
        size = (
            _varint(cursor, source) if wire == _BYTES else {_FIXED64: 8, _FIXED32: 4}.get(wire, 0)
        )
        first = cursor.position
        integer = _varint(cursor, source) if wire == _VARINT else 0
        cursor.skip(size)
        yield _Field(number, wire, first, cursor.position, integer)


def _varint(cursor: Cursor, source: Source) -> int:
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        (byte,) = cursor.take(1)
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value
    raise _damaged(source, f"the number before byte {cursor.position:,} has no end")


def _text(source: Source, part: _Field) -> str:
    return Cursor(source, part.start).text(part.end - part.start)


def _blocks(source: Source, part: _Field, dtype: DType) -> Iterator[bytes]:
    """The values of a typed field, as little-endian elements."""
    cursor = Cursor(source, part.start, part.end)
    while block := cursor.read(BLOCK_BYTES):
        if part.number in (_RAW, _FLOATS, _DOUBLES):
            yield block
            continue
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data < 0x80) + 1
        if not ends.size or np.diff(ends, prepend=0).max() > _MAX_VARINT_BYTES:
            raise _damaged(source, f"a number before byte {cursor.position:,} has no end")
        cursor.position -= len(block) - int(ends[-1])
        values = _varints(data[: ends[-1]], ends)
        yield (
            (values != 0 if dtype.kind == "bool" else values)
            .astype(f"<u{dtype.itemsize}")
            .tobytes()
        )


def _varints(data: HostArray, ends: HostArray) -> HostArray:
    lengths = np.diff(ends, prepend=0)
    places = np.arange(data.size) - np.repeat(ends - lengths, lengths)
    parts = (data & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
    values: HostArray = np.bitwise_or.reduceat(parts, ends - lengths)
    return values


def _damaged(source: Source, fault: str) -> InputError:
    return InputError(f"{source.name} is damaged, or is not ONNX: {fault}")
