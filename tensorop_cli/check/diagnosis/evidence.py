"""A cause with a fitted number is named only where the dump could have failed to fit it."""

import numpy as np

from tensorop_cli.check.diagnosis.faults import TIE, Fit
from tensorop_cli.check.diagnosis.half_sums import HALF_ACCUMULATION
from tensorop_cli.check.results import UNKNOWN, Freedom
from tensorop_cli.check.sample import Sample

_FITTED = (Freedom.ONE_NUMBER, Freedom.ANY_NUMBER, Freedom.EVERY_ROW)
# Each has dozens of forms. On one half-precision row, some form fits almost any factor.
_OF_MANY_FORMS = ("padding-counted", "stale-maximum", "wrong-count")
# An edited formula has a wider bound, which alone makes its misfit somewhat smaller.
_BEATS_PLAIN = 1.7
_LEAST_VALUES = _LEAST_ROWS = 3


def with_evidence(sample: Sample, fits: list[Fit], plain: list[Fit], by_rows: bool) -> list[Fit]:
    """`plain` are the fits of one factor or offset. `by_rows`: each row's own numbers fit too."""
    want, dtype = np.nan_to_num(sample.right.value), sample.subject.dtype
    if sample.bias_weights is not None:
        # The only evidence is the bias, so it must come from several elements.
        shares = np.abs(sample.bias_weights * want)
        if shares.sum() ** 2 < _LEAST_VALUES * np.square(shares).sum():
            return [each for each in fits if each.cause.id == UNKNOWN]
    rows = len({row.tobytes() for row in np.hstack([want, sample.got])})
    has_few_values = len(np.unique(want)) < _LEAST_VALUES
    is_one_rough_row = rows == 1 and dtype is not None and dtype.itemsize < 4
    as_plain = min((each.misfit for each in plain), default=np.inf)

    def fits_anything(fit: Fit) -> bool:
        cause, is_like_plain = fit.cause, has_few_values or as_plain <= fit.misfit * TIE
        if cause.id in _OF_MANY_FORMS and is_one_rough_row and is_like_plain:
            return True
        # Half-precision sums are simulated, and have a test of chance of their own.
        if cause.id in (UNKNOWN, HALF_ACCUMULATION) or cause.freedom not in _FITTED:
            return False
        # Whatever is wrong with one row's statistics, some eps or padding gives the same.
        if rows == 1 and by_rows and cause.stage == "statistics":
            return True
        return is_like_plain and (cause.freedom > Freedom.ONE_NUMBER or rows < _LEAST_ROWS)

    return [each for each in fits if not fits_anything(each)]


def unless_plain(sample: Sample, fits: list[Fit], plain: list[Fit]) -> list[Fit]:
    """Drops the edits of a formula that do no better than one factor or offset.

    On one or two rows every fault in the statistics is a factor. There an edit is kept if the
    dump is float32 or wider, whose digits it could not match by chance.
    """
    is_exact = sample.subject.dtype is not None and sample.subject.dtype.itemsize >= 4
    as_plain = min((each.misfit for each in plain), default=np.inf)
    is_believed = is_exact and len(np.unique(sample.right.value[:, :8], axis=0)) < _LEAST_ROWS
    return [
        fit
        for fit in fits
        if fit.misfit * _BEATS_PLAIN < as_plain
        or not np.isfinite(sample.got).all()
        or (is_believed and fit.cause.id != "operands-swapped")
    ]
