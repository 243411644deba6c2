"""The parts of a reference: `PATH[:KEY][@DTYPE[:SHAPE]][[SLICE]]`.

Paths and keys may hold any of the separators, so the caller tries each cut, longest name first.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorop_cli.core.dtypes import DType, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.notation import parse_index, parse_shape
from tensorop_cli.core.views import Index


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
