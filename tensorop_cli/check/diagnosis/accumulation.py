"""Which rows entered an output that sums over them, and how often."""

from collections.abc import Iterator

import numpy as np

from tensorop_cli.check.diagnosis.faults import Fit, RecoveredSum
from tensorop_cli.check.diagnosis.stages import format_range
from tensorop_cli.check.diagnosis.subsets import Subset, best_subset, describe_places, term_counts
from tensorop_cli.check.regression import Estimate
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.tensors.tensor import HostArray

_MOST_ROWS_LISTED = 1024
_FIX = (
    "give every row to exactly one block, and add the blocks' shares atomically or in a second pass"
)


def rows_summed(sample: Sample) -> Iterator[Fit]:
    terms, runs, bound = sample.channel_terms(), sample.channel_lines.runs, sample.right.bound
    noise = np.hypot(sample.model.arithmetic.v * sample.got / 2, bound / 16)
    sums = [
        RecoveredSum("rows", terms, sample.right.value, bound, lambda: Estimate(sample.got, noise))
    ]

    def fit(subset: Subset, cause: Cause, fitted: int = 0) -> Iterator[Fit]:
        value, most = subset.sum_of(terms), max(1.0, np.abs(subset.counts).max())
        wider = bound * most + 2 * sample.model.arithmetic.v * np.abs(value)
        if misfit := sample.misfit(sample.right._replace(value=value, bound=wider), fitted):
            yield Fit(misfit, cause._replace(stage="accumulation"))

    if (subset := best_subset(sums, runs)) and not subset.averaged:
        yield from fit(subset, _dropped(sample, subset.counts, Freedom.ROUND_NUMBER))
    for counts in term_counts(sums, runs):
        whole = np.rint(counts)
        if whole.min() == 0 < whole.max() == 1:
            yield from fit(Subset(whole), _dropped(sample, whole, Freedom.ONE_NUMBER))
        elif whole.min() >= 0 and whole.max() > 1:
            again = describe_places(whole > 1, _noun(sample))
            evidence = f"{again} entered the sum {format_range(whole[whole > 1], 0)} times"
            yield from fit(Subset(whole), Cause(UNKNOWN, evidence, _FIX, Freedom.EVERY_ROW))
        evidence = (
            f"the sum is of the right terms, but takes each row {format_range(counts, 1)} times"
        )
        cause = Cause(UNKNOWN, evidence, _FIX, Freedom.UNNAMED_ROWS)
        if found := list(fit(Subset(counts), cause, len(np.unique(counts)))):
            yield from found
            return


def _dropped(sample: Sample, counts: HostArray, freedom: Freedom) -> Cause:
    missing, noun = counts == 0, _noun(sample)
    evidence = f"the sum leaves out {describe_places(missing, noun)}"
    if missing.sum() > counts.size / 2:
        evidence = f"the sum takes only {describe_places(~missing, noun)}"
    rows = np.flatnonzero(missing)
    figures = {"rows": rows[:_MOST_ROWS_LISTED].tolist(), "rows_dropped": rows.size}
    return Cause("rows-dropped", evidence, _FIX, freedom, figures)


def _noun(sample: Sample) -> str:
    return "row" if sample.origin.channel_axis is None else "pixel"
