"""For a job that takes any op, and so may be given the parameters of another."""

from collections.abc import Mapping
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.ops import OPS, find_op
from tensorop_cli.ops.op import Op
from tensorop_cli.reference.params import PRECISION

OP_PARAMS = {p.name: p for op in reversed(OPS.values()) for p in op.params if p is not PRECISION}


def op_of(given: Mapping[str, Any]) -> Op:
    op = find_op(given["op"])
    own = {param.name for param in op.params}
    for name, param in OP_PARAMS.items():
        if given.get(name) is not None and name not in own:
            raise InputError(f"{op.name} has no {param.flag}", f"See tensorop {op.name} --help.")
    return op
