"""Which format a file is in, judged by its content."""

import os

from tensorop_cli.core.errors import InputError
from tensorop_cli.store.container import Container
from tensorop_cli.store.source import STDIN, Source

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 64

PICKLE_HINT = (
    "tensorop never unpickles, since that runs code from the file. If you trust it, load it "
    "where it was made and save the tensors with numpy.save or safetensors."
)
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
        "a Python pickle, such as an old PyTorch .pt file",
        PICKLE_HINT,
    ),
    (b"GGUF", "a GGUF model", _CONVERT),
    (b"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (b"\xfd7zXZ", "compressed with xz", _UNPACK),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page", "Did its download fail?"),
)


def format_of(source: Source) -> str | None:
    """The name of the format, if it is one that we read."""
    head = source.peek(0, 10)
    if head.startswith(b"\x93NUMPY"):
        return "NPY"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "NPZ"
    if head.startswith(_HDF5_SIGNATURE):
        return "HDF5"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    # After a user block, as in MATLAB's files, the signature lies at a power of two.
    position = 512
    while position < (source.size or 0):
        if source.peek(position, 8) == _HDF5_SIGNATURE:
            return "HDF5"
        position *= 2
    return None


def open_container(source: Source, memory: int) -> Container:
    name = format_of(source)
    if name is None:
        raise _unreadable(source)
    if name == "NPY":
        from tensorop_cli.store.formats.npy import NpyFile

        return NpyFile(source)
    if source.size is None or source.path == STDIN:
        raise InputError(
            f"{source.name} holds {name}, which cannot be read from a pipe",
            "Name the file itself, or send NPY.",
        )
    if name == "NPZ":
        from tensorop_cli.store.formats.npz import NpzFile

        return NpzFile(source)
    if name == "safetensors":
        from tensorop_cli.store.formats.safetensors import SafetensorsFile

        return SafetensorsFile(source)
    from tensorop_cli.store.formats.hdf5 import Hdf5File

    return Hdf5File(source.path, memory)


def is_zarr(path: str) -> bool:
    names = ("zarr.json", ".zgroup", ".zarray")
    return any(os.path.isfile(os.path.join(path, name)) for name in names)


def _unreadable(source: Source) -> InputError:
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
    if any(signature.startswith(head) for signature in (b"\x93NUMPY", _HDF5_SIGNATURE)):
        return InputError(f"{source.name} is truncated: it ends inside its signature")
    is_text = head.isascii() and b"".join(head.split()).decode().isprintable()
    what = "text, not" if is_text else "not"
    return InputError(
        f"{source.name} is {what} NPY, NPZ, HDF5 or safetensors", _CONVERT if is_text else raw
    )
