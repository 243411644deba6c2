"""What a command is: flags to parse, and a run that gives a result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from typer import TyperException
from typer.core import TyperArgument, TyperCommand, TyperOption

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param
from tensorop_cli.core.progress import Progress
from tensorop_cli.jobs.result import Result

Given = dict[str, Any]
"""Flags and arguments by name, as text. A flag that was left out is None."""


# Standard input with a dtype, key or slice looks like a flag. No real argument holds a NUL.
_STDIN_REFERENCES = ("-@", "-[", "-:")
_NOT_A_FLAG = "\0"


class Command(NamedTuple):
    """Its module imports NumPy and Rich late, since help and start-up load it too."""

    parser: TyperCommand
    run: Callable[[Given, Progress | None], Result[Any]]


class _Parser(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        from tensorop_cli.cli.help import help_text

        return help_text(self)


def make_parser(
    name: str,
    summary: str,
    example: str,
    params: Sequence[TyperArgument | TyperOption],
    panel: str = "Tools",
) -> TyperCommand:
    return _Parser(
        name,
        params=list(params),
        help=summary,
        epilog=f"tensorop {name} {example}",
        rich_help_panel=panel,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def parse(parser: TyperCommand, words: Sequence[str]) -> Given:
    hidden = [_NOT_A_FLAG + w if w.startswith(_STDIN_REFERENCES) else w for w in words]
    try:
        given = parser.make_context(f"tensorop {parser.name}", hidden).params
    except TyperException as error:
        raise usage_error(error, f"tensorop {parser.name}", parser.epilog) from None
    for each in parser.params:
        # The last would win, where the user may mean them all.
        if each.metavar == "AXES" and [w.partition("=")[0] for w in words].count(each.opts[0]) > 1:
            raise InputError(f"{each.opts[0]} is given twice", "List the axes in one, as in 0,2.")
    return {name: _revealed(value) for name, value in given.items()}


def split_pairs(name: str, form: str, texts: Sequence[str] | None) -> dict[str, str]:
    """The repeats of a flag whose `form` is as NAME=REF."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        left, _, right = text.partition("=")
        if not (left and right):
            raise InputError(f"{name}: {text!r} is not {form}")
        if pairs.setdefault(left, right) != right:
            raise InputError(f"{name} gives {left} twice")
    return pairs


def usage_error(error: TyperException, command: str, example: str | None = None) -> InputError:
    message = error.format_message().replace(_NOT_A_FLAG, "")
    hint = f"See {command} --help." + (f" For example: {example}" if example else "")
    return InputError(message[:1].lower() + message[1:], hint)


def argument(name: str, metavar: str, help: str, many: bool = False) -> TyperArgument:
    return TyperArgument(
        param_decls=[name], metavar=metavar, help=help, required=True, nargs=-1 if many else 1
    )


def flag(
    spelling: str, metavar: str, help: str, panel: str | None = None, many: bool = False
) -> TyperOption:
    """`spelling` is as in `-o --output`."""
    return TyperOption(
        param_decls=spelling.split(),
        metavar=metavar,
        help=help,
        multiple=many,
        rich_help_panel=panel,
    )


def switch(spelling: str, help: str, panel: str | None = None) -> TyperOption:
    return TyperOption(param_decls=spelling.split(), is_flag=True, help=help, rich_help_panel=panel)


def option(param: Param, panel: str | None = None) -> TyperOption:
    """The flag of a declared parameter. `param.value` reads its text."""
    if not param.metavar:
        return switch(f"{param.flag}/--no-{param.flag[2:]}", param.help, panel)
    default = "" if param.default in (None, "") else f" Default: {param.default}."
    return TyperOption(
        param_decls=[param.flag],
        metavar=param.metavar,
        help=param.help + default,
        autocompletion=(lambda *_: list(param.choices)) if param.choices else None,
        rich_help_panel=panel,
    )


def report_switches(panel: str | None = None) -> list[TyperOption]:
    return [
        switch("--json", "Print one JSON record in place of the report.", panel),
        switch("-q --quiet", "Print no report.", panel),
    ]


def strict_switch(panel: str | None = None) -> TyperOption:
    return switch("--strict", "Exit 1 for any warning or note, or a tensor at risk.", panel)


def _revealed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_revealed, value))
    return value.removeprefix(_NOT_A_FLAG) if isinstance(value, str) else value
