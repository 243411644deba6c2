"""Setting someone's values against the right ones, element by element."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.precision import PRECISIONS, ulps_apart
from tensorop_cli.analysis.rows import in_shape, numbers
from tensorop_cli.analysis.subject import Piece, Subject, sweep
from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.store.tensor import HostArray, Tensor


class Rule(NamedTuple):
    """With no tolerance, the model's bound decides."""

    tolerance: Tolerance | None = None
    computed: bool = True
    """The right values come from an op, and are not yet rounded to any dtype."""


class Judged(NamedTuple):
    """`error` is 0 where NaNs or infinities agree, and infinite where they do not."""

    got: HostArray
    want: HostArray
    error: HostArray
    excess: HostArray
    """The error as a multiple of what is allowed: above 1 for a mismatch."""


def judge(
    got: HostArray, want: HostArray, bound: HostArray, dtype: DType | None, rule: Rule
) -> Judged:
    if dtype is None:
        error = _integer_distance(got, want)
        return Judged(got, want, error, np.where(error > 0, np.inf, 0.0))
    got, want = (each if each.dtype.kind in "fc" else each.astype(float) for each in (got, want))
    error = np.abs(got - want)
    if not np.isfinite(error.max()):
        if rule.computed:
            want = np.where(_excused(got, want, bound, dtype), got, want)
        agree = (got == want) | (np.isnan(got) & np.isnan(want))
        error = np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))
    if rule.tolerance is None:
        excess = error / bound
    else:
        rtol, atol, ulps = rule.tolerance.for_dtype(dtype)
        excess = error / ((atol or 0.0) + np.abs(want) * (rtol or 0.0))
        if ulps is not None:
            steps = np.where(np.isinf(error), np.inf, ulps_apart(got, want, dtype))
            excess = np.fmin(excess, steps / ulps)
    if np.isnan(excess.max()):
        excess = np.where(np.isnan(excess), np.where(error == 0, 0.0, np.inf), excess)
    return Judged(got, want, error, excess)


def judged_pieces(
    subject: Subject,
    got: Tensor,
    rule: Rule,
    runtime: Runtime,
    advance: Callable[[int], None] = lambda elements: None,
) -> Iterator[tuple[Piece, Judged]]:
    """`got` has as many values as the subject's output."""
    beside = {"got": in_shape(got, subject.placed, runtime)}
    for piece in sweep(subject, beside, runtime, advance):
        values = numbers(beside["got"].tile(piece.box))
        yield piece, judge(values, piece.want, piece.bound, subject.dtype, rule)


def _excused(got: HostArray, want: HostArray, bound: HostArray, dtype: DType) -> HostArray:
    """Results too large for the dtype, and those of rows that hold a NaN or an infinity."""
    if got.dtype.kind == "c" or want.dtype.kind == "c":
        return np.zeros(got.shape, bool)
    overflowed = np.isinf(got) & (want * np.sign(got) + bound > PRECISIONS[dtype].largest)
    tainted = (np.isnan(got) & np.isinf(want)) | (np.isinf(got) & np.isnan(want))
    return overflowed | tainted  # type: ignore[no-any-return]


def _integer_distance(a: HostArray, b: HostArray) -> HostArray:
    """In two halves, since float64 cannot tell neighbouring 64-bit integers apart."""
    wide = (each if each.dtype == np.uint64 else each.astype(np.int64) for each in (a, b))
    (a_high, a_low), (b_high, b_low) = (
        (each.astype(float) for each in np.divmod(values, 2**32)) for values in wide
    )
    return np.abs((a_high - b_high) * 2**32 + (a_low - b_low))  # type: ignore[no-any-return]
