"""What the sums recovered from the rows are: a multiple of the right ones, a part, or another's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, combinations
from math import prod
from operator import mul

import numpy as np

from tensorop_cli.check.diagnosis.faults import Fit, OpCheck, RecoveredSum, Sums
from tensorop_cli.check.diagnosis.subsets import Subset, best_subset, describe_places, term_counts
from tensorop_cli.check.regression import Estimate, are_among, least_squares
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.core.text import format_list
from tensorop_cli.tensors.tensor import HostArray

_Guess = tuple[Cause, Callable[[RecoveredSum], HostArray]]
"""A cause, and what it makes of each sum that is wrong."""
_Namer = Callable[[Sample, Sums, Sequence[RecoveredSum]], Iterator[_Guess]]


def named_sums(sample: Sample, op: OpCheck, namers: Sequence[_Namer]) -> Iterator[Fit]:
    # Many wrong sums give nothing but NaN, so such a dump points to none of them.
    is_telling = sample.has_whole_rows and not np.isnan(sample.got).all()
    for reading in op.sums(sample) if is_telling else ():
        pairs = [(each, row_sum(each.terms)) for each in reading.sums]
        # Terms taken about a recovered mean inherit its NaN, which would then seem explained.
        if any((np.isnan(right) & np.isfinite(sample.right.value)).any() for _, right in pairs):
            continue
        for chosen in _suspects(pairs):
            fits = []
            for cause, instead in chain(*(namer(sample, reading, chosen) for namer in namers)):
                used = [instead(s) if any(s is c for c in chosen) else right for s, right in pairs]
                if misfit := sample.misfit(reading.rebuild(used)):
                    fits.append(Fit(misfit, cause._replace(stage=reading.stage)))
            if fits:
                yield from fits
                break


def _suspects(pairs: list[tuple[RecoveredSum, HostArray]]) -> Iterable[list[RecoveredSum]]:
    """The sums to blame: all that are slightly off, then all that are wrong, then the last."""
    wrong, off = (
        [
            each
            for each, right in pairs
            if each.found.differs_from(right, each.allowed * share).any()
        ]
        for share in (1, 1 / 8)
    )
    choices = (off, wrong, wrong[-1:])
    return {tuple(map(id, sums)): sums for sums in choices if sums}.values()


def wrong_count(sample: Sample, reading: Sums, wrong: Sequence[RecoveredSum]) -> Iterator[_Guess]:
    right = np.vstack([row_sum(each.terms) for each in wrong]).T
    found, noise = (np.vstack([each.found[k] for each in wrong]).T for k in (0, 1))
    weights = np.nan_to_num(np.where(np.isfinite(found), 1 / noise, 0), posinf=0)
    ((ratio, doubt),) = least_squares(found, [right], weights, least_scatter=1)
    n, shape = sample.measures.width, sample.origin.x_shape
    own = n if reading.are_means else 1
    count, reach = (own / ratio).item(), (4 * own * doubt / ratio**2).item()
    # A plain factor on a gradient's sum is a `gradient-term`, as is one on only some of them.
    if reading.stage == "gradient" and (
        len(wrong) < len(reading.sums) or abs(abs(np.log2(ratio.item())) - 1) < 0.02
    ):
        return
    # Any factor is near some count, so only counts that a kernel might use are believed.
    usual = {1, n, n + 1, n - 2, *(1 << power for power in range(24))}
    usual |= {prod(axes) for size in (1, 2, 3) for axes in combinations(shape, size)} | {
        prod(shape)
    }
    usual |= {each for k in range(2, 9) for each in (n * k, n // k * (n % k == 0))}
    usual |= {
        each.tensor.layout.strides[-2] for each in sample.stored_data.values() if len(shape) > 1
    }
    usual |= {64 * round(count / 64)} if 0 < count < 16 * n else set()
    counts = {1 if reading.are_means else n: Freedom.ROUND_NUMBER}
    if reading.are_means and 0.5 < count < 2**40:
        counts |= (
            {round(count): Freedom.ONE_NUMBER} if abs(round(count) - count) <= reach < 0.02 else {}
        )
        counts[min(usual - {own, 0}, key=lambda each: abs(each - count))] = Freedom.ROUND_NUMBER
    for each, freedom in counts.items():
        if each != own:
            how = "not divided at all" if each == 1 else f"divided by {each:,}"
            evidence = (
                f"{_names(wrong)} {how}, where each {sample.origin.row_noun} has {n:,} values"
            )
            fix = f"divide by {n:,}, the number of values summed" if own > 1 else "do not divide it"
            cause = Cause("wrong-count", evidence, fix, freedom, {"count": each})
            yield cause, lambda of, by=each: row_sum(of.terms) * own / by  # type: ignore[misc]


def partial_sum(sample: Sample, reading: Sums, wrong: Sequence[RecoveredSum]) -> Iterator[_Guess]:
    runs = sample.subject.rows.runs
    counted = (np.rint(counts) for counts in term_counts(wrong, runs))
    regressed = next((Subset(c) for c in counted if set(c.tolist()) == {0, 1}), None)
    for subset in filter(None, (best_subset(wrong, runs), regressed)):
        taken, n = subset.counts > 0, subset.counts.size
        summed = int(taken.sum())
        which = f"only {describe_places(taken, 'element')}"
        if summed > n / 2:
            which = f"all but {describe_places(~taken, 'element')}"
        evidence = f"{_names(wrong)} taken over {which}"
        evidence += f", and divided by {summed:,}" * subset.averaged
        fix = (
            "combine every lane's, warp's and block's partial sum, after a barrier, before using it"
        )
        cause = Cause("partial-sum", evidence, fix, Freedom.ROUND_NUMBER, {"summed": summed})
        yield cause, lambda of, subset=subset: subset.sum_of(of.terms)  # type: ignore[misc]


def mixed_rows(sample: Sample, reading: Sums, wrong: Sequence[RecoveredSum]) -> Iterator[_Guess]:
    """The sample's rows must be neighbours."""
    numbers, noun = sample.row_numbers, sample.origin.row_noun
    if len(numbers) < 2 or (np.diff(numbers) != 1).any():
        return
    rights = {id(each): row_sum(each.terms) for each in wrong}
    fix = f"keep each {noun}'s sums apart: reset them, and index them by the {noun}'s own number"

    def cost(mix: Callable[[HostArray], HostArray]) -> float:
        misses = [
            (mix(rights[id(s)]) - s.found.value) / np.hypot(s.found.noise, s.allowed) for s in wrong
        ]
        known = np.concatenate(misses)[np.isfinite(misses).ravel()]
        return float(np.square(known).mean()) if known.size >= len(numbers) / 2 else np.inf

    how, mix = min(_mixtures(numbers, sample), key=lambda mixture: cost(mixture[1]))

    def mixed(of: RecoveredSum) -> HostArray:
        # A row whose source lies outside the sample is taken as it was found.
        return np.where(np.isnan(sums := mix(rights[id(of)])), of.found.value, sums)

    if cost(mix) < 25:
        yield Cause("mixed-rows", f"{_names(wrong)} {how}", fix, Freedom.ROUND_NUMBER), mixed
    bad = np.asarray(sample.bad.any(axis=1))
    found = [
        Estimate(s.found.value[bad], np.hypot(s.found.noise, s.allowed / 8)[bad]) for s in wrong
    ]
    if all(are_among(each, rights[id(s)]) for each, s in zip(found, wrong, strict=True)):
        evidence = (
            f"in {bad.sum():,} of {len(bad):,} {noun}s looked at, {_names(wrong)} another {noun}'s"
        )
        yield Cause("mixed-rows", evidence, fix, Freedom.EVERY_ROW), lambda of: of.found.value


def _mixtures(
    numbers: HostArray, sample: Sample
) -> Iterator[tuple[str, Callable[[HostArray], HostArray]]]:
    """Each way to mix rows up, as a function of a value for each row. It is NaN where unknown."""
    rows, noun, first = sample.subject.rows, sample.origin.row_noun, numbers[0]

    def taken_from(sources: HostArray) -> Callable[[HostArray], HostArray]:
        inside = (sources >= first) & (sources <= numbers[-1])
        return lambda values: np.where(
            inside[:, None], values[np.where(inside, sources - first, 0)], np.nan
        )

    def pooled(blocks: HostArray, way: str) -> Callable[[HostArray], HostArray]:
        def mix(values: HostArray) -> HostArray:
            if way == "running":
                running = values.cumsum(axis=0)
                return running - (running - values)[np.searchsorted(blocks, blocks)]  # type: ignore[no-any-return]
            totals = np.bincount(blocks, values.ravel())
            return (totals / (np.bincount(blocks) if way == "averaged" else 1))[blocks, None]

        return mix

    for step in (-1, 1, -2, 2):
        where = f"{abs(step)} {'before' if step < 0 else 'after'}"
        yield f"that of the {noun} {where} it", taken_from(numbers + step)
    yield f"that of the other {noun} of each pair", taken_from(numbers ^ 1)
    yield f"in reverse order of the {noun}s", taken_from(rows.count - 1 - numbers)
    outer = [size for size in rows.one_a_row if size > 1]
    if len(outer) > 1:
        swapped = numbers % outer[-1] * (rows.count // outer[-1]) + numbers // outer[-1]
        yield f"indexed with the {noun}s' axes swapped", taken_from(swapped)
    sizes = {*(1 << p for p in range(1, 12)), 3, 5, 6, *accumulate(reversed(outer), mul)}
    for size in sorted(size for size in sizes if size <= rows.count):
        blocks, of = numbers // size - first // size, f"each block of {size:,} {noun}s"
        yield f"that of the first in {of}", taken_from(numbers // size * size)
        yield (
            f"that of the last in {of}",
            taken_from(np.minimum(numbers // size * size + size, rows.count) - 1),
        )
        yield f"that of {noun} i % {size:,}", taken_from(numbers % size)
        yield f"that of {noun} i // {size:,}", taken_from(numbers // size)
        yield f"averaged over {of}", pooled(blocks, "averaged")
        yield f"added up over {of}", pooled(blocks, "added")
        yield f"carried on from one to the next in {of}", pooled(blocks, "running")


def _names(sums: Sequence[RecoveredSum]) -> str:
    names = format_list(each.name for each in sums)
    return f"the sums of {names} are" if sums[1:] else f"the sum of {names} is"
