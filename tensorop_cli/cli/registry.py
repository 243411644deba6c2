"""Every command by name, loaded when it is asked for."""

from functools import cache
from importlib import import_module

from tensorop_cli.cli.commands.ops import CHAIN, op_command
from tensorop_cli.cli.parsing import Command
from tensorop_cli.ops import OPS, is_op

TOOLS = ("inspect", "compare", "check", "probe", "verify", "audit", "capture", "batch", "backends")
"""Each is the `COMMAND` of the module of its name."""

NAMES = (*OPS, "chain", *TOOLS)
"""Without other packages' ops."""


def is_command(name: str) -> bool:
    return name in NAMES or (not name.startswith("-") and is_op(name))


@cache
def load_command(name: str) -> Command:
    if name in OPS:
        return op_command(OPS[name])
    if name == "chain":
        return CHAIN
    command: Command = import_module(f"tensorop_cli.cli.commands.{name}").COMMAND
    return command
