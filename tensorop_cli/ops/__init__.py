"""The ops. Each family is one folder, whose `OPS` lists its declarations."""

import copyreg
from functools import cache
from importlib import import_module
from typing import Any

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.text import format_list
from tensorop_cli.ops.formulas import Formula
from tensorop_cli.ops.op import Op

FAMILIES = {
    "normalise": "Normalisations",
    "softmax": "Softmax and p-norms",
    "pnorm": "Softmax and p-norms",
    "transformer": "Attention, matrices, activations and losses",
    "layout": "Layouts",
}
"""With their headings in the help."""
ENTRY_POINTS = "tensorop.ops"
"""The group in which another package names a sequence of its own ops."""

OPS: dict[str, Op] = {
    op.name: op._replace(group=group)
    for family, group in FAMILIES.items()
    for op in import_module(f"{__name__}.{family}").OPS
}


@cache
def all_ops() -> dict[str, Op]:
    """Adds other packages' ops to `OPS`. Finding them is slow, so it waits until one is needed."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            added = {op.name: op for op in entry.load()}
        except Exception as error:
            raise MachineError(f"the ops of {entry.value} do not load: {error}") from error
        if taken := [name for name in added if OPS.get(name, added[name]) is not added[name]]:
            raise MachineError(f"{entry.value} has an op named {taken[0]}, which is taken")
        OPS.update(added)
    return OPS


def is_op(name: str) -> bool:
    return name in OPS or name in all_ops()


def find_op(given: str) -> Op:
    """By the name of its command or of its function."""
    if not is_op(name := str(given).replace("_", "-")):
        raise InputError(f"{given!r} is not an op", f"Use {format_list(OPS, 'or')}.")
    return OPS[name]


def _formula_of(name: str) -> Any:
    return find_op(name).formula


# Jobs and tiles are sent to other processes, and a declaration holds closures.
copyreg.pickle(
    Formula, lambda own: (_formula_of, (next(n for n, op in OPS.items() if op.formula is own),))
)
copyreg.pickle(Op, lambda op: (find_op, (op.name,)))
