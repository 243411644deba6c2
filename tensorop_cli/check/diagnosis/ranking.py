"""Which causes fit a mismatch, in what order, and which faults an input could not have shown."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from math import prod

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis import row_sums, stages
from tensorop_cli.check.diagnosis.accumulation import rows_summed
from tensorop_cli.check.diagnosis.addressing import displaced_results, other_strides
from tensorop_cli.check.diagnosis.alternatives import Alternative
from tensorop_cli.check.diagnosis.bias import BiasTest
from tensorop_cli.check.diagnosis.coverage import filled, unwritten
from tensorop_cli.check.diagnosis.evidence import with_evidence
from tensorop_cli.check.diagnosis.faults import TIE, Change, Fault, Fit, Guesser, OpCheck
from tensorop_cli.check.diagnosis.misreadings import other_dtypes, other_orders, other_shape
from tensorop_cli.check.diagnosis.plain_errors import plain_errors
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import recover
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom, Stage
from tensorop_cli.check.sample import FIT, Sample, misfit_of

# An alternative is judged in full, which on a match is worth it only for a small tensor.
_MOST_ELEMENTS_FOR_ALTERNATIVES = 1 << 18
_MOST_ELEMENTS_FOR_TIES = 1 << 22
_SOUND_MISFIT = 0.3
_CHANGES_FOLLOWED = 3
_MOST_NUMBERS_OF_A_ROW = 3
_ROUNDS_OF_TWO_STAGES = 12


class Diagnosis:
    """Every cause that fits one output. Other outputs may rule some out before `causes` is read."""

    def __init__(self, case: Case, op: OpCheck) -> None:
        self.case, self.op, self._faults = case, op, op.faults(case.subject)
        self.fits = [] if case.values_match else self._fits()

    def causes(self) -> list[Cause]:
        """Best first. Those that this input cannot tell apart are marked as a tie."""
        case, causes = self.case, _best(self.fits)
        if not case.values_match and (not causes or causes[0].id == UNKNOWN):
            pair = self._two_faults()
            # One stage that fits is simpler than two, unless both of those have names.
            is_vague = not causes or causes[0].freedom >= Freedom.UNNAMED_SHARDS
            if is_vague or (pair and pair[-1].id != UNKNOWN):
                causes = pair or causes or [_unknown(case)]
        if case.got.layout.shape != case.subject.shape and case.tally:
            causes.append(other_shape(case, self.op))
        return causes

    def rules_out(self, cause: Cause) -> bool:
        """Whether this output is right, and would not be under a cause that another suggests."""
        sample = self.case.sample
        if not sample or not self.case.values_match:
            return False
        faults = [fault for fault in self._faults if fault.id == cause.id]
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
        others = [a for a in _alternatives(self.case, faults) if a.cause.evidence == cause.evidence]
        return bool(others) and all(each.misfit(self.case) is None for each in others)

    def _fits(self) -> list[Fit]:
        case, op, sample, fits = self.case, self.op, self._sample, []
        if sample:
            fits += self._fits_on(sample)
        others = chain(other_dtypes(case), other_orders(case), _alternatives(case, self._faults))
        if not case.tally:
            others = chain(others, [Alternative(other_shape(case, op), case.subject, case.got)])
        # The chance of a tie is not worth several more passes over a large tensor.
        is_settled = prod(case.subject.rows.domain) > _MOST_ELEMENTS_FOR_TIES and any(
            fit.cause.freedom <= Freedom.ANY_NUMBER and fit.cause.id != UNKNOWN for fit in fits
        )
        for each in others if case.bias is None else ():
            if (
                is_settled
                and sample
                and (each.subject.rows != case.subject.rows or not sample.has_whole_rows)
            ):
                continue
            fits += [Fit(misfit, each.cause)] if (misfit := each.misfit(case)) else []
        if cause := unwritten(case):
            # It predicts no values, so is taken to fit as well as anything else does.
            perfect = misfit_of(0.0, case.got.layout.size, case.subject.dtype)
            fits.append(Fit(min((fit.misfit for fit in fits), default=perfect), cause))
        # The window costs more than the sample, so is taken only while nothing has a name.
        if sample and not sample.is_sound and not has_a_name(fits) and (window := case.window):
            fits += displaced_results(window, op)
            if window is not sample and window.model.reach == "channel":
                fits += rows_summed(window)
            elif window is not sample and stages.by_rows(window, op):
                fits += row_sums.named_sums(window, op, [row_sums.mixed_rows])
        return fits

    @property
    def _sample(self) -> Sample | None:
        sample = self.case.sample
        return (
            sample
            if sample and (sample.has_whole_rows or not sample.model.needs_whole_rows)
            else None
        )

    def _fits_on(self, sample: Sample) -> list[Fit]:
        """Free numbers take up roundings too. Beside a gross error, that is no better a fit."""
        least = min(_SOUND_MISFIT, float(np.median(sample.excess(sample.right))) / 100)
        return [
            Fit(max(misfit, least * (cause.id == UNKNOWN)), cause)
            for misfit, cause in self._every_fit_on(sample)
        ]

    def _every_fit_on(self, sample: Sample) -> list[Fit]:
        def tried(guessers: Iterable[tuple[Stage | None, Guesser]]) -> Iterator[Fit]:
            for stage, guesser in guessers:
                for cause, expected in guesser(sample):
                    if misfit := sample.misfit(expected):
                        yield Fit(misfit, cause._replace(stage=cause.stage or stage))

        faults, op = self._faults, self.op
        fits = list(tried((fault.stage, each) for fault in faults for each in fault.fixed))
        if not sample.bad.any():
            return fits
        few = sample.once(Sample.few_rows)
        for cause, apply in self._changes(sample):
            if (screened := apply(few)) and few.excess(screened.right).max() <= FIT:
                misfit = (changed := apply(sample)) and sample.misfit(changed.right)
                fits += [Fit(misfit, cause)] if misfit else []
        if sample.is_sound:
            return fits
        sample.best_fixed_score = min((fit.score for fit in fits), default=math.inf)
        fits += tried((fault.stage, each) for fault in faults for each in fault.fitted)
        if sample.model.reach == "channel":
            plain = list(tried([("accumulation", plain_errors)]))
            return with_evidence(sample, [*fits, *rows_summed(sample), *plain], plain, False)
        by_rows = stages.by_rows(sample, op)
        by_columns = (
            [] if by_rows and sample.model.needs_whole_rows else list(stages.by_columns(sample, op))
        )
        stage: Stage | None = next(
            (each.cause.stage for each in (by_rows, *by_columns) if each), "affine"
        )
        plain = list(tried([(stage, plain_errors)]))
        fits += [*plain, *by_columns]
        if by_rows:
            namers = [row_sums.wrong_count, row_sums.partial_sum, row_sums.mixed_rows]
            fits += stages.scaled_terms(sample, op)
            fits += [*row_sums.named_sums(sample, op, namers), by_rows]
        else:
            fits += stages.by_shards(sample, op)
        is_too_short = sample.got.shape[1] <= _MOST_NUMBERS_OF_A_ROW
        return with_evidence(sample, fits, plain, bool(by_rows) or is_too_short)

    def _changes(self, sample: Sample) -> Iterator[Change]:
        for fault in self._faults:
            for cause, apply in fault.changes(sample) if fault.changes else ():
                yield Change(cause._replace(stage=cause.stage or fault.stage), apply)
        yield from other_strides(sample, self.case.runtime)

    def _two_faults(self) -> list[Cause]:
        """One that can be taken away, and then one in another stage that explains the rest."""
        sample, found = self._sample, []
        for first, rest in self._first_faults(sample) if sample and not sample.is_sound else ():
            fits = [fit for fit in self._fits_on(rest) if fit.cause.stage != first.stage]
            if fits:
                second = min(fits, key=lambda fit: fit.score)
                found.append((second.score * first.freedom, [first, second.cause]))
            if fits and first.id != UNKNOWN and has_a_name(fits):
                break
        pair = min(found, key=lambda each: each[0])[1] if found else []
        return sorted(pair, key=lambda cause: cause.id == UNKNOWN)

    def _first_faults(self, sample: Sample) -> Iterator[tuple[Cause, Sample]]:
        if unwritten_lines := filled(sample):
            yield unwritten_lines[0], sample.changed(ignored=unwritten_lines[1])
        if sample.model.reach != "element":
            return
        few = sample.once(Sample.few_rows)
        left = [(self._left_by_rows(change.apply(few)), change) for change in self._changes(sample)]
        # Changes that differ by a factor on each row leave the same, so the plainest comes first.
        left.sort(key=lambda each: each[0] * each[1].cause.freedom ** 20)
        for error, (cause, apply) in left[:_CHANGES_FOLLOWED]:
            if error < self._left_by_rows(few) / 2 and (changed := apply(sample)):
                yield cause, changed
        if (columns := self.op.column_terms(sample)) and len(sample.got) > 3:
            mended = stages.with_recovered_sides(sample, self.op)
            for _ in range(_ROUNDS_OF_TWO_STAGES):
                terms = self.op.row_terms(mended)
                mended = stages.with_recovered_sides(
                    mended, self.op, terms and recover(mended, terms)
                )
            if stages.by_rows(mended, self.op):
                as_mended = sample.changed(got=mended.right.value)
                named = _best(list(stages.by_columns(as_mended, self.op)))
                yield from ((cause._replace(stage=columns.stage), mended) for cause in named[:1])

    def _left_by_rows(self, sample: Sample | None) -> float:
        """The typical error once each row's own numbers are fitted."""
        terms = sample and self.op.row_terms(sample)
        if not sample or not terms:
            return math.inf
        errors = np.abs(sample.got - recover(sample, terms).expected.value)
        return float(np.nan_to_num(errors.mean(), nan=math.inf))


def not_shown(case: Case, op: OpCheck, bias_test: BiasTest | None = None) -> list[str]:
    hidden = [name for name, shown in visibility(case, op, bias_test).items() if not shown]
    if case.values_match and prod(case.subject.rows.domain) <= _MOST_ELEMENTS_FOR_ALTERNATIVES:
        others = _alternatives(case, op.faults(case.subject))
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


def _alternatives(case: Case, faults: Iterable[Fault]) -> Iterator[Alternative]:
    for fault in faults if 0 not in case.subject.rows.domain else ():
        for each in fault.alternatives(case) if fault.alternatives else ():
            cause = each.cause._replace(stage=each.cause.stage or fault.stage)
            # Rows of one element give the same values under several faults.
            if each.subject.rows.width == 1:
                cause = cause._replace(freedom=Freedom.ANY_NUMBER)
            yield each._replace(cause=cause)


def has_a_name(fits: list[Fit]) -> bool:
    return bool(fits) and min(fits, key=lambda fit: fit.score).cause.id != UNKNOWN


def _best(fits: list[Fit]) -> list[Cause]:
    """The best guess, and any that fits as well without being free to fit every row."""
    if not fits:
        return []
    first, *others = sorted(fits, key=lambda fit: fit.score)
    tied = {first.cause.id: first.cause}
    for misfit, cause in others if first.cause.id != UNKNOWN else ():
        is_modest = cause.freedom <= max(Freedom.ANY_NUMBER, first.cause.freedom)
        # A named formula that divides by another count is the same fault, told more exactly.
        is_other = cause.id not in (UNKNOWN, "wrong-count")
        if misfit <= first.misfit * TIE and is_modest and is_other:
            tied.setdefault(cause.id, cause)
    return [cause._replace(tie=len(tied) > 1) for cause in tied.values()]


def _unknown(case: Case) -> Cause:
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
