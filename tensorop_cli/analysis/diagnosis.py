"""Which causes fit a mismatch, and which ones an input could not have shown."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from math import prod

from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.causes import (
    accumulation,
    eps,
    formulas,
    norms,
    one_pass,
    overflow,
    rivals,
)
from tensorop_cli.analysis.causes.cause import ODD_NUMBER, UNKNOWN, Cause, Guesses
from tensorop_cli.analysis.causes.plain_errors import plain_errors
from tensorop_cli.analysis.causes.statistics import expect_statistics, implied_statistics
from tensorop_cli.analysis.causes.tail import tail_unwritten
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.sample import Sample, misfit_of
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.record import Record

Guesser = Callable[[Sample, Origin], Guesses]
_Fit = tuple[float, Cause]

_TIE = 1.08
# Rivals are judged in full, which on a match is worth it only for a small tensor.
_MOST_ELEMENTS_FOR_RIVALS = 1 << 18


def diagnose(case: Case) -> list[Record]:
    """The causes, best first. More than one is a tie."""
    causes = [] if case.values_match else _best(list(_fits(case))) or [_unknown(case)]
    tied = causes[:] if len(causes) > 1 else []
    if case.got.layout.shape != case.subject.shape and case.tally:
        causes.append(_other_shape(case))
    return [
        {"id": each.id, "evidence": each.evidence, "fix": each.fix, **each.figures}
        | {"tie": each in tied}
        for each in causes
    ]


def not_shown(case: Case) -> list[str]:
    """The causes whose usual form would have passed on this input."""
    sample = case.sample
    if sample is None:
        return []
    hidden = []
    for name, guesser in _usual_forms(sample).items():
        if name == "half-overflow" and isinstance(sample.model, PNorm):
            shown = overflow.norm_would_overflow(sample)
        else:
            guess = next((e for cause, e in guesser(sample, case.origin) if cause.id == name), None)
            shown = guess is not None and bool(sample.fails(guess.value).any())
        hidden += [] if shown else [name]
    if case.values_match and prod(case.subject.rows.domain) <= _MOST_ELEMENTS_FOR_RIVALS:
        passing = (each for each in rivals.other_reductions(case) if each.misfit(case) is not None)
        hidden += dict.fromkeys(each.cause.id for each in passing)
    return hidden


def _usual_forms(sample: Sample) -> dict[str, Guesser]:
    """For each cause that the op can have, what gives its usual form first."""
    model, arrays = sample.model, sample.arrays
    forms: dict[str, Guesser] = {}
    if isinstance(model, PNorm):
        if model.sums_powers:
            forms["half-overflow"] = overflow.overflowing_norm
            forms["half-accumulation"] = accumulation.typical_accumulation
        return forms | ({"signed-extreme": norms.signed_extreme} if math.isinf(model.p) else {})
    assert isinstance(model, Normalisation)
    if "rstd" not in arrays:
        forms["eps-value"] = eps.nearby_eps
        forms["eps-outside-sqrt"] = formulas.eps_outside_sqrt
        forms["unbiased-variance"] = formulas.unbiased_variance
        if model.centred:
            forms["one-pass-variance"] = one_pass.typical_one_pass
        forms["half-overflow"] = overflow.typical_overflow
        forms["padding-counted"] = formulas.padding_counted
    forms["half-accumulation"] = accumulation.typical_accumulation
    if model.centred:
        forms["mean-not-subtracted"] = formulas.mean_not_subtracted
    if "weight" in arrays:
        forms["weight-ignored"] = forms["one-plus-weight"] = formulas.affine_step
    if "bias" in arrays:
        forms["bias-ignored"] = formulas.affine_step
    return forms


def _fits(case: Case) -> Iterator[_Fit]:
    fits = list(_sample_fits(case.sample, case.origin)) if case.sample else []
    yield from fits
    for rival in chain(
        rivals.other_dtypes(case), rivals.other_orders(case), rivals.other_reductions(case)
    ):
        if (misfit := rival.misfit(case)) is not None:
            yield misfit, rival.cause
    if tail := tail_unwritten(case):
        yield (
            min(
                (misfit for misfit, _ in fits),
                default=misfit_of(0.0, case.got.layout.size, case.subject.dtype),
            ),
            tail,
        )
    if (
        not case.tally
        and rivals.Rival(Cause("", ""), case.subject, case.got).misfit(case) is not None
    ):
        yield 0.0, _other_shape(case)


def _sample_fits(sample: Sample, origin: Origin) -> Iterator[_Fit]:
    def tried(*guesses: Guesses) -> list[_Fit]:
        scored = ((sample.misfit(expected), cause) for cause, expected in chain(*guesses))
        return [(misfit, cause) for misfit, cause in scored if misfit is not None]

    model, saved = sample.model, "rstd" in sample.arrays
    # Within the bound, the errors may be rounding alone, to which a fitted guess could be bent.
    is_sound = sample.excess(sample.right).max() <= 1
    if isinstance(model, PNorm):
        yield from tried(norms.signed_extreme(sample, origin), norms.other_norms(sample, origin))
        if model.sums_powers and not is_sound:
            yield from tried(
                overflow.overflowing_norm(sample, origin),
                accumulation.accumulated_norm(sample, origin),
            )
        yield from tried(plain_errors(sample))
        return
    assert isinstance(model, Normalisation)
    if model.output == "dx" and not sample.has_whole_rows:
        return
    guessers = [formulas.affine_step, formulas.mean_not_subtracted, formulas.rstd_is_variance]
    if not saved:
        guessers += [
            formulas.unbiased_variance,
            formulas.eps_outside_sqrt,
            formulas.padding_counted,
            formulas.unread_tail,
            overflow.typical_overflow,
        ]
    fixed = tried(*(guesser(sample, origin) for guesser in guessers))
    yield from fixed
    if is_sound:
        return
    yield from tried(plain_errors(sample))
    best = min((_score(fit) for fit in fixed), default=math.inf)
    if not saved:
        implied = implied_statistics(sample)
        yield from tried(
            eps.eps_value(sample, implied),
            formulas.padding_estimated(sample, implied),
            overflow.half_overflow(sample, origin, implied),
            one_pass.one_pass_variance(sample, origin, implied),
        )
        # Simulating sums is slow, so it waits until the statistics alone are known to be at fault.
        free = sample.misfit(expect_statistics(sample, *(each and each.value for each in implied)))
        if free is not None and free * _TIE < best:
            yield from tried(accumulation.accumulated_statistics(sample, implied))
    if model.is_gradient and not fixed:
        yield from tried(accumulation.accumulated_gradients(sample))


def _score(fit: _Fit) -> float:
    return fit[0] * fit[1].price


def _best(fits: list[_Fit]) -> list[Cause]:
    """The best guess, and those that fit as well with no more freedom than one number gives."""
    if not fits:
        return []
    fits = sorted(fits, key=_score)
    misfit, first = fits[0]
    tied = {first.id: first}
    for other_misfit, other in fits[1:] if first.id != UNKNOWN else ():
        as_good = other_misfit <= misfit * _TIE
        is_free = other.price > ODD_NUMBER or (
            other.price == ODD_NUMBER and other.id != "eps-value"
        )
        if as_good and other.id != UNKNOWN and (not is_free or other.price <= first.price):
            tied.setdefault(other.id, other)
    return list(tied.values())


def _unknown(case: Case) -> Cause:
    if not case.tally:
        return Cause(
            UNKNOWN,
            "no order of the axes, and no other reduction, gives these values",
            "see that the dump is of this op, with these flags",
        )
    sample = case.sample
    if sample and sample.excess(sample.right).max() <= 1:
        evidence = "the errors are no larger than a sound kernel's rounding can be"
        return Cause(UNKNOWN, evidence, "widen the tolerance, or leave it to the default bound")
    return Cause(UNKNOWN, f"the errors are {case.tally.places.describe()}")


def _other_shape(case: Case) -> Cause:
    got, want, params = case.got.layout.shape, case.subject.shape, case.origin.step.inference.params
    fix = f"reshape the dump to {format_shape(want)}"
    if case.tally and "keepdims" in params:
        fix += f", or pass --{'no-' * bool(params['keepdims'])}keepdims"
    elif case.tally and "axis" in params and case.subject.model.reach == "row":
        fix += ", or pass --like torch, which keeps the normalised axes" * (len(got) > len(want))
    kind = "transposed" if case.tally and sorted(got) == sorted(want) else "wrong-shape"
    right = "the values are right, but " * (case.values_match or not case.tally)
    return Cause(kind, f"{right}the shape is {format_shape(got)}, not {format_shape(want)}", fix)
