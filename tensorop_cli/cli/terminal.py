"""Printing: reports, records, messages and the progress bar."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import TYPE_CHECKING, TextIO

from tensorop_cli.core.progress import Progress
from tensorop_cli.core.records import as_record, fields_of

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

Report = Iterable["RenderableType"]

# Control codes, bytes of a name that are not UTF-8, and marks that reorder text.
_UNPRINTABLE = re.compile(
    "[\0-\x1f\x7f-\x9f\ud800-\udfff\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)
_NO_ARGUMENT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_WIDTH_OFF_A_TERMINAL = 10_000
_SECONDS_BEFORE_A_BAR = 0.4


def printable(text: str) -> str:
    """A name from a user or a file, with whatever would steer the terminal spelt out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_command(words: Sequence[str]) -> str:
    """A command that holds nothing unprintable, and gives a shell these very words."""
    if any(map(_NO_ARGUMENT.search, words)):
        return "no command can name it, since its name holds a NUL or is not Unicode"
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    # Every shell has printf, and only some have $'...'. But $(...) drops line breaks at its end.
    body = word.rstrip("\n")
    octal = _UNPRINTABLE.sub(
        lambda found: "".join(f"\\0{byte:03o}" for byte in os.fsencode(found[0])),
        body.replace("\\", "\\\\"),
    )
    return f'"$(printf %b {shlex.quote(octal)})"' + "$'\\n'" * (len(word) - len(body))


def print_json(result: object, stream: TextIO) -> None:
    """A `PackedList` is written an item at a time, since it may be too long to unpack whole."""
    import json

    from tensorop_cli.core.packed import PackedList

    encode = json.JSONEncoder(allow_nan=False).encode
    fields, text = result if isinstance(result, dict) else fields_of(result), "{"
    for number, (name, value) in enumerate(fields.items()):
        text += f"{', ' * bool(number)}{encode(name)}: "
        if not isinstance(value, PackedList):
            text += encode(as_record(value))
            continue
        stream.write(text + "[")
        stream.writelines(", " * bool(n) + encode(as_record(each)) for n, each in enumerate(value))
        text = "]"
    print(text + "}", file=stream, flush=True)


def print_message(label: str, message: str, hint: str | None = None) -> None:
    """Only an indented line may follow the first: any other line break is part of a name."""
    width = os.get_terminal_size(sys.stderr.fileno()).columns if sys.stderr.isatty() else 0
    lines = []
    for lead, text in [(f"{label}: ", message), *([("", hint)] if hint else [])]:
        first, *indented = map(printable, re.split(r"\n(?=  )", text))
        lines += [
            wrapped(first, width, lead, " " * len(lead)) if width else lead + first,
            *indented,
        ]
    print(bold(label, sys.stderr) + "\n".join(lines).removeprefix(label), file=sys.stderr)


def wrapped(text: str, width: int, first: str = "", later: str = "") -> str:
    """Broken only at spaces, so that flags and paths stay whole."""
    import textwrap

    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def bold(text: str, stream: TextIO) -> str:
    return f"\x1b[1m{text}\x1b[0m" if _takes_styles(stream) else text


def print_report(report: Report, stream: TextIO) -> None:
    """A plain string is printed as it is, without Rich's cost: pass names through `printable`."""
    console = None
    for part in report:
        if not isinstance(part, str):
            console = console or console_for(stream)
            with console.capture() as capture:
                console.print(part)
            part = "\n".join(line.rstrip() for line in capture.get().splitlines())
        encoding = stream.encoding or "utf-8"
        stream.write(part.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def console_for(stream: TextIO) -> "Console":
    """Off a terminal, lines are never wrapped, so that grep finds them whole."""
    from rich.console import Console

    return Console(
        file=stream,
        width=None if stream.isatty() else _WIDTH_OFF_A_TERMINAL,
        color_system="auto" if _takes_styles(stream) else None,
        markup=False,
        emoji=False,
        highlight=False,
    )


@contextmanager
def progress_bar(title: str, hidden: bool = False) -> Iterator[Progress | None]:
    """The bar appears only once the work has proved long, and goes when it ends."""
    if hidden or not _takes_styles(sys.stderr):
        yield None
        return
    due = monotonic() + _SECONDS_BEFORE_A_BAR
    show: Progress | None = None

    def progress(done: int, total: int) -> None:
        nonlocal show
        if show is None and monotonic() >= due:
            show = _start_bar(title, stack)
        if show is not None:
            show(done, total)

    with ExitStack() as stack:
        yield progress


def _takes_styles(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _start_bar(title: str, stack: ExitStack) -> Progress:
    from rich.progress import Progress as Bar

    # Standard output may carry a tensor, so Rich must leave it alone.
    bar = Bar(console=console_for(sys.stderr), transient=True, redirect_stdout=False)
    task = stack.enter_context(bar).add_task(title)
    return lambda done, total: bar.update(task, completed=done, total=total)
