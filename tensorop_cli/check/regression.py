"""Recovering from a dump the numbers that a kernel used, by least squares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import Stage
from tensorop_cli.check.sample import Sample
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.tensors.tensor import HostArray


class Estimate(NamedTuple):
    """One value for each row or other group, and its standard error."""

    value: HostArray
    noise: HostArray

    def differs_from(self, right: HostArray | float, allowed: HostArray | float = 0.0) -> HostArray:
        return np.asarray(~(np.abs(self.value - right) <= allowed + 5 * self.noise))


class Term(NamedTuple):
    """A part of an output: `values` times a number that a row or a column shares."""

    name: str
    values: HostArray
    right: HostArray | float = 1.0
    """What that number should be."""
    whole: Callable[[], HostArray] | None = None
    """Loads all of the input that holds those numbers, of which a sample may reach only some."""


class Terms(NamedTuple):
    """`groups` numbers the elements that share their numbers. Without it, each row does."""

    stage: Stage
    terms: Sequence[Term]
    groups: HostArray | None = None
    noun: str | None = None


class Recovered(NamedTuple):
    """For each term, how far each group's number is from the right one; and what that predicts."""

    errors: list[Estimate]
    expected: Expected
    count: int  # type: ignore[assignment]


def least_squares(
    values: HostArray,
    terms: Sequence[HostArray],
    weights: HostArray,
    groups: HostArray | None = None,
    least_scatter: float = 0.0,
) -> list[Estimate]:
    """The multiples of the terms that give the values, in each row or else in each of the groups.

    A group that holds a NaN or an infinity gets NaN. A term that it lacks gets infinite noise.
    """
    labels = None if groups is None else np.broadcast_to(groups, values.shape).ravel()

    def summed(each: HostArray) -> HostArray:
        found: HostArray = each.sum(axis=1) if labels is None else np.bincount(labels, each.ravel())
        return found

    def spread(each: HostArray) -> HostArray:
        return each[:, None] if labels is None else each[labels].reshape(values.shape)

    target, *design = (np.where(weights > 0, each * weights, 0) for each in (values, *terms))
    products = np.moveaxis(np.array([[summed(a * b) for a in design] for b in design]), -1, 0)
    usable = np.isfinite(summed(target) + products.sum(axis=(1, 2)))
    products[~usable] = 0
    lengths = np.sqrt(np.diagonal(products, axis1=1, axis2=2))
    scale = np.where(lengths > 0, 1 / lengths, 0)
    outer = scale[:, :, None] * scale[:, None, :]
    inverse = np.linalg.pinv(products * outer, hermitian=True) * outer
    found, residual = np.zeros_like(lengths), target
    # The second round takes up what the first lost to rounding.
    for _ in range(2):
        along = np.stack([summed(each * residual) for each in design], axis=1)
        found += (inverse @ along[..., None])[..., 0]
        residual = target - sum(spread(found[:, k]) * each for k, each in enumerate(design))
    spare = np.maximum(1, summed(np.broadcast_to(weights > 0, values.shape) * 1.0) - len(terms))
    scatter = np.maximum(np.sqrt(summed(residual**2) / spare), least_scatter)
    noise = np.where(lengths > 0, scatter[:, None] * np.sqrt(np.diagonal(inverse, 0, 1, 2)), np.inf)
    found[~usable] = np.nan
    return [Estimate(found[:, k, None], noise[:, k, None]) for k in range(len(terms))]


def pooled(each: Estimate) -> tuple[float, float] | None:
    """One number from each row's estimate of it, and its standard error."""
    value, noise = np.broadcast_arrays(*each)
    usable = np.isfinite(value) & np.isfinite(noise) & (noise > 0)
    if not usable.any():
        return None
    value, noise = value[usable], noise[usable]
    weights = (noise.min() / noise) ** 2
    mean = float(np.average(value, weights=weights))
    # Rows that disagree by more than their noise widen the error.
    scatter = max(1.0, np.sum(((value - mean) / noise) ** 2) / max(1, value.size - 1))
    error = float(noise.min() * np.sqrt(scatter / weights.sum()))
    return (mean, error) if error and np.isfinite(mean + error) else None


def recover(sample: Sample, terms: Terms) -> Recovered:
    (want, bound, _), got, groups = sample.right, sample.got, terms.groups
    v = max(sample.model.arithmetic.v, (sample.subject.dtype or FLOAT64).bits.roundoff)
    # What a wrong value was rounded by depends on its own size.
    allowed = bound + v * np.abs(np.nan_to_num(got, posinf=0, neginf=0))
    weights = np.where(np.isfinite(want) & (allowed > 0), 1 / allowed, 0)
    if sample.ignored is not None:
        weights[sample.ignored] = 0
    # A short row can fit well by luck.
    floor = float(np.median(v * np.abs(want * weights)[weights > 0])) / 4 if weights.any() else 0
    errors = least_squares(
        got - want, [each.values for each in terms.terms], weights, groups, floor
    )
    moves = [
        (error.value if groups is None else error.value[groups, 0]) * term.values
        for error, term in zip(errors, terms.terms, strict=True)
    ]
    value = want + sum(moves)
    if groups is None:
        # Statistics that are NaN or infinite leave nothing else in their row, unless zeros.
        is_lost = np.isnan(errors[0].value) & (~np.isfinite(got) | (got == 0)).all(1, keepdims=True)
        value = np.where(is_lost, got, value)
    # A row that is many times too large has as much larger roundings.
    sizes = [np.abs(each).mean(axis=1, keepdims=True) for each in (value, want)]
    growth = np.maximum(1, np.nan_to_num(sizes[0] / sizes[1], posinf=1) / 2)
    wider = bound * (growth if got.shape[1] > 1 else 1)
    wider = wider + 4 * v * np.nan_to_num(sum(map(np.abs, moves)))
    return Recovered(errors, Expected(value, wider), len(errors) * len(errors[0].value))


def are_among(found: Estimate, pool: HostArray) -> bool:
    """Whether each value is one of the pool, and there are too many for that to be chance."""
    pool, values, reach = np.sort(pool.ravel()), found.value.ravel(), 4 * found.noise.ravel()

    def share_found(shift: float) -> float:
        ends = [np.searchsorted(pool, values + (shift + side) * reach) for side in (-1, 1)]
        return float(np.mean(ends[1] > ends[0]))

    if not values.size or share_found(0) < 0.97:
        return False
    chance = max(sum(map(share_found, (-7, -5, -3, 3, 5, 7))) / 6, 0.01)
    distinct = len(np.unique(np.searchsorted(pool, values - reach)))
    return bool(chance**distinct < 1e-3)
