"""Which terms entered a sum, from many sums that all took the same ones.

Kernels deal terms out in blocks, to lanes, warps or thread blocks in turn. So term j belongs to
part `j // block % parts`, and a fault loses whole parts.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import RecoveredSum
from tensorop_cli.core.text import format_list
from tensorop_cli.tensors.tensor import HostArray

_PARTS = (2, 3, 4, 5, 6, 7, 8, 16, 32, 64)
_SUMS_SCREENED = 12
_MOST_LISTED = 6


class Subset(NamedTuple):
    """How often each term entered. With `averaged`, the kernel divided by their number."""

    counts: HostArray
    averaged: bool = False

    def sum_of(self, terms: HostArray) -> HostArray:
        scale = self.counts.size / self.counts.sum() if self.averaged else 1
        return (terms * self.counts).sum(axis=1, keepdims=True) * scale  # type: ignore[no-any-return]


def best_subset(sums: Sequence[RecoveredSum], runs: Sequence[int]) -> Subset | None:
    """The likeliest, unless chance would give as good a one. `runs` are lengths of inner axes."""
    terms, found, noise = _stacked(sums, _SUMS_SCREENED)
    if not len(found):
        return None
    n, spread = terms.shape[1], terms.std(axis=1, keepdims=True)
    best, tried = (math.inf, 0, Subset(np.ones(n))), 0
    for block, parts in _dealings(n, runs):
        of_parts, sizes = _part_sums(terms, block, parts), _part_sums(np.ones((1, n)), block, parts)
        candidates, counts = _choices(of_parts), _choices(sizes)
        tried += counts.size
        for averaged in (False, True):
            misses = (candidates * (n / counts if averaged else 1) - found) / noise
            costs = np.where(
                (counts[0] > 0) & (counts[0] < n), np.square(misses).sum(axis=0), np.inf
            )
            at = int(np.nan_to_num(costs, nan=np.inf).argmin())
            # A later choice is less usual, so must fit clearly better.
            if costs[at] < 0.8 * best[0] - 1:
                kind, part = divmod(at, parts)
                labels = np.arange(n) // block % parts
                taken = (labels == part, labels != part, labels <= part, labels > part)[kind]
                best = costs[at], tried, Subset(taken * 1.0, averaged)
    cost, rank, subset = best
    fewer = min(subset.counts.sum(), n - subset.counts.sum())
    # How often a wrong choice of as many terms would come this close.
    reach = 2 * noise * max(1, math.sqrt(cost / len(found)))
    chance = np.prod(np.minimum(1, reach / (spread * math.sqrt(fewer))))
    return subset if cost < math.inf and rank * chance < 0.01 else None


def term_counts(sums: Sequence[RecoveredSum], runs: Sequence[int]) -> Iterator[HostArray]:
    """How often each term entered, by regression, for each dealing with few enough parts."""
    terms, found, noise = _stacked(sums, 4096)
    n = terms.shape[1]
    for block, parts in sorted(_dealings(n, runs), key=lambda dealing: dealing[1]):
        if 1.5 * parts + 2 < len(found) and parts <= 512:
            design = _part_sums(terms, block, parts) / noise
            normal = design.T @ design
            counts = np.linalg.lstsq(normal, design.T @ (found / noise), rcond=1e-12)[0]
            if np.square(design @ counts - found / noise).mean() < 25:
                yield counts.ravel()[np.arange(n) // block % parts]


def describe_places(chosen: HostArray, noun: str) -> str:
    """As in `elements 32 to 63 of every 256`."""
    n, places = chosen.size, np.flatnonzero(chosen)
    period = next(
        p
        for p in range(1, n + 1)
        if p == n or (2 * p <= n and np.array_equal(chosen[p:], chosen[:-p]))
    )
    places = places[places < period]
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    named = [f"{run[0]:,}" if len(run) == 1 else f"{run[0]:,} to {run[-1]:,}" for run in runs]
    named[_MOST_LISTED:] = ["others"] * (len(named) > _MOST_LISTED)
    of = f"of every {period:,}" if period < n else f"of {n:,}"
    return f"{noun}{'s' * (len(places) > 1)} {format_list(named)} {of}"


def _stacked(sums: Sequence[RecoveredSum], most: int) -> tuple[HostArray, HostArray, HostArray]:
    terms = np.concatenate([each.terms for each in sums])
    found = np.concatenate([each.found.value for each in sums])
    noise = np.concatenate([np.hypot(each.found.noise, each.allowed / 8) for each in sums])
    usable = np.flatnonzero(
        np.isfinite(found + noise + terms.sum(axis=1, keepdims=True)) & (noise > 0)
    )
    # A copy of a sum is no further evidence.
    both = np.hstack([terms.sum(axis=1, keepdims=True), found])[usable]
    usable = usable[np.sort(np.unique(both, axis=0, return_index=True)[1])]
    chosen = usable[np.unique(np.linspace(0, len(usable) - 1, min(most, len(usable))).astype(int))]
    return terms[chosen], found[chosen], noise[chosen]


def _dealings(n: int, runs: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Block lengths and numbers of parts: first those where each block is a part."""
    blocks = {1 << power for power in range(n.bit_length())} | set(runs)
    blocks |= {n // count for count in _PARTS if n % count == 0}
    blocks_in_order = sorted((block for block in blocks if 0 < block < n), reverse=True)
    yield from ((block, -(-n // block)) for block in blocks_in_order)
    for block in blocks_in_order:
        in_turn = {*_PARTS, *(run // block for run in runs if run % block == 0)}
        yield from ((block, parts) for parts in sorted(in_turn) if 1 < parts < n / block)


def _part_sums(terms: HostArray, block: int, parts: int) -> HostArray:
    of_blocks = np.add.reduceat(terms, np.arange(0, terms.shape[1], block), axis=1)
    padded = np.zeros((len(terms), -(-of_blocks.shape[1] // parts) * parts))
    padded[:, : of_blocks.shape[1]] = of_blocks
    return padded.reshape(len(terms), -1, parts).sum(axis=1)  # type: ignore[no-any-return]


def _choices(of_parts: HostArray) -> HostArray:
    """For each part: it alone, all but it, all up to it, and all after it."""
    total, running = of_parts.sum(axis=1, keepdims=True), of_parts.cumsum(axis=1)
    return np.hstack([of_parts, total - of_parts, running, total - running])
