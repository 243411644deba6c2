"""Where an op has two sound definitions: judging by both, and saying which the kernel follows."""

import math

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.results import Reading

# By how many standard errors one definition must be the nearer.
_SIGNIFICANT = 4


def best_reading(case: Case) -> Case:
    """The case under the definition that fits it better. A match is given its `reading`."""
    subject = case.subject
    variant = subject.model.variant(subject.inputs_as)
    if variant is None or case.tally is None:
        return case
    varied = subject._replace(model=variant.model)
    other = Case(varied, case.origin, case.got, case.rule, case.runtime)
    if case.values_match == other.values_match:
        lead = _lead(case, other)
    else:
        lead = -math.inf if case.values_match else math.inf
    if not case.values_match and not other.values_match:
        return other if lead > 0 else case
    own, theirs, tie = (Reading(variant.field, *each) for each in variant.readings)
    best = other if lead >= _SIGNIFICANT else case
    best.reading = tie if abs(lead) < _SIGNIFICANT else theirs if best is other else own
    return best


def _lead(case: Case, other: Case) -> float:
    """A sign test: in standard errors, how much more often the dump is nearer to `other`."""
    sample = case.sample
    if sample is None:
        return 0.0
    model = other.subject.model
    arrays = model.effective(sample.arrays)
    measures = sample.measure(arrays, model) if sample.has_whole_rows else sample.measures
    if sample.model.reach == "channel":
        measures = sample.measures
    own, theirs = sample.right.value, sample.expect(model, arrays, measures).value
    votes = np.nan_to_num(np.sign(np.abs(sample.got - own) - np.abs(sample.got - theirs)))
    return float(votes.sum() / np.sqrt(max(1.0, np.abs(votes).sum())))
