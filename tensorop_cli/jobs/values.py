"""Refusing side inputs for their values, which inference does not read."""

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import whole_box
from tensorop_cli.core.params import flag_of
from tensorop_cli.core.text import format_index
from tensorop_cli.engine.plan import boxes, leading_tile
from tensorop_cli.jobs.job import with_values
from tensorop_cli.store.reader import Input

_VALUES_AT_ONCE = 1 << 16


def refuse_negative(name: str, source: Input) -> None:
    tensor = with_values(source)
    shape = tensor.layout.shape
    for box in boxes(whole_box(shape), leading_tile(shape, _VALUES_AT_ONCE)):
        values = numbers(tensor.tile(box))
        if len(found := np.argwhere(values < 0)):
            index = [int(start + at) for (start, _), at in zip(box, found[0], strict=True)]
            raise InputError(
                f"{flag_of(name)} holds {values[tuple(found[0])]:g} at {format_index(index)}, "
                "and cannot be negative",
                f"See that {source.ref} is the right tensor, read as the right dtype.",
            )
