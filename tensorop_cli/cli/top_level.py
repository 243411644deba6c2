"""`tensorop` with no command: help, the version, shell completion and misspelt commands."""

from collections.abc import Sequence

from typer import Exit, TyperException
from typer.core import TyperGroup, TyperOption
from typer.main import get_install_completion_arguments

from tensorop_cli.cli.command import usage_error
from tensorop_cli.cli.commands import NAMES, load_command
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.version import VERSION


def run_top_level(argv: Sequence[str]) -> int:
    version = TyperOption(
        param_decls=["--version"], is_flag=True, callback=_print_version, help="Show the version."
    )
    group = TyperGroup(
        name="tensorop",
        commands=[load_command(name).parser for name in NAMES],
        params=[version, *get_install_completion_arguments()],
        help="Exact normalisations, p-norms and layout ops on tensor files.",
        epilog="Example: tensorop layernorm x.npy --weight w.npy --bias b.npy -o y.npy",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    try:
        code: int | None = group.main(argv or ["--help"], "tensorop", standalone_mode=False)
    except TyperException as error:
        raise usage_error(error, "tensorop") from None
    if code is None:
        raise InputError("the command must come first", "See tensorop --help.")
    return code if argv else InputError.exit_code


def _print_version(_context: object, _option: object, asked: bool) -> None:
    if asked:
        print(f"tensorop {VERSION}")
        raise Exit
