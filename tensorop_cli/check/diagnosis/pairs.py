"""Two faults at once: one that can be taken away, and one in another stage for the rest."""

import math
from collections.abc import Iterator

import numpy as np

from tensorop_cli.check.diagnosis import guesses, stages
from tensorop_cli.check.diagnosis.coverage import filled
from tensorop_cli.check.diagnosis.faults import Change, OpCheck
from tensorop_cli.check.diagnosis.ranking import best_causes, has_a_name
from tensorop_cli.check.regression import recover
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray

_CHANGES_FOLLOWED = 3
_ROUNDS_OF_TWO_STAGES = 12
_HANDICAPS = {Freedom.NONE: 1, Freedom.ROUND_NUMBER: 1.5}
# In bounds. A smaller error that has no name may be only the named fault's roundings.
_LEAST_UNNAMED_ERROR = 4


def two_faults(sample: Sample, op: OpCheck, runtime: Runtime) -> list[Cause]:
    """A named fault comes first. An unnamed one beside it is dropped if its errors are slight."""
    found = []
    for first, rest in _first_faults(sample, op, runtime):
        fits = guesses.on_rows(rest, op, runtime)
        if first.id != UNKNOWN and rest.bad.any() and not has_a_name(fits):
            fits += guesses.of_the_formula(rest, op)
        if not (fits := [fit for fit in fits if fit.cause.stage != first.stage]):
            continue
        second = min(fits, key=lambda fit: fit.score)
        pair = [first, second.cause]
        if first.id != UNKNOWN and second.cause.id == UNKNOWN and _is_slight(rest, rest.got):
            pair = [first]
        elif first.id == UNKNOWN and second.cause.id != UNKNOWN and rest.ignored is None:
            pair = [second.cause] if _is_slight(sample, rest.right.value) else pair
        found.append((second.score * first.freedom, pair))
        if first.id != UNKNOWN and has_a_name(fits):
            break
    pair = min(found, key=lambda each: each[0])[1] if found else []
    return sorted(pair, key=lambda cause: cause.id == UNKNOWN)


def _is_slight(sample: Sample, values: HostArray) -> bool:
    return bool(sample.changed(got=values).excess(sample.right).max() < _LEAST_UNNAMED_ERROR)


def _first_faults(sample: Sample, op: OpCheck, runtime: Runtime) -> Iterator[tuple[Cause, Sample]]:
    """Each with the sample that remains to be explained."""
    if unwritten_lines := filled(sample):
        yield unwritten_lines[0], sample.changed(ignored=unwritten_lines[1])
    if sample.model.reach != "element":
        return
    few = sample.once(Sample.few_rows)
    changes = guesses.changes(sample, op.faults(sample.subject), runtime)
    left = sorted(((_left_by_rows(each.apply(few), op), each) for each in changes), key=_rank)
    for error, (cause, apply) in left[:_CHANGES_FOLLOWED]:
        if error < _left_by_rows(few, op) / 2 and (changed := apply(sample)):
            yield cause, changed
    columns = op.column_terms(sample)
    if columns and len(sample.got) > 3 and not stages.by_rows(sample, op):
        mended = stages.with_recovered_sides(sample, op)
        for _ in range(_ROUNDS_OF_TWO_STAGES):
            terms = op.row_terms(mended)
            mended = stages.with_recovered_sides(mended, op, terms and recover(mended, terms))
        if stages.by_rows(mended, op):
            named = best_causes(list(stages.by_columns(sample.changed(got=mended.right.value), op)))
            yield from ((cause._replace(stage=columns.stage), mended) for cause in named[:1])


def _rank(tried: tuple[float, Change]) -> float:
    """Several changes may leave the same error, so the one with least freedom goes first."""
    error, change = tried
    return error * _HANDICAPS.get(change.cause.freedom, 100)


def _left_by_rows(sample: Sample | None, op: OpCheck) -> float:
    """The typical error once each row's own numbers are fitted."""
    terms = sample and op.row_terms(sample)
    if not sample or not terms:
        return math.inf
    errors = np.abs(sample.got - recover(sample, terms).expected.value)
    return float(np.nan_to_num(errors.mean(), nan=math.inf))
