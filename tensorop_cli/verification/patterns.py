"""An input's axes as einops names them, as in `b (h g) m d` or `n @int64 0..v`. No NumPy here."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.core.dtypes import DType, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape

Sizes = Mapping[str, int]

_FORM = re.compile(
    r"(?P<axes>[^@]*?)\s*(?:@\s*(?P<dtype>\w+))?(?:\s+(?P<low>\S*\w)\.\.(?P<high>-?\w\S*))?"
)
_AXIS = re.compile(r"\(([^()]*)\)|([^\s()]+|\S)")
_HINT = "Write axes as in 'b (h g) m 64', then any dtype and range, as in 'n @int64 0..v'."


class Pattern(NamedTuple):
    axes: tuple[tuple[str | int, ...], ...]
    """The factors of each."""
    dtype: DType | None = None
    """None for the one that is being tried."""
    bounds: tuple[str | float, ...] = ()
    """Of uniform values, if it has them: the least, and one that they stay below."""

    @property
    def names(self) -> list[str]:
        parts = (*(factor for axis in self.axes for factor in axis), *self.bounds)
        return [each for each in parts if isinstance(each, str)]

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(
            math.prod(sizes[each] if isinstance(each, str) else each for each in axis)
            for axis in self.axes
        )

    def range(self, sizes: Sizes) -> list[float]:
        return [sizes[each] if isinstance(each, str) else each for each in self.bounds]


def parse_pattern(name: str, text: str) -> Pattern:
    try:
        return _parsed(text)
    except InputError as error:
        raise InputError(f"the input {name}, {text!r}: {error.message}", _HINT) from None


def _parsed(text: str) -> Pattern:
    if not (found := _FORM.fullmatch(f" {text.strip()}")):
        raise InputError("only a dtype and a range may follow @")
    axes = [(group or lone).split() for group, lone in _AXIS.findall(found["axes"])]
    dtype = parse_dtype(found["dtype"]) if found["dtype"] else None
    bounds = tuple(map(_bound, found.group("low", "high"))) if found["low"] else ()
    numbers = [each for each in bounds if not isinstance(each, str)]
    if len(numbers) == 2 and numbers[0] >= numbers[1]:
        raise InputError("its range is empty")
    if dtype and dtype.kind == "complex":
        raise InputError("complex values must come from a function")
    if dtype and not dtype.is_float and dtype.itemsize > 1 and not bounds:
        raise InputError(f"{dtype} values need a range")
    if dtype and not dtype.is_float and any(each % 1 for each in numbers):
        raise InputError(f"the range of {dtype} values must be of whole numbers")
    return Pattern(tuple(tuple(map(_factor, axis)) for axis in axes), dtype, bounds)


def _factor(word: str) -> str | int:
    if word.isidentifier():
        return word
    if word.isdecimal() and int(word):
        return int(word)
    if word in "()":
        raise InputError("its brackets must come in pairs, and none within another")
    raise InputError(f"{word!r} is neither an axis's name nor a size")


def _bound(word: str) -> str | float:
    if word.isidentifier():
        return word
    try:
        return int(word) if word.lstrip("-").isdecimal() else float(word)
    except ValueError:
        raise InputError(f"{word!r} is neither an axis's name nor a number") from None
