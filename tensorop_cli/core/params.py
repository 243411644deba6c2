"""Parameters, and readers that take each as text from a shell or as a value from Python."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import FLOATS, DType, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK, PartialShape, is_known
from tensorop_cli.core.notation import parse_integer, parse_sizes
from tensorop_cli.core.text import format_list


class Param(NamedTuple):
    name: str
    read: Callable[[Any], Any]
    metavar: str
    """Empty for a switch, which takes no value."""
    help: str
    default: object = None
    choices: tuple[str, ...] = ()
    tries: tuple[object, ...] = ()
    """Values that `verify` gives a kernel. Most of its inputs have the first."""

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def value(self, given: object) -> Any:
        if given is None:
            return self.default
        try:
            return self.read(given)
        except InputError as error:
            raise InputError(f"{self.flag}: {error.message}", error.hint) from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_words(name: str, value: object) -> list[str]:
    """A parameter as it is typed. None is left out."""
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    if isinstance(value, tuple | list):
        value = ",".join("?" if size is None else str(size) for size in value) or "()"
    elif isinstance(value, float):
        value = str(value).removesuffix(".0")
    return [] if value is None else [flag_of(name), str(value)]


def choice(name: str, choices: tuple[str, ...], help: str, default: str | None = None) -> Param:
    def read(given: object) -> str:
        if str(given).lower() not in choices:
            raise InputError(f"{given!r} is not a choice", f"Use {format_list(choices, 'or')}.")
        return str(given).lower()

    return Param(name, read, "|".join(choices), help, default, choices)


def integer(given: Any) -> int:
    if isinstance(given, str):
        return parse_integer(given)
    try:
        return operator.index(given)
    except TypeError:
        raise InputError(f"{given!r} is not a whole number") from None


def positive_integer(given: Any) -> int:
    value = integer(given)
    if value < 1:
        raise InputError(f"{value} is not above 0", "Give a whole number from 1 up.")
    return value


def number(given: Any) -> float:
    try:
        value = float(given.replace("\u2212", "-") if isinstance(given, str) else given)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{given!r} is not a number", "Write it as 2.5, 1e-5 or inf.") from None
    if math.isnan(value):
        raise InputError("nan is not a number", "Write it as 2.5 or 1e-5.")
    return value


def finite_number(given: Any) -> float:
    value = number(given)
    if math.isinf(value):
        raise InputError(f"{value:g} is out of range", "Give a finite number.")
    return value


def non_negative_number(given: Any) -> float:
    value = number(given)
    if not 0 <= value < math.inf:
        raise InputError(f"{value:g} is out of range", "Give a finite number from 0 up, as 1e-5.")
    return value


def sizes(given: Any) -> PartialShape:
    if isinstance(given, str):
        return parse_sizes(given)
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return (integer(given),)
    values = tuple(None if item is None else integer(item) for item in given)
    if len(values) > MAX_RANK:
        raise InputError(f"a shape of {len(values)} axes is past the limit of {MAX_RANK}")
    return values


def integers(given: Any) -> tuple[int, ...]:
    values = sizes(given)
    if not is_known(values):
        raise InputError(f"every number in {given!r} must be known")
    return values


def float_dtype(given: Any) -> DType:
    """From a name, a NumPy dtype or a scalar type."""
    name, hint = getattr(given, "__name__", None) or str(given), "Use f16, bf16, f32 or f64."
    try:
        dtype = parse_dtype(name)
    except InputError as error:
        raise InputError(error.message, hint) from None
    if dtype not in FLOATS:
        problem = "is read, but not computed in" if dtype.is_float else "is not a float dtype"
        raise InputError(f"{dtype} {problem}", hint)
    return dtype
