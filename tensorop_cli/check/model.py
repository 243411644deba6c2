"""A model says what an output should hold, and how far a sound kernel may be from that."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np

from tensorop_cli.check.float8 import last_rounding, lost_by_rounding
from tensorop_cli.check.lazy import computed
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.tensors.tensor import HostArray

Reach = Literal["element", "row", "channel"]
"""What each value of an output belongs to. A channel's value sums terms from many rows."""


class Expected(NamedTuple):
    """For a channel's terms, the bounds are of independent errors, which add in quadrature."""

    value: HostArray
    bound: HostArray
    shared: tuple[HostArray, ...] = ()
    """Errors in a channel's terms that go the same way throughout a row."""


class Gather(NamedTuple):
    """One pass along rows: what to take from each tile, and how to merge each thing taken.

    Tiles are (rows, width), and are merged from left to right. With no `merges`, they are added.
    """

    take: Callable[[Arrays], tuple[Any, ...]]
    merges: Sequence[Callable[[Any, Any], Any]] = ()


_Found = TypeVar("_Found")
Measuring = Generator[Gather, tuple[Any, ...], _Found]
"""Yields each pass that it needs, and is sent what that pass found of the whole rows."""

EXTREMES = Gather(
    lambda tile: (tile["x"].min(axis=1, keepdims=True), tile["x"].max(axis=1, keepdims=True)),
    (np.minimum, np.maximum),
)


def safe_scale(low: HostArray, high: HostArray) -> HostArray:
    """For rows with these extremes, a power of two under which no square overflows or vanishes."""
    scale: HostArray = np.ldexp(1.0, -np.clip(np.frexp(np.maximum(high, -low))[1], -900, 1000))
    return scale


def measured(measuring: Measuring[_Found], arrays: Arrays) -> _Found:
    """For whole rows that are in memory."""
    try:
        gather = next(measuring)
        while True:
            gather = measuring.send(gather.take(arrays))
    except StopIteration as finished:
        found: _Found = finished.value
        return found


@dataclass(frozen=True, kw_only=True)
class Model:
    """Of one output. The operand `slack`, if any, bounds how far the kernel's x is from ours."""

    arithmetic: Arithmetic
    data: ClassVar[tuple[str, ...]] = ("x",)
    """The operands that have the shape of x."""
    scaled_by: ClassVar[str] = ""
    """The operand, if any, that is each channel's factor."""
    added_last: ClassVar[str] = ""
    """The operand, if any, that is added after all else."""
    summed_like: ClassVar[str] = ""
    """The operand whose shape a channel's output has."""
    undefined: ClassVar[str] = ""
    """Where 0 passes for NaN, in words. `expect` gives a NaN with an infinite bound there."""

    @property
    def reach(self) -> Reach:
        return "element"

    @property
    def when_empty(self) -> float:
        """The output's value where there are no elements."""
        return 0.0

    @property
    def needs_whole_rows(self) -> bool:
        """Whether guesses at a fault cannot be tried on a part of each row."""
        return False

    @property
    def allows_half_sums(self) -> bool:
        """Whether the bound is so loose that a pass deserves a warning."""
        return False

    def effective(self, arrays: Arrays) -> Arrays:
        """The operands of some rows as the formulas take them, from those that are stored."""
        return arrays

    def effective_side(self, name: str, stored: HostArray) -> HostArray:
        """Likewise, for all of one operand that has a value for each channel."""
        return stored

    def variant(self, inputs_as: DType | None) -> "ModelVariant | None":
        """Another definition that a sound kernel may follow."""
        return None

    def measure(self, width: int, operands: Collection[str]) -> Measuring[Any]:
        """Returns a named tuple of what must be known of whole rows: arrays of shape (rows, 1)."""
        yield from ()

    def expect(self, arrays: Arrays, measures: Any) -> Expected:
        raise NotImplementedError

    def earned_bound(
        self, arrays: Arrays, measures: Any, got: HostArray, lost: HostArray
    ) -> HostArray | None:
        """A limit on the bound in each row of a dump, or None. Not asked of a channel's output.

        A wide bound allows for an error that a whole row shares, such as that of its mean. A row
        that is wrong in some other way gets no such allowance. `lost` is the error of a last
        rounding to float8.
        """
        return None

    def expect_of(
        self, arrays: Arrays, measures: Any, got: HostArray | None, dtype: DType | None
    ) -> Expected:
        """As `expect`, with the bound that these values are held to."""
        expected = self.expect(arrays, measures)
        if got is None:
            return expected
        lost = lost_by_rounding(got, dtype)
        if (limit := self.earned_bound(arrays, measures, got, lost)) is None:
            return expected
        got, want, bound = computed(got, *expected[:2])
        # A row that fails anyway keeps its bound, which a diagnosis needs.
        allowed = bound + lost + last_rounding(np.abs(want) + bound, dtype)
        fails = np.isfinite(got) & (np.abs(got - want) > allowed)
        limit = np.where(fails.any(axis=1, keepdims=True), np.inf, limit)
        return expected._replace(bound=np.minimum(bound, limit))

    def with_operand(self, arrays: Arrays, name: str, values: HostArray) -> Arrays:
        """The arrays of a kernel that read these values for one operand."""
        return arrays | {name: values}

    def summed(self, total: HostArray, error: HostArray) -> Expected:
        """A channel's value, from the sum of its terms and the error of those."""
        raise NotImplementedError

    def row_scores(self, measures: Any) -> tuple[HostArray, ...]:
        """Each is highest in the row where some fault would show best."""
        return ()

    def ill_conditioned(self, measures: Any) -> int:
        """How many of the rows have so wide a bound that it checks little."""
        return 0

    def held_to(self, dtype: DType) -> Self:
        return replace(self, arithmetic=Arithmetic(dtype))


class ModelVariant(NamedTuple):
    model: Model
    field: str
    """Of the verdict's record, which holds one of `readings`."""
    readings: tuple[tuple[str, str], ...]
    """A word and a sentence each: for the op's own definition, for this one, and for a tie."""


@dataclass(frozen=True, kw_only=True)
class Unchanged(Model):
    """The right values are those of x, which only a narrower dtype may round."""

    arithmetic: Arithmetic = Arithmetic(FLOAT64)  # noqa: RUF009
    rounds: bool = False

    def expect(self, arrays: Arrays, measures: None) -> Expected:
        want, bound = arrays["x"], arrays.get("slack", np.zeros((1, 1)))
        if self.rounds:
            bits = self.arithmetic.dtype.bits
            bound = bound + np.abs(want * bits.roundoff) + bits.smallest
        return Expected(want, bound)

    def held_to(self, dtype: DType) -> Self:
        return replace(self, arithmetic=Arithmetic(dtype), rounds=True)
