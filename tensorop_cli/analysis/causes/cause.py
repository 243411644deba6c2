"""What a cause says, and the ways in which one is put forward."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Origin
from tensorop_cli.analysis.model import Expected
from tensorop_cli.analysis.rows import index_of
from tensorop_cli.analysis.sample import Sample
from tensorop_cli.analysis.wording import format_index

UNKNOWN = "unknown"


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


class Cause(NamedTuple):
    id: str
    evidence: str
    fix: str = "start from where the errors sit, and from what they have in common"
    freedom: Freedom = Freedom.NONE
    figures: Mapping[str, float] = {}


Guesses = Iterator[tuple[Cause, Expected]]
"""Each cause with what it predicts of a sample. The first of an id is its most usual form."""


def row_name(sample: Sample, origin: Origin, row: int) -> str:
    """As in `row [0,3]`."""
    rows = sample.subject.rows
    index = index_of(int(sample.positions[row, 0]), rows.domain)
    kept = [at for axis, at in enumerate(index) if axis not in rows.reduced]
    noun = "row" if origin.channel_axis is None else "group"
    return f"{noun} {format_index(kept)}" if kept else f"the {noun}"


def worst_row(sample: Sample) -> int:
    excess = np.where(sample.bad, sample.excess(sample.right), 0)
    return int(excess.max(axis=1).argmax())
