"""Keywords in place of flags: in what a function takes, and in what its errors say."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from tensorop_cli.core.errors import TensorOpError
from tensorop_cli.engine.settings import SETTINGS
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import LIKE, OUT_DTYPE

_PARAMS = (LIKE, OUT_DTYPE, *SETTINGS, *(param for op in OPS.values() for param in op.params))
_CHOICES = "|".join({choice for param in _PARAMS for choice in param.choices})
_NUMBER = r"-?(?:inf\b|\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
# A flag within quotes is the caller's own text.
_FLAG = re.compile(
    rf"(?<![\w'\"-])--(?P<off>no-)?(?P<name>[a-z]+(?:-[a-z]+)*)"
    rf"(?: (?:(?P<choice>{_CHOICES})\b|(?P<list>{_NUMBER}(?:,{_NUMBER})+)"
    rf"|(?P<value>{_NUMBER}|\([^()]*\))))?"
)
_FILE_SLICE = re.compile(r"'x\.npy(\[.*?\])'")


def refuse_unknown(function: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        meant = get_close_matches(unknown[0], known, 1)
        advice = f". Did you mean {meant[0]!r}?" if meant else ""
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}{advice}")


def in_keywords(text: str) -> str:
    """`--like torch` becomes `like='torch'`, and `--out-dtype` becomes `out_dtype`."""

    def keyword(flag: re.Match[str]) -> str:
        name = flag["name"].replace("-", "_")
        if flag["off"]:
            return f"{name}=False"
        if flag["choice"]:
            return f"{name}={flag['choice']!r}"
        value = f"({flag['list']})" if flag["list"] else flag["value"]
        return f"{name}={value}" if value else name

    return _FILE_SLICE.sub(r"x\1", _FLAG.sub(keyword, text))


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    try:
        yield
    except TensorOpError as error:
        # An example is a command line, which is of no use in Python.
        hint = error.hint if error.hint and not error.hint.startswith("For example: ") else None
        error.message, error.hint = in_keywords(error.message), hint and in_keywords(hint)
        error.args = error.message, error.hint
        raise
