"""Setting someone's values against the right ones, element by element."""

from typing import NamedTuple

import numpy as np

from tensorop_cli.check.float8 import is_float8, last_rounding
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.tensors.tensor import HostArray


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
    (got, got_rest), (want, want_rest) = _as_float(got), _as_float(want)
    if rule.computed and is_float8(dtype):
        saturated = (np.abs(got) == dtype.bits.largest) & (want / got > 1)
        want = np.where(saturated, got, want)
    rest = got_rest if want_rest is None else -want_rest
    error = np.abs(got - want if rest is None else got - want + rest)
    if not np.isfinite(error.max()):
        excused = _excused(got, want, bound, dtype) if rule.computed else False
        want = np.where(excused, got, want) if rule.computed else want
        agree = excused | (np.isinf(got) & (got == want)) | (np.isnan(got) & np.isnan(want))
        error = np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))
    excess = error / allowance(want, bound, dtype, rule)
    if rule.tolerance and rule.tolerance.ulps is not None:
        steps = np.where(np.isinf(error), np.inf, ulps_apart(got, want, dtype))
        excess = np.fmin(excess, steps / rule.tolerance.ulps)
    if np.isnan(excess.max()):
        excess = np.where(np.isnan(excess), np.where(error == 0, 0.0, np.inf), excess)
    return Judged(got, want, error, excess)


def judge_piece(piece: Piece, subject: Subject, rule: Rule) -> Judged:
    return judge(piece.got, piece.want, piece.bound, subject.dtype, rule)


def allowance(want: HostArray, bound: HostArray, dtype: DType, rule: Rule) -> HostArray:
    """The error that passes, unless the rule allows some ULP too."""
    if rule.tolerance is None:
        rounds_last = rule.computed and is_float8(dtype)
        return bound + last_rounding(np.abs(want) + bound, dtype) if rounds_last else bound
    rtol, atol, _ = rule.tolerance.for_dtype(dtype)
    return (atol or 0.0) + np.abs(want) * (rtol or 0.0)


def ulp_factors(dtype: DType) -> tuple[float, float]:
    """One that makes the dtype's subnormals float64's, and one from float64's steps to its own."""
    return 2.0 ** (-1022 - dtype.bits.min_exponent), 2.0 ** (dtype.bits.digits - 53)


def ulps_apart(a: HostArray, b: HostArray, dtype: DType) -> HostArray:
    """How many of the dtype's steps lie between finite float64 values; a fraction off its grid."""
    if a.dtype.kind == "c" or b.dtype.kind == "c":
        return np.maximum(ulps_apart(a.real, b.real, dtype), ulps_apart(a.imag, b.imag, dtype))
    scale, step = ulp_factors(dtype)
    # Once scaled, the bits count steps from zero.
    from_a, from_b = ((np.abs(each) * scale).view(np.int64) for each in (a, b))
    steps: HostArray = np.abs(from_a - from_b).astype(np.float64)
    across = np.signbit(a) != np.signbit(b)
    steps[across] = from_a[across].astype(np.float64) + from_b[across]
    steps *= step
    return steps


def _excused(got: HostArray, want: HostArray, bound: HostArray, dtype: DType) -> HostArray:
    """Results too large for the dtype, and those of rows that hold a NaN or an infinity."""
    if got.dtype.kind == "c" or want.dtype.kind == "c":
        return np.zeros(got.shape, bool)
    overflowed = np.isinf(got) & (want * np.sign(got) + bound > dtype.bits.largest)
    if dtype.bits.specials != "ieee":
        overflowed = np.isnan(got) & (np.abs(want) + bound > dtype.bits.largest)
    tainted = (np.isnan(got) & np.isinf(want)) | (np.isinf(got) & np.isnan(want))
    undefined = np.isnan(want) & np.isinf(bound) & (got == 0)
    return overflowed | tainted | undefined  # type: ignore[no-any-return]


def _as_float(values: HostArray) -> tuple[HostArray, HostArray | None]:
    """With what 64-bit integers lose by it."""
    if values.dtype.kind in "fc":
        return values, None
    rounded = values.astype(float)
    if values.dtype.itemsize < 8:
        return rounded, None
    high, low = (each.astype(float) for each in np.divmod(values, 2**32))
    return rounded, high * 2**32 - rounded + low


def _integer_distance(a: HostArray, b: HostArray) -> HostArray:
    """In two halves, since float64 cannot tell neighbouring 64-bit integers apart."""
    wide = (each if each.dtype == np.uint64 else each.astype(np.int64) for each in (a, b))
    (a_high, a_low), (b_high, b_low) = (
        (each.astype(float) for each in np.divmod(values, 2**32)) for values in wide
    )
    return np.abs((a_high - b_high) * 2**32 + (a_low - b_low))  # type: ignore[no-any-return]
