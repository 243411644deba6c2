"""The guesses that are tried on a sample's rows."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis import row_sums, stages
from tensorop_cli.check.diagnosis.accumulation import rows_summed
from tensorop_cli.check.diagnosis.addressing import other_strides, sides_as_dense
from tensorop_cli.check.diagnosis.alternatives import Alternative
from tensorop_cli.check.diagnosis.evidence import unless_plain, with_evidence
from tensorop_cli.check.diagnosis.faults import Change, Fault, Fit, Guesser, OpCheck
from tensorop_cli.check.diagnosis.half_sums import accumulated
from tensorop_cli.check.diagnosis.plain_errors import plain_errors
from tensorop_cli.check.results import UNKNOWN, Freedom, Stage
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.engine.runtime import Runtime

_SOUND_MISFIT = 0.3
_MOST_NUMBERS_OF_A_ROW = 3


def on_rows(sample: Sample, op: OpCheck, runtime: Runtime) -> list[Fit]:
    faults = op.faults(sample.subject)
    fits = [fit for f in faults for each in f.fixed for fit in _tried(sample, each, f.stage)]
    if sample.bad.any():
        fits += _with_other_inputs(sample, changes(sample, faults, runtime))
    if sample.bad.any() and not sample.is_sound:
        fits += accumulated(sample, op, min((fit.score for fit in fits), default=math.inf))
        fits += [fit for f in faults for each in f.fitted for fit in _tried(sample, each, f.stage)]
        fits = _with_recovered_numbers(sample, op, fits)
    # A guess with a number for each row also fits the rows' roundings. That must not let it beat
    # a named cause of a gross error.
    least = min(_SOUND_MISFIT, float(np.median(sample.excess(sample.right))) / 100)
    return [Fit(max(misfit, least * (cause.id == UNKNOWN)), cause) for misfit, cause in fits]


def of_the_formula(sample: Sample, op: OpCheck) -> list[Fit]:
    if not (fits := list(op.edits_within_rows(sample))):
        return []
    plain = list(_tried(sample, plain_errors, None))
    by_rows = sample.model.reach != "channel" and bool(stages.by_rows(sample, op))
    return with_evidence(sample, unless_plain(sample, fits, plain), plain, by_rows)


def changes(sample: Sample, faults: Iterable[Fault], runtime: Runtime) -> Iterator[Change]:
    """Each way in which a kernel may have worked on other values."""
    yield from sides_as_dense(sample, runtime)
    for fault in faults:
        for cause, apply in fault.changes(sample) if fault.changes else ():
            yield Change(cause._replace(stage=cause.stage or fault.stage), apply)
    yield from other_strides(sample, runtime)


def alternatives(case: Case, faults: Iterable[Fault]) -> Iterator[Alternative]:
    for fault in faults if 0 not in case.subject.rows.domain else ():
        for each in fault.alternatives(case) if fault.alternatives else ():
            cause = each.cause._replace(stage=each.cause.stage or fault.stage)
            # Rows of one element give the same values under several faults.
            if each.subject.rows.width == 1:
                cause = cause._replace(freedom=Freedom.ANY_NUMBER)
            yield each._replace(cause=cause)


def _tried(sample: Sample, guesser: Guesser, stage: Stage | None) -> Iterator[Fit]:
    for cause, expected in guesser(sample):
        if misfit := sample.misfit(expected):
            yield Fit(misfit, cause._replace(stage=cause.stage or stage))


def _with_other_inputs(sample: Sample, tried: Iterable[Change]) -> Iterator[Fit]:
    few = sample.once(Sample.few_rows)
    for cause, apply in tried:
        is_likely = (screened := apply(few)) and few.excess(screened.right).max() <= FIT
        if is_likely and (changed := apply(sample)) and (misfit := sample.misfit(changed.right)):
            yield Fit(misfit, cause)


def _with_recovered_numbers(sample: Sample, op: OpCheck, fits: list[Fit]) -> list[Fit]:
    """Adds each stage whose numbers mend the dump, and the causes that those numbers suggest."""
    if sample.model.reach == "channel":
        plain = list(_tried(sample, plain_errors, "accumulation"))
        return with_evidence(sample, [*fits, *rows_summed(sample), *plain], plain, False)
    by_rows = stages.by_rows(sample, op)
    skips_columns = by_rows and sample.model.needs_whole_rows
    by_columns = [] if skips_columns else list(stages.by_columns(sample, op))
    stage = next((each.cause.stage for each in (by_rows, *by_columns) if each), None)
    plain = list(_tried(sample, plain_errors, stage or "affine"))
    fits = [*fits, *plain, *by_columns]
    if by_rows:
        namers = [row_sums.wrong_count, row_sums.partial_sum, row_sums.mixed_rows]
        fits += stages.scaled_terms(sample, op)
        fits += [*row_sums.named_sums(sample, op, namers), by_rows]
    else:
        fits += stages.by_shards(sample, op)
    is_too_short = sample.got.shape[1] <= _MOST_NUMBERS_OF_A_ROW
    return with_evidence(sample, fits, plain, bool(by_rows) or is_too_short)
