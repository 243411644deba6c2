"""Reading the values of side inputs, a part at a time, before any work is done."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Box, whole_box
from tensorop_cli.core.params import flag_of
from tensorop_cli.core.text import format_index
from tensorop_cli.engine.plan import boxes, leading_tile
from tensorop_cli.tensors.tensor import HostArray, Tensor

_VALUES_AT_ONCE = 1 << 16
_Test = Callable[[HostArray], Any]


class Survey(NamedTuple):
    tensors: Mapping[str, Tensor]

    def refuse(self, name: str, is_bad: _Test, complaint: str, hint: str) -> None:
        for box, values in self._parts(name):
            if len(found := np.argwhere(is_bad(values))):
                index = [int(start + at) for (start, _), at in zip(box, found[0], strict=True)]
                value = values[tuple(found[0])]
                shown = f"{value:g}" if values.dtype.kind == "f" else value
                raise InputError(
                    f"{flag_of(name)} holds {shown} at {format_index(index)}, and {complaint}", hint
                )

    def number_of(self, name: str, counts: _Test) -> int:
        return sum(int(np.sum(counts(values))) for _, values in self._parts(name))

    def _parts(self, name: str) -> Iterator[tuple[Box, HostArray]]:
        shape = self.tensors[name].layout.shape
        for box in boxes(whole_box(shape), leading_tile(shape, _VALUES_AT_ONCE)):
            yield box, numbers(self.tensors[name].tile(box))
