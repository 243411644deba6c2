"""A batch file's lines, and the words of each as a shell would split them."""

import io
import os
import re
import select
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

from tensorop_cli.core.errors import InputError

MAX_LINE = 1 << 20

_BYTE_ORDER_MARK = os.fsdecode("\ufeff".encode())
_PLAIN = re.compile(r"[\w \t.,:/=@+\[\]-]*")
_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
# As in a shell, # starts a comment only at the start of a word.
_BEFORE_A_COMMENT = re.compile(rf"""(?:{_QUOTED}|\\.#?|[^'"\\#]|(?<=\S)#)*+(?=#)""")
_SHELL_SYNTAX = re.compile(r"(?<!\\)(?:[|;&<>`]+|\$[({\w]\w*)")


class Line(NamedTuple):
    number: int
    text: str


class BatchFile(ExitStack):
    """`-` is standard input. A pipe is read as its lines come, and only once."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.name = "standard input" if path == "-" else path
        if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("nothing is piped to standard input", "Pipe the lines in.")
        try:
            stream = sys.stdin.buffer if path == "-" else self.enter_context(open(path, "rb"))  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        self._stream = cast(io.BufferedIOBase, stream)
        self._start = stream.tell() if stream.seekable() else None

    @property
    def is_pipe(self) -> bool:
        return self._start is None

    def spool(self) -> None:
        """Wait for all of a pipe, so that it can be read more than once."""
        import shutil
        import tempfile

        if self.is_pipe:
            copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self._stream, copy)
            self._stream, self._start = copy, 0

    def lines(self, meanwhile: Callable[[], bool] = lambda: False) -> Iterator[Line]:
        """While a pipe is empty, `meanwhile` is called until it has nothing left to do."""
        if self._start is not None:
            self._stream.seek(self._start)
        raw = _Patient(self._stream, meanwhile if self.is_pipe else None)
        # As arguments are decoded, so that a name keeps its bytes in any locale.
        encoding = sys.getfilesystemencoding()
        file = io.TextIOWrapper(io.BufferedReader(raw), encoding, "surrogateescape")
        first, text = 0, ""
        for number, part in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if "\0" in part:
                raise InputError(
                    f"{self.name} is not UTF-8 text: line {number} holds a NUL byte",
                    "If it is UTF-16, as PowerShell's > writes, save it as UTF-8.",
                )
            # Files that were joined with cat have a byte-order mark each.
            first, text = (
                first or number,
                text + part.removeprefix(_BYTE_ORDER_MARK).removesuffix("\n"),
            )
            if len(text) > MAX_LINE:
                raise InputError(f"line {first} is past the limit of {MAX_LINE:,} characters")
            if "#" in text and (command := _BEFORE_A_COMMENT.match(text)):
                text = command[0]
            elif (len(text) - len(text.rstrip("\\"))) % 2:
                text = text[:-1]
                continue
            if text.strip():
                yield Line(first, text.strip())
            first, text = 0, ""
        if text.strip():
            yield Line(first, text.strip())


def split_words(text: str) -> list[str]:
    """Without a leading `tensorop`. What only a shell could carry out is refused."""
    words = text.split() if _PLAIN.fullmatch(text) else _split_with_care(text)
    return words[1:] if words[0] == "tensorop" else words


def _split_with_care(text: str) -> list[str]:
    bare = re.sub(rf"\\['\"\\]|{_QUOTED}", "''", text)
    if found := re.search(r"[\x01-\x08\x0b-\x1f\x7f]", bare):
        raise InputError(
            f"the line holds the control code {ascii(found[0])[1:-1]}",
            "If the list is the output of a command, turn off its colours.",
        )
    if found := _SHELL_SYNTAX.search(bare):
        raise InputError(
            f"{found[0]} needs a shell, and none runs a batch",
            "Put one command on a line, with its values spelt out. Quote a name that holds it.",
        )
    if re.search(r"\\\w", bare):
        raise InputError(
            "a backslash stands before a letter or digit",
            "Separate folders with /. Quote a name that holds a backslash.",
        )
    if found := re.search(r"(?<!\S)[\u2018\u201c\u2013\u2014]|[^\S \t]", bare):
        raise InputError(
            f"the line holds {ascii(found[0])[1:-1]}, a word processor's quote, dash or space",
            "Type it again as plain text. Quote a name that holds it.",
        )
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(str(error).lower(), "Pair its quotes.") from None


class _Patient(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase, meanwhile: Callable[[], bool] | None) -> None:
        self._stream, self._meanwhile = stream, meanwhile

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._meanwhile and not select.select([self._stream], [], [], 0)[0]:
            if not self._meanwhile():
                break
        data = self._stream.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)
