"""NumPy's NPY: a header, then the elements in C or Fortran order."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape, check_limits
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.formats.base.container import (
    CUT_SHORT_HINT,
    Container,
    Entry,
    Opener,
    bits_dtype,
    shared_layout,
)
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import SingleOutput
from tensorop_cli.formats.base.source import Source
from tensorop_cli.tensors.deferred import DeferredStorage, spool
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.tensor import Storage

_MAX_HEADER_BYTES = 1 << 16


class NpyFile(Container):
    keyed = False

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(source, opener)
        self._entry, self._start = read_header(source.peek, source.size, source.name, "")
        self._piped = DeferredStorage(self._drain) if source.size is None else None

    def entries(self, group: str = "") -> Iterator[Entry]:
        yield self._entry

    def storage(self, entry: Entry, view: Layout) -> Storage:
        source = self.source
        if self._piped is not None:
            return self._piped
        start = source.start + self._start
        return FileStorage(source.descriptor, source.name, start, entry.big_endian)

    def _drain(self) -> Storage:
        source, layout = self.source, self._entry.layout
        assert layout is not None
        end = self._start + layout.nbytes
        storage, count = spool(source.stream, end, source.name, self._start, self._entry.big_endian)
        if count < end:
            raise _truncated(source.name, layout, count - self._start)
        return storage


class NpyOutput(SingleOutput):
    def header(self, layout: Layout) -> bytes:
        return make_header(layout)

    def check_tensors(self) -> list[str]:
        return dtype_warnings(self.layouts)


def read_header(
    peek: Callable[[int, int], bytes], size: int | None, name: str, key: str
) -> tuple[Entry, int]:
    """The tensor in `size` bytes of NPY, and the byte at which its elements start."""
    head = peek(0, 12)
    version = tuple(head[6:8])
    if len(head) == 12 and version not in ((1, 0), (2, 0), (3, 0)):
        raise InputError(f"{name} is NPY of the unknown version {version[0]}.{version[1]}")
    fixed = 10 if version == (1, 0) else 12
    length = int.from_bytes(head[8:fixed], "little")
    if length > _MAX_HEADER_BYTES:
        raise InputError(f"{name} is damaged: it claims an NPY header of {length:,} bytes")
    text = peek(fixed, length)
    if len(head) < 12 or len(text) < length:
        raise InputError(f"{name} is truncated: it ends inside its NPY header")
    try:
        shape, fortran, stored, is_float8 = _parse_header(text)
    except Exception:  # Parsing a damaged literal fails in many ways.
        raise InputError(f"{name} is damaged: its NPY header cannot be read") from None
    if any(size < 0 or isinstance(size, bool) for size in shape):
        raise InputError(f"{name} is damaged: its NPY header gives the shape {shape}")
    dtype, problem = (DTYPES["float8_e5m2"], None) if is_float8 else describe_dtype(stored)
    start = fixed + length
    if dtype is None:
        return Entry(key, None, problem), start
    check_limits(dtype, shape)
    layout = Layout.fortran(dtype, shape) if fortran else shared_layout(dtype, shape)
    spare = 0 if size is None else size - start - layout.nbytes
    if spare < 0:
        raise _truncated(name, layout, layout.nbytes + spare)
    warnings = (f"has {plural(spare, 'byte')} after its first array, left unread",) if spare else ()
    return Entry(key, layout, problem, big_endian=stored.byteorder == ">", warnings=warnings), start


@lru_cache(maxsize=256)  # The files of a batch, and the members of an NPZ, share a few headers.
def _parse_header(text: bytes) -> tuple[Shape, bool, np.dtype[Any], bool]:
    # NumPy reads Python 2's long integers too, but prints a warning.
    text = re.sub(rb"(?<=[0-9])L", b" ", text)
    # Of ml_dtypes' types, float8_e5m2 alone is saved as a float, which NumPy cannot load.
    text, is_float8 = re.subn(rb"('descr': *'[<>|=]?)f1'", rb"\1V1'", text)
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return *npy_format.read_array_header_2_0(header, _MAX_HEADER_BYTES), bool(is_float8)


@lru_cache(maxsize=256)
def describe_dtype(stored: np.dtype[Any]) -> tuple[DType | None, str | None]:
    """The dtype, or what the elements are instead; both where only their bits can be read."""
    if stored.hasobject:
        return None, "an array of pickled Python objects, which tensorop never unpickles"
    if stored.names is not None:
        return None, f"an array of records with the fields {', '.join(stored.names[:8])}"
    if stored.kind == "V" and stored.subdtype is None:
        return bits_dtype(stored.itemsize), f"opaque data of {stored.itemsize}-byte elements"
    if stored.kind in "SUT":
        return None, "an array of strings"
    name = stored.name
    return (DTYPES[name], None) if name in DTYPES else (None, f"an array of {name}")


@lru_cache(maxsize=256)
def make_header(layout: Layout) -> bytes:
    # ml_dtypes and JAX also save as opaque bytes what NumPy lacks.
    dtype = layout.dtype
    descr = np.dtype(dtype.name).str if dtype.in_numpy else f"<V{dtype.itemsize}"
    header = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": layout.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def dtype_warnings(layouts: Mapping[Target, Layout]) -> list[str]:
    return [
        f"NPY cannot record {dtype}: read it back as {target.ref}@{dtype.short}, "
        f"or in NumPy with .view(ml_dtypes.{dtype})"
        for target, layout in layouts.items()
        if not (dtype := layout.dtype).in_numpy
    ]


def _truncated(name: str, layout: Layout, found: int) -> InputError:
    return InputError(
        f"{name} is truncated: its header promises {layout.nbytes:,} bytes "
        f"({layout.dtype}, shape {format_shape(layout.shape)}), but only {found:,} follow",
        CUT_SHORT_HINT,
    )
