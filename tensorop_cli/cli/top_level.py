"""`tensorop` with no command: help, the version, shell completion and misspelt commands."""

from collections.abc import Sequence

from typer import TyperException
from typer.core import TyperGroup, TyperOption
from typer.main import get_install_completion_arguments

from tensorop_cli.cli.help import help_text
from tensorop_cli.cli.parsing import usage_error
from tensorop_cli.cli.registry import NAMES, load_command
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.version import VERSION
from tensorop_cli.ops import all_ops

_REFERENCES = [
    ("x.npy", "A file's one tensor; - is NPY on standard input or output."),
    ("acts.h5:block3/x", "A key in a container, such as HDF5, NPZ or .pt."),
    ("x.npy@bf16", "The stored bytes are this dtype."),
    ("dump.bin@f16:32,768", "Raw little-endian values of this dtype and shape."),
    ("'acts.h5:x[0,:,::2]'", "A NumPy slice."),
    ("'f32[8,?,768]'", "A layout with no data; ? is an unknown size."),
    ("'f32[3,2]:(1,3)+6'", "The same with strides and an offset, in elements."),
]


def run_top_level(argv: Sequence[str]) -> int:
    group = TyperGroup(
        name="tensorop",
        commands=[load_command(name).parser for name in dict.fromkeys((*all_ops(), *NAMES))],
        params=[
            TyperOption(param_decls=["--version"], is_flag=True, help="Show the version."),
            *get_install_completion_arguments(),
        ],
        help="Exact ops on tensor files, and why a kernel's results are wrong.\n"
        "tensorop COMMAND --help shows a command's flags.",
        epilog=load_command(NAMES[0]).parser.epilog,
        add_help_option=False,
        invoke_without_command=True,
    )
    # Printed here, since Typer would turn a closed pipe into exit code 1.
    if "--version" in argv:
        print(f"tensorop {VERSION}")
        return 0
    asked = "--help" in argv or "-h" in argv
    if not asked:
        try:
            # This ends the process if a shell wants completions, or their script was asked for.
            group.main(argv, "tensorop", standalone_mode=False)
        except TyperException as error:
            raise usage_error(error, "tensorop") from None
        if argv:
            raise InputError("the command must come first", "See tensorop --help.")
    print(help_text(group, {"Naming a tensor": _REFERENCES}))
    return 0 if asked else InputError.exit_code
