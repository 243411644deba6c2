"""What `torch.save` writes: a pickle that describes views of storages, and the storages' bytes.

They are the members of a zip file or, in the older stream, lie one after another.
"""

import io
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_BYTES, MAX_RANK, Layout, check_limits
from tensorop_cli.formats.base.archive import (
    Member,
    first_name,
    member_storage,
    read_members,
    reading,
)
from tensorop_cli.formats.base.container import Entry, IndexedContainer, Opener, unknown_elements
from tensorop_cli.formats.base.cursor import Cursor
from tensorop_cli.formats.base.indexes import remembered
from tensorop_cli.formats.base.pickle_keys import MAX_DEPTH, leaves, name_of
from tensorop_cli.formats.base.pickled_arrays import pickled_array, pickled_storage
from tensorop_cli.formats.base.pickles import PERSISTENT, InertUnpickler, Made, holders
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAX_PICKLE_BYTES = 100_000_000

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt32": "int32",
    "QInt8": "int8",
    **dict.fromkeys(("Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_OTHER_ITEMSIZES = {
    **dict.fromkeys(("float8_e8m0fnu", "float4_e2m1fn_x2", "bits8"), 1),
    "bits16": 2,
    "complex32": 4,
}
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_UNREAD = {
    "_rebuild_sparse_tensor": "a sparse tensor: save its to_dense()",
    "_rebuild_qtensor": "a quantised tensor: save its dequantize()",
    "_rebuild_nested_tensor": "a nested tensor: save its unbind()",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, with no values",
}


class _Bytes(NamedTuple):
    """Where a storage lies: in a member, in the pickle, or else at `start` in the file."""

    size: int
    member: Member | None = None
    start: int = 0
    pickled: str | bytes | None = None


class _Contents(NamedTuple):
    root: Any
    storages: Mapping[str, _Bytes]
    big_endian: bool


class TorchFile(IndexedContainer):
    """One that holds a bare tensor has no keys."""

    index: Mapping[str, tuple[Entry, _Bytes | None]]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self.index = remembered(_read_index, source)
        self.keyed = "" not in self.index

    @staticmethod
    def recognises(source: Source) -> bool:
        if source.peek(0, 2) != b"PK":
            return _MAGIC in source.peek(0, 32)
        if first_name(source).endswith(b"/data.pkl"):
            return True
        # TorchScript, and tools that repack the file, put another member first.
        is_npz = first_name(source).endswith(b".npy") or source.size is None
        return not is_npz and remembered(_has_pickle, source)

    def describe(self, key: str) -> Entry:
        return self.index[key][0]

    def storage(self, entry: Entry, view: Layout) -> Storage:
        source, place = self.source, self.index[entry.key][1]
        name = f"{source.name}:{entry.key}".removesuffix(":")
        assert place is not None
        if place.pickled is not None:
            return pickled_storage(place.pickled, view.dtype, entry.big_endian, name)
        if place.member is None:
            return FileStorage(source.descriptor, name, place.start)
        return member_storage(source, place.member, name, 0, view, entry.big_endian)


def _has_pickle(source: Source) -> bool:
    try:
        return any(each.name.endswith("/data.pkl") for each in read_members(source, "zip"))
    except InputError:
        return False


def _read_index(source: Source) -> dict[str, tuple[Entry, _Bytes | None]]:
    contents = _read_zip(source) if source.peek(0, 2) == b"PK" else _read_stream(source)
    index: dict[str, tuple[Entry, _Bytes | None]] = {}
    with_values = cache(lambda: holders(contents.root, _is_storage))
    for key, value in leaves(contents.root, source.name):
        # As 1 and "1" do, or "a/b" and "b" under "a".
        key = f"{key}#{len(index)}" if key in index else key
        try:
            index[key] = _describe(key, value, contents)
        except InputError as error:
            index[key] = Entry(key, None, f"too large: {error.message}"), None
        except (ValueError, TypeError, LookupError, AttributeError):
            index[key] = Entry(key, None, "damaged: its pickle does not describe a tensor"), None
        if (entry := index[key][0]).layout is None and isinstance(value, Made):
            index[key] = entry._replace(hides_values=id(value) in with_values()), None
    return index


def _is_storage(value: Made) -> bool:
    is_id = value.maker is PERSISTENT and type(value.args) is tuple
    return is_id and value.args[:1] == ("storage",)


def _read_zip(source: Source) -> _Contents:
    members = {each.name: each for each in read_members(source, "PyTorch")}
    pickles = [name for name in members if name.endswith("/data.pkl")]
    if not pickles:
        raise InputError(f"{source.name} is damaged: its zip directory lacks data.pkl")
    folder = min(pickles, key=len).removesuffix("data.pkl")
    if f"{folder}constants.pkl" in members:
        raise InputError(
            f"{source.name} is a TorchScript archive, as torch.jit.save and torch::save write",
            f"If you trust it, convert it: torch.save(torch.jit.load({source.path!r})"
            ".state_dict(), 'weights.pt'). From C++, save with torch::pickle_save.",
        )
    if not members[f"{folder}data.pkl"].crc:  # Saved after set_crc32_options(False).
        members = {name: each._replace(crc=None) for name, each in members.items()}

    def record(name: str, limit: int) -> bytes:
        member = members[folder + name]
        if member.file_size > limit:
            raise InputError(f"the {name} of {source.name} is past the limit of {limit:,} bytes")
        with reading(source, member, source.name) as file:
            return file.read(member.file_size)

    order = record("byteorder", 16) if f"{folder}byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise InputError(f"{source.name} is damaged: its byteorder is {order!r}")
    root = InertUnpickler(io.BytesIO(record("data.pkl", _MAX_PICKLE_BYTES)), source.name).load()
    storages = {
        name.removeprefix(f"{folder}data/"): _Bytes(member.file_size, member)
        for name, member in members.items()
        if name.startswith(f"{folder}data/") and member.fits_in(source)
    }
    return _Contents(root, storages, order == b"big")


def _read_stream(source: Source) -> _Contents:
    """Five pickles, then each storage after its count of elements. All is little-endian."""
    cursor = Cursor(source, end=_MAX_PICKLE_BYTES)
    unpickler = InertUnpickler(cursor, source.name)
    _magic, _version, _machine, root, keys = (unpickler.load() for _ in range(5))
    cursor, storages = Cursor(source, cursor.position), {}
    try:
        ids = [each.args for each in unpickler.persistent if each.args[0] == "storage"]
        dtypes = {_text(each[2]): _storage_dtype(each[1]) for each in ids}
        itemsizes = [(key, dtypes[_text(key)].itemsize) for key in keys.items]
    except (TypeError, LookupError, AttributeError):
        raise InputError(f"{source.name} is damaged: its storages cannot be told apart") from None
    for key, itemsize in itemsizes:
        size = int.from_bytes(cursor.take(8), "little") * itemsize
        storages[key] = _Bytes(size, start=cursor.position)
        cursor.skip(size)
    return _Contents(root, storages, False)


def _describe(key: str, value: Made | str, contents: _Contents) -> tuple[Entry, _Bytes | None]:
    if isinstance(value, str):
        return Entry(key, None, value), None
    for _ in range(MAX_DEPTH):
        function = name_of(value.maker).removeprefix("torch._utils.")
        if function == "torch._tensor._rebuild_from_type_v2":
            value = Made(value.args[0], value.args[2])
        elif function in _WRAPPERS:
            value = value.args[0]
        else:
            break
        if not isinstance(value, Made):
            raise TypeError
    if function in _VIEWS:
        return _describe_view(key, function, value.args, contents)
    if array := pickled_array(key, value):
        return array[0], _Bytes(len(array[1]), pickled=array[1])
    if value.maker is PERSISTENT:
        return Entry(key, None, "a bare storage, with no shape"), None
    foreign = f"a Python object ({name_of(value.maker)}), which tensorop never unpickles"
    return Entry(key, None, _UNREAD.get(function, foreign)), None


def _describe_view(
    key: str, function: str, args: Any, contents: _Contents
) -> tuple[Entry, _Bytes | None]:
    storage, offset, shape, strides = args[:4]
    _, kind, storage_key, _device, _count, *part = storage.args
    dtype, flags, problem = _storage_dtype(kind), args[6:7], None
    if function == "_rebuild_tensor_v3":
        name, flags = _text(args[6].name), args[7:8]
        bits, unknown = unknown_elements(name, _OTHER_ITEMSIZES.get(name, 0))
        if (found := DTYPES.get(name, bits)) is None:
            return Entry(key, None, unknown), None
        dtype, problem = found, None if name in DTYPES else unknown
    if flags and flags[0] and any(is_set for _, is_set in flags[0].pairs):
        problem = "a view that needs resolve_conj().resolve_neg() before it is saved"
        return Entry(key, None, problem), None
    # Before 0.4, a storage could itself be part of another.
    skipped = part[0][1] if part and part[0] else 0
    if len(shape) != len(strides) or len(shape) > 2 * MAX_RANK:
        raise ValueError
    numbers = (offset, skipped, *shape, *strides)
    if any(type(each) is not int or not 0 <= each <= MAX_BYTES for each in numbers):
        raise ValueError
    check_limits(dtype, shape)
    layout = Layout(dtype, tuple(shape), tuple(strides), offset + skipped)
    place = contents.storages.get(_text(storage_key))
    if place is None:
        return Entry(key, None, f"damaged: its storage {storage_key[:40]!r} is missing"), None
    reach = layout.bounds[1] * dtype.itemsize if layout.size else 0
    if reach > place.size:
        return Entry(
            key, None, f"damaged: it reaches byte {reach:,} of {place.size:,} stored"
        ), None
    if not layout.size or max(strides, default=0) * dtype.itemsize > MAX_BYTES:
        layout = _without_idle_strides(layout)
    method = place.member and place.member.method
    is_dense = layout.contiguous or layout.fortran_contiguous
    how = "compressed" if method else "contiguous" if is_dense else "strided"
    filters = (method,) if method else ()
    return Entry(key, layout, problem, how, None, filters, contents.big_endian), place


def _without_idle_strides(layout: Layout) -> Layout:
    """A stride that is never stepped along may be any number, too large for NumPy as well."""
    if not layout.size:
        return Layout.dense(layout.dtype, layout.shape)
    pairs = zip(layout.shape, layout.strides, strict=True)
    return layout._replace(strides=tuple(step if size > 1 else 1 for size, step in pairs))


def _storage_dtype(kind: Any) -> DType:
    return DTYPES[_STORAGES[kind.name.removesuffix("Storage")]]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
