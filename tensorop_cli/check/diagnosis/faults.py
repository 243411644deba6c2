"""What an op family tells `--check` and `probe`: its models, and its kernels' faults."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import Alternative, other_axes
from tensorop_cli.check.model import Expected, Model
from tensorop_cli.check.probe_values import Aim, SideValues
from tensorop_cli.check.regression import Estimate, Term, Terms
from tensorop_cli.check.results import Cause, Stage
from tensorop_cli.check.rows import Arrays, Rows
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.tensors.tensor import HostArray

TIE = 1.08
"""Two guesses whose misfits are within this factor fit equally well."""

Guesses = Iterator[tuple[Cause, Expected]]
"""Each cause with what it predicts of a sample."""
Guesser = Callable[[Sample], Guesses]


class Fit(NamedTuple):
    """A cause that fits the dump. `misfit` is the root mean square error, in bounds."""

    misfit: float
    cause: Cause

    @property
    def score(self) -> float:
        return self.misfit * self.cause.freedom


class Change(NamedTuple):
    """A kernel that works on other values. A second fault may be found on top of it."""

    cause: Cause
    apply: Callable[[Sample], Sample | None]


class Fault(NamedTuple):
    """One that a kernel can have, and each way to look for it."""

    id: str
    stage: Stage
    fixed: tuple[Guesser, ...] = ()
    """Formulas with nothing to fit."""
    fitted: tuple[Guesser, ...] = ()
    """Guesses that fit a number. Rounding errors could fit one too, so they need larger errors."""
    changes: Callable[[Sample], Iterator[Change]] | None = None
    alternatives: Callable[[Case], Iterator[Alternative]] | None = None
    usual: Guesser | None = None
    """Its first guess is the fault's usual form. If that passes, the input hides the fault."""
    aims: tuple[Aim, ...] = ()
    """The probes that show it."""


def changing(id: str, stage: Stage, changes: Callable[[Sample], Iterator[Change]]) -> Fault:
    """A fault whose first change is its usual form."""

    def usual(sample: Sample) -> Guesses:
        for cause, apply in changes(sample):
            if changed := apply(sample):
                yield cause, changed.right

    return Fault(id, stage, changes=changes, usual=usual)


def with_arrays(cause: Cause, changes: Callable[[Arrays], Arrays]) -> Change:
    return Change(cause, lambda sample: sample.reading(sample.arrays | changes(sample.arrays)))


def formula(id: str, stage: Stage, guesser: Guesser, **more: Any) -> Fault:
    """A fault whose first guess is its usual form."""
    return Fault(id, stage, (guesser,), usual=guesser, **more)


def wrong_axis(stage: Stage, flags_for: Callable[[Shape], str | None]) -> Fault:
    return Fault("wrong-axis", stage, alternatives=partial(other_axes, flags_for=flags_for))


class RecoveredSum(NamedTuple):
    """A sum along each row: what it should be, and what the dump shows that it was."""

    name: str
    terms: HostArray
    total: HostArray
    """Of the whole row, of which the terms may be only a part."""
    allowed: HostArray
    """How far from the total a sound kernel's may be."""
    recover: Callable[[], Estimate]
    padding_terms: Mapping[str, HostArray | float] = {}
    """What a zero past the row's end may add to it, in words and in value. The usual is first."""

    @property
    def found(self) -> Estimate:
        return self.recover()


class Sums(NamedTuple):
    """All the sums behind one stage. `rebuild` gives the output of a kernel that had others."""

    stage: Stage
    sums: Sequence[RecoveredSum]
    rebuild: Callable[[list[HostArray]], Expected]
    are_means: bool = True
    """Whether the kernel divides them by the row's length."""
    are_added: bool = True
    """Whether the kernel adds these very terms, as it does not for statistics that it is given."""
    may_be_padded: bool = False


class Quantity(NamedTuple):
    """What may have overflowed in each row: a sum or, with a `centre`, one element's power."""

    size: HostArray
    name: str
    centre: HostArray | float | None = None


class Order(NamedTuple):
    """A sound order of roundings, and the range that float32 arithmetic leaves its results."""

    name: str
    low: HostArray
    high: HostArray


class OpCheck:
    """For one inferred call of an op that computes."""

    channel_axis: int | None = None
    """Of x, for an op that groups channels."""
    probe_sides: Mapping[str, SideValues] = {}
    probe_params: Mapping[str, object] = {}
    """Those that make the op treat a probe of another size as it treats this x."""

    def model(self, output: str, dtype: DType) -> Model:
        raise NotImplementedError

    def faults(self, subject: Subject) -> list[Fault]:
        """Only those that apply to this output and these inputs."""
        return []

    def row_terms(self, sample: Sample) -> Terms | None:
        """The parts of an element that each row weighs by numbers of its own."""
        return Terms("statistics", [Term("scale", sample.right.value)])

    def column_terms(self, sample: Sample) -> Terms | None:
        """The parts that are weighed by side inputs, each named for its input."""
        return None

    def sums(self, sample: Sample) -> Iterator[Sums]:
        """The sums behind each row, once for each way that kernels take them, the usual first."""
        yield from ()

    def may_overflow(self, sample: Sample) -> list[Quantity]:
        """The likeliest first."""
        return [Quantity(np.abs(each.total), each.name) for each in next(self.sums(sample)).sums]

    def edits_within_rows(self, sample: Sample) -> Iterator[Fit]:
        """The changes to one step of the op's formula that give the dump."""
        yield from ()

    def edits_across_rows(self, window: Sample) -> Iterator[Fit]:
        """Likewise, for changes that relate a row to its neighbours."""
        yield from ()

    def orders(self, sample: Sample) -> Iterator[Order]:
        """Besides rounding or truncating the exact result once."""
        yield from ()

    def before_last_rounding(self, sample: Sample) -> Iterator[HostArray]:
        """The values that sound kernels may hold just before the last one or two roundings."""
        yield from ()

    def error_sizes(self, sample: Sample) -> HostArray:
        """The test for a bias divides each error by these."""
        return sample.right.bound

    def shared_roundings(self, sample: Sample) -> float:
        """The bias, in roundings, that a sound order which is not listed may leave."""
        rows = len(np.unique(sample.right.value[:, :2], axis=0))
        return min(1.0, 2 / rows**0.5)

    def factor_range(self, sample: Sample) -> tuple[float, float] | None:
        """The factors that a sound kernel may leave on all channels, if their bounds are wide."""
        return None

    def follows_from(self, sample: Sample, other: Sample) -> bool:
        """Whether the wrong statistics that another output shows would leave this one's errors."""
        return False

    def flags_for_shape(self, case: Case) -> str | None:
        """The flags that give the dump's shape, which differs from ours by axes of size 1."""
        return None

    def probe_shapes(self, rows: Rows) -> dict[str, Shape]:
        """Of x, each side input and any parameter that is a shape, for a probe with these rows."""
        return {"x": rows.domain}
