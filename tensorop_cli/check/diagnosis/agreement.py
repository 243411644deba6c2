"""The outputs of one call as evidence for one another."""

from collections.abc import Mapping

from tensorop_cli.check.diagnosis.faults import TIE, Fit
from tensorop_cli.check.diagnosis.ranking import Diagnosis
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom

_SHARED_STAGES = ("statistics", "addressing")


def agreed_causes(diagnoses: Mapping[str, Diagnosis]) -> dict[str, list[Cause]]:
    """Drops what a right output rules out, and prefers a cause that explains every wrong one."""
    wrong = {name: each for name, each in diagnoses.items() if each.fits}
    for each in wrong.values():
        each.fits = [fit for fit in each.fits if not _is_ruled_out(fit.cause, each, diagnoses)]
    close = [_close_fits(each.fits) for each in wrong.values()]
    for each, own in zip(wrong.values(), close, strict=True):
        if common := set(own).intersection(*close):
            each.fits = [
                fit for fit in each.fits if fit.cause.id in common or fit.cause.id == UNKNOWN
            ]
    causes = {name: each.causes() for name, each in diagnoses.items()}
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


def _is_ruled_out(cause: Cause, of: Diagnosis, diagnoses: Mapping[str, Diagnosis]) -> bool:
    return cause.id != UNKNOWN and any(
        each.rules_out(cause) for each in diagnoses.values() if each is not of
    )


def _close_fits(fits: list[Fit]) -> list[str]:
    best = min((fit.score for fit in fits), default=0.0)
    return [fit.cause.id for fit in fits if fit.score <= best * TIE**3 and fit.cause.id != UNKNOWN]


def _is_weak(causes: list[Cause]) -> bool:
    """Whether the first has no name, or was free to fit nearly anything."""
    return bool(causes) and (causes[0].id == UNKNOWN or causes[0].freedom >= Freedom.EVERY_ROW)
