"""The parser of references: `[NAME=]PATH[:KEY][@DTYPE[:SHAPE]][[SLICE]]`.

Paths and keys may hold any of the separators, so each cut is tried, longest name first.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorop_cli.core.dtypes import DType, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.notation import MAX_TEXT, is_layout_text, parse_index, parse_shape
from tensorop_cli.core.text import format_list
from tensorop_cli.core.views import Index
from tensorop_cli.formats.base.source import STDIN, Source
from tensorop_cli.formats.registry import format_by_suffix, format_of

_MAX_NAMES_COMPARED = 500


class Suffix(NamedTuple):
    """What follows the name. A shape makes the file a raw dump."""

    dtype: DType | None = None
    shape: Shape | None = None
    indices: tuple[Index, ...] = ()


def cuts(text: str, separators: str) -> Iterator[tuple[str, str]]:
    """The text as a name and the rest, which is empty or starts with a separator."""
    yield text, ""
    for position in range(len(text) - 1, 0, -1):
        if text[position] in separators:
            yield text[:position], text[position:]


def split_name(spec: str, names: Sequence[str]) -> tuple[str | None, str]:
    """`NAME=REF` as its two parts. A file or folder whose own name holds the `=` comes first."""
    name, equals, ref = spec.partition("=")
    if not equals or not name.isidentifier():
        return None, spec
    for path in possible_paths(spec):
        if os.path.lexists(path) or os.path.isdir(os.path.dirname(path)):
            return None, spec
    if name not in names:
        raise InputError(
            f"there is no output named {name!r}, only {format_list(names)}",
            f"For a file of that name, write ./{spec}.",
        )
    return name, ref


def possible_paths(ref: str) -> list[str]:
    """Longest first."""
    return [path for path, _ in cuts(ref[:MAX_TEXT], ":@[")]


def split_input(text: str) -> tuple[str, str] | None:
    """The file that the text starts with, and the rest. None for a layout."""
    if len(text) > MAX_TEXT:
        raise InputError(f"a name of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    for name, rest in cuts(text, ":@["):
        if name == STDIN:
            return name, rest
        # The shell leaves ~ alone inside the quotes that a slice needs.
        for path in (name, os.path.expanduser(name)) if name[:1] == "~" else (name,):
            if os.path.exists(path) and (not os.path.isdir(path) or _holds_tensors(path, text)):
                return path, rest
    if is_layout_text(text):
        return None
    raise _no_such_file(text)


def split_future_input(ref: str) -> tuple[str, list[str]] | None:
    """The path of a file that need not exist yet, and the keys that may be meant, longest first.

    A pattern gives the group that holds all it fits, and no key gives "". None for a layout.
    """
    paths = possible_paths(ref)
    path = next((each for each in paths if os.path.exists(os.path.expanduser(each))), None)
    path = path or next(filter(format_by_suffix, reversed(paths)), None)
    if path is None and is_layout_text(ref):
        return None
    path = path or paths[-1]
    if not ref.startswith(":", len(path)):
        return path, [""]
    rest = ref[len(path) + 1 :]
    is_pattern = re.search(r"[*?]", rest)
    return path, [pattern_group(rest)] if is_pattern else [key for key, _ in cuts(rest, "@[")]


def split_output(ref: str) -> tuple[str, str | None]:
    """The path, which ends in a format's suffix, and the key."""
    if ":" in ref and not os.path.lexists(ref):
        # A colon in a folder that exists is part of its name.
        folder = os.path.dirname(ref)
        while folder and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        for colon in re.finditer(":", ref):
            if colon.start() > len(folder) and format_by_suffix(ref[: colon.start()]):
                return ref[: colon.start()].rstrip("/"), ref[colon.end() :]
    return ref.rstrip("/") if format_by_suffix(ref) else ref, None


def pattern_group(pattern: str) -> str:
    """The groups that come before the first wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def parse_suffix(text: str) -> Suffix:
    if not text:
        return Suffix()
    before, at, after = text.partition("@")
    # Brackets straight after the colon hold the shape; any others hold a slice.
    typed = re.fullmatch(r"([^:\[]*)(?::\s*(\[[^\]]*\]|[^\[(]*\([^)]*\)|[^\[]*))?(.*)", after, re.S)
    assert typed is not None, "every part of the pattern is optional"
    slices = before + typed[3]
    if not re.fullmatch(r"(\[[^\[\]]*\])*", slices):
        raise InputError(
            f"cannot read {text!r} after the tensor's name",
            "Write FILE:KEY, then @DTYPE or [SLICE] if needed: 'acts.h5:x[0,:,::2]'.",
        )
    return Suffix(
        parse_dtype(typed[1]) if at else None,
        None if typed[2] is None else parse_shape(typed[2]),
        tuple(parse_index(index) for index in re.findall(r"\[([^\]]*)\]", slices)),
    )


def _holds_tensors(folder: str, text: str) -> bool:
    """A folder of dumps that is called f32 does not hide the layout `f32[2,3]`."""
    found = format_of(Source(folder, is_folder=True))
    may_be_layout = text.startswith("[", len(folder)) and is_layout_text(text)
    return found is not None and (bool(found.markers) or not may_be_layout)


def _no_such_file(text: str) -> InputError:
    if re.match(r"[a-z0-9]+://", text):
        return InputError(f"{text} is not a local file", "Download it first.")
    folder, base = "", text
    for name, _ in cuts(text, "/"):
        if name != text and os.path.isdir(name):
            folder, base = f"{name}/", text[len(name) + 1 :]
            break
    path = folder + re.split(r"[:@\[]", base)[0]
    if not path:
        return InputError(f"{text!r} names no file", "Name a file, or a layout: 'f32[2,3]'.")
    if os.path.isdir(path):
        return InputError(f"{path} is a folder with no tensor file in it")
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            return InputError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    except (OSError, ValueError) as error:
        return InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}")
    hint = None
    if re.fullmatch(r"\w+\[.*", text):
        hint = "If it is a layout, start it with a dtype such as f32, bf16 or i64."
    elif os.access(folder or ".", os.R_OK):
        from difflib import get_close_matches

        names = os.listdir(folder or ".")
        # Among thousands of numbered dumps the nearest name is slow to find, and says nothing.
        names = names if len(names) <= _MAX_NAMES_COMPARED else []
        near = get_close_matches(path[len(folder) :], names, 1, 0.7)
        hint = f"Did you mean {folder}{near[0]}?" if near else f"Looked from {os.getcwd()}."
    return InputError(f"{path}: no such file", hint)
