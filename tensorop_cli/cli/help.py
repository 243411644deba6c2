"""The text of `--help`, drawn from a parser's declarations."""

import shutil
import sys
from collections.abc import Iterator, Mapping

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from tensorop_cli.cli.terminal import bold, wrapped

_WIDEST_PAGE = 100
_NARROWEST_PAGE = 50
_TERM_WIDTH = 24

Sections = Mapping[str, list[tuple[str, str]]]
"""Under each heading, terms and what they mean."""


def help_text(parser: TyperCommand | TyperGroup, more: Sections | None = None) -> str:
    sections: dict[str, list[tuple[str, str]]] = {}
    if isinstance(parser, TyperGroup):
        usage = "tensorop COMMAND [ARGUMENTS] [OPTIONS]"
        for name, command in parser.commands.items():
            assert isinstance(command, TyperCommand)
            summary = (command.help or "").partition("\n")[0]
            sections.setdefault(str(command.rich_help_panel), []).append((name, summary))
    else:
        arguments = [each for each in parser.params if isinstance(each, TyperArgument)]
        rows = [(each.human_readable_name, each.help or "") for each in arguments]
        usage = " ".join([f"tensorop {parser.name}", *(name for name, _ in rows), "[OPTIONS]"])
        sections["Arguments"] = rows
    sections |= more or {}
    for each in parser.params:
        if isinstance(each, TyperOption) and not each.hidden:
            row = _spelling(each), each.help or ""
            sections.setdefault(each.rich_help_panel or "Options", []).append(row)
    sections.get("Options", [*sections.values()][-1]).append(("-h, --help", "Show this help."))
    return "\n".join(_page(usage, parser.help or "", sections, parser.epilog or ""))


def _page(usage: str, summary: str, sections: Sections, example: str) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST_PAGE), _WIDEST_PAGE)
    yield f"{bold('Usage:', sys.stdout)} {usage}"
    yield ""
    yield from (wrapped(line, width) for line in summary.split("\n"))
    for heading, rows in sections.items():
        if rows:
            yield ""
            yield bold(f"{heading}:", sys.stdout)
            yield from _definitions(rows, width)
    # Never wrapped, so that it can be pasted.
    yield ""
    yield bold("Example:", sys.stdout)
    yield f"  {example}"


def _definitions(rows: list[tuple[str, str]], width: int) -> Iterator[str]:
    column = max((len(term) for term, _ in rows if len(term) <= _TERM_WIDTH), default=0)
    indent = " " * (column + 4)
    for term, meaning in rows:
        first = f"  {term:<{column}}  "
        if len(term) > column:
            yield first.rstrip()
            first = indent
        # A default stays on the line of its label.
        glued = meaning.replace("Default: ", "Default:\xa0")
        yield wrapped(glued, width, first, indent).replace("\xa0", " ")


def _spelling(option: TyperOption) -> str:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    return names if option.is_flag else f"{names} {option.metavar}"
