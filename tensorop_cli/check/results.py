"""What a check or a comparison finds. This imports no NumPy."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple

from tensorop_cli.check.tolerance import Allowed
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.records import Record

UNKNOWN = "unknown"

Stage = Literal[
    "addressing",
    "statistics",
    "affine",
    "gradient",
    "accumulation",
    "arithmetic",
    "coverage",
    "dump",
]
"""Where a kernel goes wrong. docs/diagnosing.md describes each."""


class Largest(NamedTuple):
    """An error, and the element that has it. A complex value is its two parts."""

    error: float
    index: list[int]  # type: ignore[assignment]
    got: Any
    want: Any


class Decade(NamedTuple):
    up_to: float
    count: int  # type: ignore[assignment]


class Tail(NamedTuple):
    """The last `length` of the `size` positions along these axes, taken together."""

    axes: Shape
    length: int
    size: int


class AxisHits(NamedTuple):
    axis: int
    first: int
    last: int
    indices: int | None


class ErrorMap(NamedTuple):
    rows: int
    columns: int
    cell: tuple[int, int]
    counts: list[list[int]]


class Where(NamedTuple):
    summary: str
    axes: list[AxisHits]
    tail: Tail | None
    map: ErrorMap


class Figures(NamedTuple):
    """docs/diagnosing.md describes each."""

    elements: int
    mismatches: int
    rows: int | None
    mismatched_rows: int | None
    max_abs: Largest | None
    max_rel: Largest | None
    max_ulp: Largest | None
    worst: Largest | None
    nan_mismatches: int
    inf_mismatches: int
    shared_nan: int
    histogram: list[Decade]
    where: Where | None
    tolerance: Allowed


class Freedom(float, Enum):
    """How far a guess was fitted to the data, as the factor by which it must beat a fixed one."""

    NONE = 1.0
    ROUND_NUMBER = 1.02
    ONE_NUMBER = 1.12
    RANGE_OF_ONE_PASS = 1.17
    RANGE_OF_OVERFLOW = 1.2
    ANY_NUMBER = 1.25
    """Where only round numbers are usual."""
    ONE_NUMBER_FOR_ONE_ROW = 1.35
    EVERY_ROW = 1.4
    UNNAMED_PLACES = 1.6
    """This and those after it only say which stage is wrong."""
    UNNAMED_ROWS = 1.7
    UNNAMED_COLUMNS = 1.8
    UNNAMED_SHARDS = 1.9
    LAST_RESORT = 3.0


class SourceLine(NamedTuple):
    """Of a reference function."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line} of {os.path.basename(self.file)}" + f", `{self.text}`" * bool(
            self.text
        )


class Cause(NamedTuple):
    id: str
    evidence: str
    fix: str = "start from where the errors sit, and from what they have in common"
    freedom: Freedom = Freedom.NONE
    figures: Mapping[str, Any] = {}
    stage: Stage | None = None
    """That of its fault, unless it gives its own."""
    tie: bool = False
    """Whether the input cannot tell it from another of the causes."""
    source: SourceLine | None = None
    """Where the kernel departs from a reference function."""

    def fields(self) -> Record:
        return {
            "id": self.id,
            "stage": self.stage,
            "evidence": self.evidence,
            "fix": self.fix,
            "tie": self.tie,
            "source": self.source,
            **self.figures,
        }


class Reading(NamedTuple):
    """Which of an op's sound definitions a kernel follows."""

    field: str
    word: str
    sentence: str


class Verdict(NamedTuple):
    """On one output of someone's kernel.

    `figures` is None where the shapes differ too much, and may be in a match that is not explained.
    """

    problem: str | None
    figures: Figures | None
    inputs_rounded_to: DType | None
    ill_conditioned_rows: int
    bias: float | None
    """The relative error that the values share, if roundings cannot have left it."""
    row_noun: str
    warnings: list[str]
    reading: Reading | None
    causes: Sequence[Cause] = ()
    not_shown: Sequence[str] = ()
    rounding: str | None = None
    widened_from: DType | None = None

    @property
    def match(self) -> bool:
        mismatches = self.figures and self.figures.mismatches
        return not mismatches and not self.problem and self.bias is None

    def fields(self) -> Record:
        return {
            "match": self.match,
            "problem": self.problem,
            **(self.figures._asdict() if self.figures else {}),
            "inputs_rounded_to": self.inputs_rounded_to,
            "ill_conditioned_rows": self.ill_conditioned_rows,
            "bias": self.bias,
            "rounding": self.rounding,
            "widened_from": self.widened_from,
            "causes": self.causes,
            "not_shown": self.not_shown,
            **({self.reading.field: self.reading.word} if self.reading else {}),
        }


class Histogram(NamedTuple):
    """Equal bins from the minimum to the maximum. The last holds its upper edge too."""

    edges: list[float]
    counts: list[int]


class Statistics(NamedTuple):
    """The counts cover every element. The rest cover the finite ones, and are None without any.

    `std` is the biased standard deviation. Complex values are taken by their magnitudes.
    """

    elements: int
    nan: int
    inf: int
    zero: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None


class Risk(NamedTuple):
    """The rows that run it, and the worst of them with its figure."""

    id: str
    rows: int
    value: float
    limit: float
    row: list[int]


class Risks(NamedTuple):
    dtype: DType
    rows: int = 0
    non_finite_rows: int = 0
    at_risk: bool = False
    risks: tuple[Risk, ...] = ()
