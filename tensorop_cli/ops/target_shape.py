"""The shape that broadcast and reshape are given."""

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import PartialShape
from tensorop_cli.ops.op import Call, SideInput
from tensorop_cli.ops.params import Param, sizes

TO = Param("to", sizes, "SHAPE", "The new shape.")
TO_FROM = SideInput("to_from", "A 1-D integer tensor that holds the new shape.", gives="to")


def target_shape(call: Call) -> PartialShape | None:
    """None when it comes from a tensor whose length is unknown."""
    target = call.params["to"]
    if target is None:
        raise InputError("no new shape was given", "Give --to SHAPE or --to-from REF.")
    return None if target is ... else tuple(target)
