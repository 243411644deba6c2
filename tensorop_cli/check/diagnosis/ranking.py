"""Which of the causes that fit is the best."""

from tensorop_cli.check.diagnosis.faults import TIE, Fit
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom


def is_settled(fits: list[Fit]) -> bool:
    """Whether one is a fixed formula, or has a name and little freedom."""
    return any(
        cause.freedom <= (Freedom.NONE if cause.id == UNKNOWN else Freedom.RANGE_OF_OVERFLOW)
        for _, cause in fits
    )


def has_a_name(fits: list[Fit]) -> bool:
    return bool(fits) and min(fits, key=lambda fit: fit.score).cause.id != UNKNOWN


def best_causes(fits: list[Fit]) -> list[Cause]:
    """The best cause, and those that tie with it. One with a number for each row never ties."""
    if not fits:
        return []
    first, *others = sorted(fits, key=lambda fit: fit.score)
    tied = {first.cause.id: first.cause}
    for misfit, cause in others if first.cause.id != UNKNOWN else ():
        is_modest = cause.freedom <= max(Freedom.ANY_NUMBER, first.cause.freedom)
        # `wrong-count` only restates a cause such as `unbiased-variance`, so it is no rival.
        is_other = cause.id not in (UNKNOWN, "wrong-count")
        if misfit <= first.misfit * TIE and is_modest and is_other:
            tied.setdefault(cause.id, cause)
    return [cause._replace(tie=len(tied) > 1) for cause in tied.values()]
