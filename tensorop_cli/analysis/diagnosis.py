"""Which causes fit a mismatch, and in what order."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.causes import accumulation, eps, formulas, norms, one_pass, overflow
from tensorop_cli.analysis.causes.cause import UNKNOWN, Cause, Freedom, Guesses
from tensorop_cli.analysis.causes.misreadings import other_dtypes, other_orders, other_shape
from tensorop_cli.analysis.causes.plain_errors import plain_errors
from tensorop_cli.analysis.causes.rivals import Rival, other_reductions
from tensorop_cli.analysis.causes.statistics import expect_statistics, implied_statistics, model_of
from tensorop_cli.analysis.causes.tail import tail_unwritten
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.sample import Sample, misfit_of
from tensorop_cli.engine.record import Record

# Two guesses whose misfits are within this factor fit equally well.
_TIE = 1.08


class _Fit(NamedTuple):
    misfit: float
    cause: Cause

    @property
    def score(self) -> float:
        return self.misfit * self.cause.freedom


def diagnose(case: Case) -> list[Record]:
    """The causes, best first. Those that this input cannot tell apart are marked as a tie."""
    causes = [] if case.values_match else _best(_fits(case)) or [_unknown(case)]
    tied = causes[:] if len(causes) > 1 else []
    if case.got.layout.shape != case.subject.shape and case.tally:
        causes.append(other_shape(case))
    return [
        {"id": each.id, "evidence": each.evidence, "fix": each.fix, "tie": each in tied}
        | dict(each.figures)
        for each in causes
    ]


def _fits(case: Case) -> list[_Fit]:
    sample, fits = case.sample, []
    if sample and isinstance(sample.model, PNorm):
        fits += _of_a_norm(sample, case.origin)
    elif sample:
        fits += _of_a_normalisation(sample, case.origin)
    rivals = chain(other_dtypes(case), other_orders(case), other_reductions(case))
    if not case.tally:
        rivals = chain(rivals, [Rival(other_shape(case), case.subject, case.got)])
    fits += [_Fit(misfit, each.cause) for each in rivals if (misfit := each.misfit(case))]
    if tail := tail_unwritten(case):
        # It predicts no values, so is taken to fit as well as anything else does.
        perfect = misfit_of(0.0, case.got.layout.size, case.subject.dtype)
        fits.append(_Fit(min((fit.misfit for fit in fits), default=perfect), tail))
    return fits


def _tried(sample: Sample, *guesses: Guesses) -> list[_Fit]:
    scored = ((sample.misfit(expected), cause) for cause, expected in chain(*guesses))
    return [_Fit(misfit, cause) for misfit, cause in scored if misfit]


def _of_a_norm(sample: Sample, origin: Origin) -> list[_Fit]:
    assert isinstance(sample.model, PNorm)
    guesses = [norms.signed_extreme(sample, origin), norms.other_norms(sample)]
    if not sample.is_sound:
        guesses.append(plain_errors(sample))
    if not sample.is_sound and sample.model.sums_powers:
        guesses += [overflow.norm_overflow(sample, origin), accumulation.accumulated_norm(sample)]
    return _tried(sample, *guesses)


def _of_a_normalisation(sample: Sample, origin: Origin) -> Iterator[_Fit]:
    model, measures = model_of(sample), "rstd" not in sample.arrays
    if model.output == "dx" and not sample.has_whole_rows:
        return
    guessers = [formulas.affine_step, formulas.mean_not_subtracted, formulas.rstd_is_variance]
    if measures:
        guessers += [formulas.unbiased_variance, formulas.eps_outside_sqrt, formulas.unread_tail]
        guessers += [formulas.padding_counted, overflow.typical_overflow, accumulation.rounded_mean]
    fixed = _tried(sample, *(guesser(sample, origin) for guesser in guessers))
    yield from fixed
    # Errors within the bound may be rounding alone, to which a fitted guess could be bent.
    if sample.is_sound:
        return
    yield from _tried(sample, plain_errors(sample))
    if measures:
        implied = implied_statistics(sample)
        yield from _tried(
            sample,
            eps.eps_value(sample, implied),
            formulas.padding_estimated(sample, implied),
            overflow.half_overflow(sample, origin, implied),
            one_pass.one_pass_variance(sample, origin, implied),
        )
        # Simulating sums is slow, so it waits until the statistics alone are known to be at fault.
        mean, variance = (each.value if each else None for each in implied)
        free = sample.misfit(expect_statistics(sample, mean, variance))
        if free and free * _TIE < min((fit.score for fit in fixed), default=math.inf):
            yield from _tried(sample, accumulation.accumulated_statistics(sample, implied))
    if model.is_gradient and not fixed:
        yield from _tried(sample, accumulation.accumulated_gradients(sample))


def _best(fits: list[_Fit]) -> list[Cause]:
    """The best guess, and any that fits as well without being free to fit every row."""
    if not fits:
        return []
    first, *others = sorted(fits, key=lambda fit: fit.score)
    tied = {first.cause.id: first.cause}
    for misfit, cause in others if first.cause.id != UNKNOWN else ():
        is_modest = cause.freedom <= max(Freedom.ANY_NUMBER, first.cause.freedom)
        if misfit <= first.misfit * _TIE and is_modest and cause.id != UNKNOWN:
            tied.setdefault(cause.id, cause)
    return list(tied.values())


def _unknown(case: Case) -> Cause:
    if not case.tally:
        evidence = "no order of the axes, and no other reduction, gives these values"
        return Cause(UNKNOWN, evidence, "see that the dump is of this op, with these flags")
    if case.sample and case.sample.is_sound:
        evidence = "the errors are no larger than a sound kernel's rounding can be"
        return Cause(UNKNOWN, evidence, "widen the tolerance, or leave it to the default bound")
    return Cause(UNKNOWN, f"no known cause fits; the errors are {case.tally.places.describe()}")
