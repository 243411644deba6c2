"""The factor that a row of a dump has on one of its terms, whatever it has on the others."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.sums import row_sum
from tensorop_cli.tensors.tensor import HostArray

_STANDARD_ERRORS = 6


class RowFit(NamedTuple):
    """The factor is NaN where the other terms leave nothing of this one."""

    factor: HostArray
    weights: HostArray
    """The row's values, summed with these, give the factor."""
    doubt: HostArray
    """How far chance may have moved the factor, going by the scatter about the fit."""

    def moved_by(self, errors: HostArray) -> HostArray:
        """The most that errors of these sizes can move the factor."""
        return row_sum(np.abs(self.weights) * errors)


def fit_rows(values: HostArray, term: HostArray, others: Iterable[HostArray | float]) -> RowFit:
    """By least squares."""
    basis: list[HostArray] = []

    def remainder(of: HostArray | float) -> HostArray:
        left = np.broadcast_to(of, values.shape)
        for each in basis:
            left = left - each * row_sum(left * each)
        return left

    for other in map(remainder, others):
        basis.append(np.nan_to_num(other / np.sqrt(row_sum(other**2))))
    term, values = remainder(term), remainder(values)
    size = row_sum(term**2)
    factor = row_sum(term * values) / size
    spare = max(1, values.shape[1] - len(basis) - 1)
    noise = np.sqrt(row_sum((values - factor * term) ** 2) / spare / size)
    # A few values may lie near a line by luck, as in the tails of Student's t.
    return RowFit(factor, term / size, _STANDARD_ERRORS * math.exp(8 / spare) * noise)
