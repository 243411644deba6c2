"""The path from a mismatch to its causes. docs/architecture.md walks it."""

from collections.abc import Iterator
from itertools import chain
from math import prod
from typing import NamedTuple

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis import guesses, row_sums, stages
from tensorop_cli.check.diagnosis.accumulation import rows_summed
from tensorop_cli.check.diagnosis.addressing import displaced_results
from tensorop_cli.check.diagnosis.alternatives import Alternative
from tensorop_cli.check.diagnosis.coverage import unwritten
from tensorop_cli.check.diagnosis.evidence import with_evidence
from tensorop_cli.check.diagnosis.faults import Fit, OpCheck
from tensorop_cli.check.diagnosis.misreadings import other_dtypes, other_orders, other_shape
from tensorop_cli.check.diagnosis.pairs import two_faults
from tensorop_cli.check.diagnosis.ranking import best_causes, has_a_name, is_settled
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample, misfit_of

# Past this size, a named cause is not compared with rivals that each need a pass over the tensor.
_MOST_ELEMENTS_FOR_TIES = 1 << 22
_OF_ARITHMETIC = ("statistics", "gradient", "accumulation", "arithmetic")


class Diagnosis(NamedTuple):
    """Of one output. The other outputs of the call may rule some fits out."""

    case: Case
    op: OpCheck
    fits: list[Fit]
    pair: list[Cause]
    """Two faults that give the dump together, where no one named fault does."""

    def causes(self) -> list[Cause]:
        """Best first. Those that this input cannot tell apart are marked as a tie."""
        case, pair, causes = self.case, self.pair, best_causes(self.fits)
        # One unnamed fault is preferred to a pair, unless both faults of the pair have names.
        is_vague = not causes or causes[0].freedom >= Freedom.UNNAMED_SHARDS
        if not case.values_match and (is_vague or (pair and pair[-1].id != UNKNOWN)):
            causes = pair or causes or [_unexplained(case)]
        if case.got.layout.shape != case.subject.shape and case.tally:
            causes = [*causes, other_shape(case, self.op)]
        return causes


def diagnose(case: Case, op: OpCheck) -> Diagnosis:
    """Every cause that fits one output. The costly steps run only until a named cause fits."""
    if case.values_match:
        return Diagnosis(case, op, [], [])
    sample, fits = case.sample, []
    if sample and sample.model.needs_whole_rows and not sample.has_whole_rows:
        sample = None
    is_faulty = sample is not None and not sample.is_sound

    # 1. On the sampled rows: the op's usual faults, and the numbers that the dump gives away.
    if sample:
        fits += guesses.on_rows(sample, op, case.runtime)
    # 2. On every element: the dump as another dtype or order, and the op over other axes.
    if case.bias is None:
        fits += _as_other_outputs(case, op, sample, has_a_likely_name=_is_likely(fits))
    # 3. On the sampled rows: each step of the op's formula, changed.
    if sample and is_faulty and not is_settled(fits):
        fits += guesses.of_the_formula(sample, op)
    # 4. Elements that were never written, unless arithmetic gives their values.
    if not _is_arithmetic(fits) and (cause := unwritten(case)):
        # This cause predicts no values, so it is given the best misfit so far.
        perfect = misfit_of(0.0, case.got.layout.size, case.subject.dtype)
        fits.insert(0, Fit(min((fit.misfit for fit in fits), default=perfect), cause))
    # 5. On the rows around the first mismatch: faults that relate a row to its neighbours.
    if sample and is_faulty and not has_a_name(fits) and (window := case.window):
        fits += _among_neighbours(window, op, is_new=window is not sample)
    # 6. Two faults at once.
    needs_two = sample and is_faulty and not has_a_name(fits)
    pair = two_faults(sample, op, case.runtime) if sample and needs_two else []
    return Diagnosis(case, op, fits, pair)


def _as_other_outputs(
    case: Case, op: OpCheck, sample: Sample | None, has_a_likely_name: bool
) -> Iterator[Fit]:
    own = guesses.alternatives(case, op.faults(case.subject))
    others = chain(other_dtypes(case), other_orders(case), own)
    if not case.tally:
        others = chain(others, [Alternative(other_shape(case, op), case.subject, case.got)])
    is_brief = has_a_likely_name and prod(case.subject.rows.domain) > _MOST_ELEMENTS_FOR_TIES
    for each in others:
        is_costly = sample and (each.subject.rows != case.subject.rows or not sample.has_whole_rows)
        if not (is_brief and is_costly) and (misfit := each.misfit(case)):
            yield Fit(misfit, each.cause)


def _among_neighbours(window: Sample, op: OpCheck, is_new: bool) -> Iterator[Fit]:
    """`is_new`: the window has other rows than the sample, whose sums step 1 has examined."""
    yield from displaced_results(window, op)
    yield from with_evidence(window, list(op.edits_across_rows(window)), [], False)
    if is_new and window.model.reach == "channel":
        yield from rows_summed(window)
    elif is_new and stages.by_rows(window, op):
        yield from row_sums.named_sums(window, op, [row_sums.mixed_rows])


def _is_likely(fits: list[Fit]) -> bool:
    return any(cause.freedom <= Freedom.ANY_NUMBER and cause.id != UNKNOWN for _, cause in fits)


def _is_arithmetic(fits: list[Fit]) -> bool:
    return any(cause.id != UNKNOWN and cause.stage in _OF_ARITHMETIC for _, cause in fits)


def _unexplained(case: Case) -> Cause:
    if case.bias is not None:
        return Cause(UNKNOWN, f"the errors share a factor of {1 + case.bias:.5g}")
    places = case.tally.places if case.tally else None
    if places is None:
        evidence = "no order of the axes, and no other reduction, gives these values"
        return Cause(UNKNOWN, evidence, "see that the dump is of this op, with these flags")
    if case.sample and case.sample.is_sound:
        evidence = "the errors are no larger than a sound kernel's rounding can be"
        return Cause(UNKNOWN, evidence, "widen the tolerance, or leave it to the default bound")
    return Cause(UNKNOWN, f"no stage fits; the errors are {places.describe()}")
