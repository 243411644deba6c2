"""Which faults an input could not have shown."""

from math import prod

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.bias import BiasTest
from tensorop_cli.check.diagnosis.faults import OpCheck
from tensorop_cli.check.diagnosis.guesses import alternatives
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import UNKNOWN, Cause

# An alternative is judged in full, which on a match is worth it only for a small tensor.
_MOST_ELEMENTS_FOR_ALTERNATIVES = 1 << 18


def not_shown(case: Case, op: OpCheck, bias_test: BiasTest | None = None) -> list[str]:
    hidden = [name for name, shown in visibility(case, op, bias_test).items() if not shown]
    if case.values_match and prod(case.subject.rows.domain) <= _MOST_ELEMENTS_FOR_ALTERNATIVES:
        others = alternatives(case, op.faults(case.subject))
        named = (each for each in others if each.cause.id != UNKNOWN)
        hidden += dict.fromkeys(each.cause.id for each in named if each.misfit(case) is not None)
    return hidden


def visibility(case: Case, op: OpCheck, bias_test: BiasTest | None = None) -> dict[str, bool]:
    """For each fault that has a usual form, whether that would fail here."""
    sample = case.sample
    if sample is None:
        return {}

    def fails(guess: tuple[Cause, Expected] | None) -> bool:
        if guess is None or sample.fails(guess[1].value).any():
            return guess is not None
        return bias_test is not None and bias_test.bias_of(guess[1].value) is not None

    faults = op.faults(case.subject)
    return {fault.id: fails(next(fault.usual(sample), None)) for fault in faults if fault.usual}
