"""Which faults an input could not have shown."""

import math
from collections.abc import Callable
from math import prod

from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.causes import accumulation, eps, formulas, norms, one_pass, overflow
from tensorop_cli.analysis.causes.cause import Guesses
from tensorop_cli.analysis.causes.rivals import other_reductions
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.sample import Sample

_Guesser = Callable[[Sample, Origin], Guesses]

# A rival is judged in full, which on a match is worth it only for a small tensor.
_MOST_ELEMENTS_FOR_RIVALS = 1 << 18


def not_shown(case: Case) -> list[str]:
    hidden = [name for name, shown in visibility(case).items() if not shown]
    if case.values_match and 0 < prod(case.subject.rows.domain) <= _MOST_ELEMENTS_FOR_RIVALS:
        passing = (each for each in other_reductions(case) if each.misfit(case) is not None)
        hidden += dict.fromkeys(each.cause.id for each in passing)
    return hidden


def visibility(case: Case) -> dict[str, bool]:
    """For each fault of arithmetic that the op can have, whether its usual form would fail here."""
    sample, shown = case.sample, {}
    for name, guesser in _usual_forms(sample).items() if sample else ():
        assert sample is not None
        guesses = (found for cause, found in guesser(sample, case.origin) if cause.id == name)
        usual = next(guesses, None)
        shown[name] = usual is not None and bool(sample.fails(usual.value).any())
    return shown


def _usual_forms(sample: Sample) -> dict[str, _Guesser]:
    model, arrays = sample.model, sample.arrays
    if isinstance(model, PNorm):
        forms = [
            ("half-overflow", overflow.typical_norm_overflow, model.sums_powers),
            ("half-accumulation", accumulation.typical_accumulation, model.sums_powers),
            ("signed-extreme", norms.signed_extreme, math.isinf(model.p)),
        ]
    else:
        assert isinstance(model, Normalisation)
        measures = "rstd" not in arrays
        forms = [
            ("eps-value", eps.nearby_eps, measures),
            ("eps-outside-sqrt", formulas.eps_outside_sqrt, measures),
            ("unbiased-variance", formulas.unbiased_variance, measures),
            ("one-pass-variance", one_pass.typical_one_pass, measures and model.centred),
            ("half-overflow", overflow.typical_overflow, measures),
            ("half-accumulation", accumulation.typical_accumulation, True),
            ("mean-not-subtracted", formulas.mean_not_subtracted, model.centred),
            ("padding-counted", formulas.padding_counted, measures),
            ("weight-ignored", formulas.affine_step, "weight" in arrays),
            ("bias-ignored", formulas.affine_step, "bias" in arrays),
            ("one-plus-weight", formulas.affine_step, "weight" in arrays),
        ]
    return {name: guesser for name, guesser, applies in forms if applies}
