"""A model says what an output should hold, and how far a sound kernel may be from that."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tensorop_cli.analysis.precision import PRECISIONS
from tensorop_cli.analysis.rows import Arrays
from tensorop_cli.core.dtypes import DType
from tensorop_cli.store.tensor import HostArray

Parts = Callable[[], Iterable[Arrays]]
"""The tiles of some whole rows, from left to right, as often as they are asked for."""

Reach = Literal["element", "row", "channel"]
"""What each value of an output belongs to. A channel's value sums terms from many rows."""


class Expected(NamedTuple):
    """For a channel's terms, the bounds are of independent errors, which add in quadrature."""

    value: HostArray
    bound: HostArray
    shared: tuple[HostArray, ...] = ()
    """Errors in a channel's terms that go the same way throughout a row."""


class Model(Protocol):
    @property
    def reach(self) -> Reach: ...

    def measure(self, parts: Parts) -> Any:
        """A named tuple of what must be known of whole rows: arrays of shape (rows, 1)."""

    def expect(self, arrays: Arrays, measures: Any) -> Expected: ...

    def telling(self, measures: Any) -> tuple[HostArray, ...]:
        """Scores of the rows, each highest where some fault would show best."""


class Given(NamedTuple):
    """The values are the operand `want`. The operand `slack`, if any, is their bound."""

    rounded_to: DType | None = None

    @property
    def reach(self) -> Reach:
        return "element"

    def measure(self, parts: Parts) -> None:
        return None

    def expect(self, arrays: Arrays, measures: None) -> Expected:
        want, bound = arrays["want"], arrays.get("slack", np.zeros((1, 1)))
        if self.rounded_to:
            precision = PRECISIONS[self.rounded_to]
            bound = bound + np.abs(want * precision.roundoff) + precision.smallest
        return Expected(want, bound)

    def telling(self, measures: None) -> tuple[HostArray, ...]:
        return ()


def held(arrays: Arrays) -> Parts:
    """Whole rows that are already in memory."""
    return lambda: [arrays]


def extremes(parts: Parts) -> tuple[int, HostArray, HostArray]:
    """The rows' width, and the least and greatest x of each."""
    width, low, high = 0, np.array(np.inf), np.array(-np.inf)
    for part in parts():
        width += part["x"].shape[1]
        low = np.minimum(low, part["x"].min(axis=1, keepdims=True))
        high = np.maximum(high, part["x"].max(axis=1, keepdims=True))
    return width, low, high
