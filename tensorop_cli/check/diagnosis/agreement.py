"""The outputs of one call as evidence for one another."""

from collections.abc import Mapping

from tensorop_cli.check.diagnosis.faults import TIE, Fit
from tensorop_cli.check.diagnosis.guesses import alternatives
from tensorop_cli.check.diagnosis.path import Diagnosis
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import FIT

_SHARED_STAGES = ("statistics", "addressing")


def agreed_causes(diagnoses: Mapping[str, Diagnosis]) -> dict[str, list[Cause]]:
    """Drops what a right output rules out, and prefers a cause that explains every wrong one."""
    wrong = {
        name: [fit for fit in each.fits if not _is_ruled_out(fit.cause, diagnoses)]
        for name, each in diagnoses.items()
        if each.fits
    }
    if wrong and (common := set.intersection(*map(_close_fits, wrong.values()))):
        common.add(UNKNOWN)
        wrong = {n: [fit for fit in fits if fit.cause.id in common] for n, fits in wrong.items()}
    causes = {n: each._replace(fits=wrong.get(n, [])).causes() for n, each in diagnoses.items()}
    for name, each in diagnoses.items():
        for source, other in diagnoses.items() if _is_weak(causes[name]) else ():
            found, samples = causes[source], (each.case.sample, other.case.sample)
            if source == name or not found or found[0].stage not in _SHARED_STAGES:
                continue
            is_better = found[0].id != UNKNOWN or causes[name][0].id == UNKNOWN
            if (
                is_better
                and samples[0]
                and samples[1]
                and each.op.follows_from(samples[0], samples[1])
            ):
                causes[name] = [
                    c._replace(evidence=f"as {source} shows, {c.evidence}") for c in found
                ]
                break
    return causes


def _is_weak(causes: list[Cause]) -> bool:
    """Whether the first has no name, or was free to fit nearly anything."""
    return bool(causes) and (causes[0].id == UNKNOWN or causes[0].freedom >= Freedom.EVERY_ROW)


def _is_ruled_out(cause: Cause, diagnoses: Mapping[str, Diagnosis]) -> bool:
    return cause.id != UNKNOWN and any(_rules_out(each, cause) for each in diagnoses.values())


def _rules_out(output: Diagnosis, cause: Cause) -> bool:
    """Whether this output is right, and would not be under a cause that another suggests."""
    sample = output.case.sample
    if not sample or not output.case.values_match:
        return False
    faults = [fault for fault in output.op.faults(output.case.subject) if fault.id == cause.id]
    guesses = [guess for fault in faults for each in fault.fixed for guess in each(sample)]
    changes = (change for f in faults if f.changes for change in f.changes(sample))
    guesses += [
        (c.cause, s.right)
        for c in changes
        if c.cause.evidence == cause.evidence and (s := c.apply(sample))
    ]
    same = [expected for own, expected in guesses if own.evidence == cause.evidence]
    if same:
        return all(sample.excess(expected).max() > FIT for expected in same)
    others = [a for a in alternatives(output.case, faults) if a.cause.evidence == cause.evidence]
    return bool(others) and all(each.misfit(output.case) is None for each in others)


def _close_fits(fits: list[Fit]) -> set[str]:
    best = min((fit.score for fit in fits), default=0.0)
    return {fit.cause.id for fit in fits if fit.score <= best * TIE**3} - {UNKNOWN}
