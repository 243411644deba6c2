"""Every format, and how a file is matched to one. A format's module is imported on first use."""

import os
import re
import stat
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import PICKLE_HINT, Container, Opener
from tensorop_cli.formats.base.format import Format
from tensorop_cli.formats.base.source import STDIN, Source

# A file is in the first format that fits it.
# fmt: off
FORMATS = (
    NPY := Format(
        "NPY", "npy:NpyFile", "npy:NpyOutput", (".npy",), signatures=(b"\x93NUMPY",),
        keyed=False, streams=True, recorded_dtypes="numpy"),
    Format("PyTorch", "pytorch:TorchFile", signatures=(b"PK\3\4", b"\x80")),
    Format(
        "NPZ", "npz:NpzFile", "npz:NpzOutput", (".npz",), signatures=(b"PK\3\4", b"PK\5\6"),
        recorded_dtypes="numpy", compressions=("gzip",), merges_many=True),
    Format(
        "HDF5", "hdf5.reading:Hdf5File", "hdf5.output:Hdf5Output", (".h5", ".hdf5", ".hdf", ".nc"),
        signatures=(b"\x89HDF\r\n\x1a\n",), has_user_block=True, nested=True, has_links=True,
        compressions=("gzip", "lzf", "zstd"), adds_in_place=True, merges_many=True),
    Format(
        "safetensors", "safetensors:SafetensorsFile", "safetensors:SafetensorsOutput",
        (".safetensors",), signatures=tuple(b"\0\0\0\0%c" % first for first in b"{ \t\r\n"),
        signature_offset=4, merges_many=True),
    Format("GGUF", "gguf:GgufFile", signatures=(b"GGUF",)),
    Format(
        "ONNX", "onnx.reading:OnnxFile", suffixes=(".onnx", ".pb"), known_by_suffix=True,
        has_links=True),
    Format(
        "model index", "model:ShardIndex", suffixes=(".index.json",), known_by_suffix=True,
        has_links=True),
    Format(
        "Zarr", "zarr:ZarrStore", "zarr:ZarrOutput", (".zarr",), is_folder=True,
        markers=("zarr.json", ".zgroup", ".zarray"), nested=True, compressions=("gzip", "zstd"),
        adds_in_place=True),
    Format("model folder", "model:ModelFolder", is_folder=True, has_links=True),
    Format("folder", "folder:TensorFolder", is_folder=True, has_links=True),
    RAW := Format(
        "raw", "raw:RawFile", "raw:RawOutput", (".bin", ".raw"),
        keyed=False, streams=True, recorded_dtypes="none"),
)
# fmt: on
PIPE_FORMAT = NPY
"""Of an output to a pipe whose name has no suffix."""
WRITABLE = tuple(each for each in FORMATS if each.output)
OUTPUT_SUFFIXES = {suffix: each for each in WRITABLE for suffix in each.suffixes}
COMPRESSIONS = tuple(sorted({name for each in WRITABLE for name in each.compressions}))

_HEAD_BYTES = 64
_CONVERT = "Convert it to NPY, HDF5 or safetensors."
_UNPACK = "Decompress it first, or pipe an NPY file in and name it '-'."
_FOREIGN = (
    (b"version https://git-lfs", "a Git LFS pointer, not the data", "Fetch it with git lfs pull."),
    (b"/annex/objects/", "a git-annex pointer, not the data", "Fetch it with git annex get."),
    ((b"CDF\x01", b"CDF\x02", b"CDF\x05"), "netCDF-3", "Convert it with nccopy -k nc4."),
    (b"\x0e\x03\x13\x01", "HDF4", "Convert it with h4toh5."),
    (b"MATLAB 5.0", "a MATLAB file older than version 7.3", "Save it with save(..., '-v7.3')."),
    (
        (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"),
        "a Python pickle that torch.save did not write",
        PICKLE_HINT,
    ),
    (b"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (b"\xfd7zXZ", "compressed with xz", _UNPACK),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page", "Did its download fail?"),
)


class OpenFiles(Opener):
    """Opens each file once."""

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self._sources: dict[object, Source] = {}
        self._containers: dict[object, Container] = {}
        # Containers refer back to this, and the circle would keep their memory.
        self.callback(self._containers.clear)

    def format_of(self, source: Source) -> Format | None:
        return format_of(source)

    def another(self) -> Opener:
        return OpenFiles(self.memory)

    def places_behind(self, path: str, key: str) -> list[tuple[str, str]]:
        """See `Container.places_behind`. Whatever reads the key will meet any error."""
        named = format_by_suffix(path)
        if named and named is not RAW and not named.has_links:
            return []
        with suppress(TensorOpError, OSError):
            if os.path.isfile(path) or os.path.isdir(path):
                return list(dict.fromkeys(self.container(path).places_behind(key)))
        return []

    def container(self, path: str, raw: tuple[DType, Shape] | None = None) -> Container:
        """With `raw`, a file is a raw dump of that dtype and shape, whatever it holds."""
        status = None if path == STDIN else os.stat(path)
        # Two versions of a model may link to one index or graph, and have other weights beside it.
        home = os.path.realpath(os.path.dirname(path)) if os.path.isfile(path) else ""
        file = (status.st_dev, status.st_ino, home) if status else None
        if (file, raw) in self._containers:
            return self._containers[file, raw]
        if file not in self._sources:
            is_folder = status is not None and stat.S_ISDIR(status.st_mode)
            self._sources[file] = self.enter_context(Source(path, is_folder))
        elif self._sources[file].size is None:
            raise InputError(f"{self._sources[file].name} is a pipe, and is named in two ways")
        source = self._sources[file]
        found = RAW if raw and not source.is_folder else _readable_format(source)
        layout = raw if raw and found is RAW else ()
        container: Container = load_class(found.container)(source, self, *layout)
        container.format = found.name
        self.callback(container.close)
        self._containers[file, raw] = container
        return container


@cache
def load_class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"{__package__}.{module}"), attribute)


def format_of(source: Source) -> Format | None:
    """The format of an input, if it is one that we read."""
    for each in FORMATS:
        if _fits(each, source) and load_class(each.container).recognises(source):
            return each
    position = 512
    while position < (source.size or 0):
        for each in FORMATS:
            if each.has_user_block and _has_signature(each, source, position):
                return each
        position *= 2
    return None


def format_by_suffix(path: str) -> Format | None:
    """The format of an output."""
    found = OUTPUT_SUFFIXES.get(os.path.splitext(path.rstrip("/"))[1].lower())
    return found if found and (found.is_folder or not path.endswith("/")) else None


def _fits(format: Format, source: Source) -> bool:
    if format.is_folder != source.is_folder:
        return False
    if format.is_folder:
        paths = [os.path.join(source.path, name) for name in format.markers]
        return not paths or any(map(os.path.isfile, paths))
    if format.known_by_suffix:
        return source.path.lower().endswith(format.suffixes) and not _is_foreign(source)
    return _has_signature(format, source, format.signature_offset)


def _is_foreign(source: Source) -> bool:
    """Whether it is empty, or of a kind that we can name but not read, whatever its suffix."""
    head = source.peek(0, _HEAD_BYTES)
    return not head or any(head.startswith(signature) for signature, _, _ in _FOREIGN)


def _has_signature(format: Format, source: Source, position: int) -> bool:
    return any(source.peek(position, len(each)) == each for each in format.signatures)


def _readable_format(source: Source) -> Format:
    found = format_of(source)
    if found is None:
        raise _unreadable(source)
    if not found.streams and (source.size is None or source.path == STDIN):
        raise InputError(
            f"{source.name} holds {found}, which cannot be read from a pipe",
            f"Name the file itself, or send {PIPE_FORMAT}.",
        )
    return found


def _unreadable(source: Source) -> InputError:
    if source.is_folder:
        return InputError(f"{source.name} is a folder with no tensor file in it")
    head = source.peek(0, _HEAD_BYTES)
    if not head:
        return InputError(
            f"{source.name} is empty (0 bytes)", "Did the program that writes it fail?"
        )
    raw = f"If it is a raw dump, give its dtype and shape: {source.path}@f32:2,3."
    for signature, what, hint in _FOREIGN:
        if head.startswith(signature):
            # Two bytes of signature also begin some raw dumps.
            return InputError(
                f"{source.name} is {what}", f"{hint} {raw}" if head[0] == 0x80 else hint
            )
    if source.peek(257, 5) == b"ustar":
        if not re.search(rb"(sys_info|pickle|tensors|storages)\0", source.peek(0, 2048)):
            return InputError(f"{source.name} is a tar archive", "Unpack it first.")
        return InputError(
            f"{source.name} is a PyTorch checkpoint in the early tar format",
            f"If you trust it, convert it: torch.save(torch.load({source.path!r}, "
            "weights_only=False), 'weights.pt')",
        )
    signatures = [signature for each in FORMATS for signature in each.signatures]
    if not head.isascii() and any(signature.startswith(head) for signature in signatures):
        return InputError(f"{source.name} is truncated: it ends inside its signature")
    is_text = head.isascii() and b"".join(head.split()).decode().isprintable()
    what = "text, not" if is_text else "not"
    known = format_list((each for each in FORMATS if each.signatures), "or")
    return InputError(f"{source.name} is {what} {known}", _CONVERT if is_text else raw)
