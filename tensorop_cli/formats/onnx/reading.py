"""The values of a lone TensorProto, or of the tensors in a model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType, find_dtype, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, check_limits
from tensorop_cli.formats.base.container import Entry, IndexedContainer, Opener, unknown_elements
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.onnx import protobuf
from tensorop_cli.formats.onnx.index import RAW, SEGMENT, Proto, Sparse, Stored, read_index
from tensorop_cli.tensors.deferred import DeferredStorage, spool
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.sparse import SparseStorage
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

# By their numbers in TensorProto.DataType, from 1.
_TYPE_NAMES = (
    "f32 u8 i8 u16 i16 i32 i64 strings bool f16 f64 u32 u64 c64 c128 bf16 "
    "f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz uint4 int4 float4_e2m1 float8_e8m0 uint2 int2"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split(), 1))
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "<f4")
_PACKED: dict[str, HostArray] = {
    "uint4": np.arange(16, dtype="u1"),
    "int4": np.roll(np.arange(-8, 8, dtype="i1"), 8),
    "uint2": np.arange(4, dtype="u1"),
    "int2": np.roll(np.arange(-2, 2, dtype="i1"), 2),
    "float4_e2m1": np.concatenate([_E2M1, -_E2M1]),
}
"""The value of each code, for the types that have several in a byte, the first in its low bits."""

_FLOATS, _INT32S, _INT64S, _DOUBLES, _UINT64S = 4, 5, 7, 10, 11
_PLAIN_FIELDS = (RAW, _FLOATS, _DOUBLES)
_TYPED_FIELDS = {
    **dict.fromkeys(("f32", "c64"), _FLOATS),
    **dict.fromkeys(("f64", "c128"), _DOUBLES),
    **dict.fromkeys(("u32", "u64"), _UINT64S),
    "i64": _INT64S,
}
"""All other types are in int32_data: floats as their bits, and packed types as bytes."""


class _Encoding(NamedTuple):
    """The field that holds a tensor: its items have `itemsize` bytes, or are varints."""

    field: int
    items: int
    itemsize: int
    codes: HostArray | None

    @classmethod
    def of(cls, proto: Proto, layout: Layout) -> "_Encoding":
        name = _TYPES[proto.kind]
        field = RAW if RAW in proto.last else _TYPED_FIELDS.get(name, _INT32S)
        if (codes := _PACKED.get(name)) is None:
            return cls(field, layout.size, layout.dtype.itemsize, None)
        return cls(field, -(-layout.size * _bits(codes) // 8), 1, codes)

    @property
    def nbytes(self) -> int:
        return self.items * self.itemsize


class OnnxFile(IndexedContainer):
    index: Mapping[str, Stored]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        found = remembered(read_index, source)
        self.index, self._initialisers = found.tensors, found.initialisers
        self.keyed = "" not in self.index

    def describe(self, key: str) -> Entry:
        entry = self._describe(self.index[key])._replace(key=key)
        if key in self._initialisers:
            return entry._replace(is_extra=entry.storage == "sparse")
        # Shapes, axes and single numbers belong to the graph, and no other format has them.
        layout = entry.layout
        is_setting = layout is not None and (layout.size <= 1 or layout.dtype.name == "int64")
        return entry._replace(is_extra=True, is_optional=is_setting)

    def storage(self, entry: Entry, view: Layout) -> Storage:
        name = f"{self.source.name}:{entry.key}".removesuffix(":")
        return self._tensor(self.index[entry.key], name).storage

    def places_behind(self, key: str) -> Iterator[tuple[str, str]]:
        for name in [key] if key in self.index else (n for n in self.index if n.startswith(key)):
            stored = self.index[name]
            for each in (stored.values, stored.indices) if isinstance(stored, Sparse) else [stored]:
                if isinstance(each, Proto) and each.is_external:
                    with suppress(InputError):
                        yield external_path(self.source.path, each.external.get("location", "")), ""

    def _describe(self, stored: Stored) -> Entry:
        if isinstance(stored, np.ndarray):
            return Entry("", Layout.dense(parse_dtype(stored.dtype.name), stored.shape))
        proto = stored.values if isinstance(stored, Sparse) else stored
        if SEGMENT in proto.last:
            what = "a sequence, or part of a tensor, which tensorop cannot read"
            return Entry("", None, what, hides_values=True)
        name = _TYPES.get(proto.kind, f"type {proto.kind}")
        dtype, problem = _dtype_of(name)
        if dtype is None:
            return Entry("", None, problem, hides_values=name != "strings")
        try:
            check_limits(dtype, tuple(stored.dims))
        except InputError as error:
            return Entry("", None, f"too large: {error.message}")
        layout = Layout.dense(dtype, stored.dims)
        if fault := self._fault_in(stored, layout):
            return Entry("", None, fault)
        place = "external" if proto.is_external else "packed" if name in _PACKED else "contiguous"
        storage = "sparse" if isinstance(stored, Sparse) else place
        return Entry("", layout, problem, storage, filters=(name,) * (name in _PACKED))

    def _fault_in(self, stored: Proto | Sparse, layout: Layout) -> str | None:
        if isinstance(stored, Sparse):
            values, indices = map(self._describe, (stored.values, stored.indices))
            if values.layout and indices.layout and indices.layout.dtype.kind == "int":
                count = values.layout.size
                if indices.layout.shape in ((count,), (count, len(layout.shape))):
                    return None
            return values.problem or indices.problem or "damaged: its indices do not fit its values"
        encoding = _Encoding.of(stored, layout)
        if stored.is_external:
            try:
                self._external_place(stored, encoding.nbytes)
            except InputError as error:
                return f"unreadable: {error.message}"
            return None
        found = stored.nbytes.get(encoding.field, 0)
        if found != encoding.nbytes if encoding.field in _PLAIN_FIELDS else found < encoding.items:
            return f"damaged: it has {found:,} bytes for {layout.size:,} of {layout.dtype}"
        return None

    def _tensor(self, stored: Stored, name: str) -> Tensor:
        entry = self._describe(stored)
        if (layout := entry.layout) is None:
            raise InputError(f"{name} is {entry.problem}")
        if isinstance(stored, np.ndarray):
            return array_tensor(stored, layout.dtype)
        if isinstance(stored, Sparse):
            return Tensor(DeferredStorage(lambda: self._sparse(stored, layout, name)), layout)
        encoding, source = _Encoding.of(stored, layout), self.source

        def read_from(file: Source, place: range | None, label: str) -> Storage:
            if place is not None and encoding.codes is None:
                return FileStorage(file.descriptor, label, place.start)
            if place is None:
                blocks = _field_blocks(file, stored, encoding, layout.dtype)
            else:
                blocks = protobuf.blocks(file, place.start, place.stop)
            return DeferredStorage(lambda: _decoded(blocks, encoding, layout, name))

        if stored.is_external:
            path, place = self._external_place(stored, encoding.nbytes)
            # A model may have a file for each of thousands of tensors.
            storage = self.opener.owned_by_storage(
                lambda own: read_from(own.enter_context(Source(path)), place, path)
            )
            return Tensor(storage, layout)
        last = stored.last.get(encoding.field, range(0))
        is_one_run = encoding.field in _PLAIN_FIELDS and len(last) == encoding.nbytes
        return Tensor(read_from(source, last if is_one_run else None, name), layout)

    def _sparse(self, stored: Sparse, layout: Layout, name: str) -> Storage:
        values, indices = (self._tensor(e, name).load() for e in (stored.values, stored.indices))
        # Each index is a position in C order, or a row of coordinates.
        axes, shape = (indices.T, layout.shape) if indices.ndim == 2 else ([indices], layout.size)
        try:
            positions = np.ravel_multi_index(tuple(axes), shape)
        except (ValueError, TypeError):
            raise InputError(f"{name} is damaged: it has an index outside its shape") from None
        if np.unique(positions).size < positions.size:
            raise InputError(f"{name} is damaged: it has two values for one index")
        return SparseStorage(np.ravel(positions), values.ravel())

    def _external_place(self, proto: Proto, nbytes: int) -> tuple[str, range]:
        path = external_path(self.source.path, proto.external.get("location", ""))
        if not os.path.isfile(path):
            raise InputError(f"its values are in {path}, which is missing")
        offset, length = proto.external.get("offset", "0"), proto.external.get("length")
        if not offset.isdecimal() or len(offset) > 20 or length not in (None, str(nbytes)):
            raise InputError(f"its offset and length in {path} do not fit its shape")
        if (end := int(offset) + nbytes) > (size := os.path.getsize(path)):
            raise InputError(f"its values end at byte {end:,} of {path}, which has {size:,}")
        return path, range(int(offset), end)


def external_path(model: str, location: str) -> str:
    """Of a tensor's values. It may be a link that leads anywhere, as in a cache of downloads."""
    name = os.path.normpath(location)
    if not location or "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
        raise InputError(f"its values are in {location!r}, which is not under the model's folder")
    # A model that is itself a link may have its data beside the link or beside its target.
    paths = [os.path.join(os.path.dirname(e), name) for e in (model, os.path.realpath(model))]
    return next(filter(os.path.lexists, paths), paths[0])


def _dtype_of(name: str) -> tuple[DType | None, str | None]:
    """With the problem, if the values cannot be read as what they are."""
    if dtype := find_dtype(_PACKED[name].dtype.name if name in _PACKED else name):
        return dtype, None
    return unknown_elements(name, 1 if name == "float8_e8m0" else 0)


def _bits(codes: HostArray) -> int:
    return len(codes).bit_length() - 1


def _field_blocks(source: Source, proto: Proto, how: _Encoding, dtype: DType) -> Iterator[bytes]:
    """The items of a field that comes in parts or as varints, little-endian."""
    for part in protobuf.fields(source, proto.start, proto.end):
        if part.number == how.field and how.field in _PLAIN_FIELDS:
            yield from part.blocks()
        elif part.number == how.field:
            for values in part.varints():
                items = values != 0 if dtype.kind == "bool" else values
                yield items.astype(f"<u{how.itemsize}").tobytes()


def _decoded(blocks: Iterator[bytes], encoding: _Encoding, layout: Layout, name: str) -> Storage:
    size = encoding.nbytes
    if (codes := encoding.codes) is not None:
        shifts = np.arange(0, 8, _bits(codes))
        of_byte = codes[np.arange(256)[:, None] >> shifts & len(codes) - 1]
        blocks = (of_byte[np.frombuffer(block, np.uint8)].tobytes() for block in blocks)
        size *= of_byte[0].nbytes
    storage, count = spool(lambda _: next(blocks, b""), size + 1, name, 0, False)
    if count != size:
        raise InputError(f"{name} is damaged: it does not hold {layout.size:,} values")
    return storage
