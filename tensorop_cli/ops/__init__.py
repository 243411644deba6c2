"""The ops. Each family is one folder, whose `OPS` lists its declarations."""

import copyreg
from importlib import import_module

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.ops.op import Op

FAMILIES = (
    "normalise",
    "softmax",
    "pnorm",
    "layout",
)

OPS: dict[str, Op] = {
    op.name: op for family in FAMILIES for op in import_module(f"{__name__}.{family}").OPS
}


def find_op(given: str) -> Op:
    """By the name of its command or of its function."""
    if (name := str(given).replace("_", "-")) not in OPS:
        raise InputError(f"{given!r} is not an op", f"Use {format_list(OPS, 'or')}.")
    return OPS[name]


def op_named(name: str) -> Op:
    return OPS[name]


# A batch sends its jobs to other processes, and a declaration holds closures.
copyreg.pickle(Op, lambda op: (op_named, (op.name,)))
