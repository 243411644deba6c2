"""The models of softmax and its gradient. check/README.md derives their bounds."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tensorop_cli.check.lazy import computed
from tensorop_cli.check.model import Expected, Gather, Measuring, Model
from tensorop_cli.check.row_fit import fit_rows
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sums import RowSum, row_sum
from tensorop_cli.core.scaled import two_sum
from tensorop_cli.tensors.tensor import HostArray

_USELESS_ERROR = 0.1
# The relative error, shared by a row, from which its bound is called wide.
_WIDE = 1e-3
_MOST_OF_LOGSUMEXP = 0.5


class Exponentials(NamedTuple):
    """With `s = scale * x`, each row's `max(s)` and `total = sum(exp(s - maximum))`."""

    width: int
    maximum: HostArray
    total: HostArray
    dropped: HostArray
    """What rounding took from the total, which a logarithm near 0 would miss."""
    error: HostArray
    """Of a sound kernel's total, relatively."""


@dataclass(frozen=True, kw_only=True)
class SoftmaxModel(Model):
    scale: float
    log: bool
    undefined: ClassVar[str] = "rows that are all -inf"

    @property
    def needs_whole_rows(self) -> bool:
        return True

    @property
    def scale_rounds(self) -> bool:
        """Whether the scale is not a power of two."""
        return abs(math.frexp(self.scale)[0]) != 0.5

    def measure(self, width: int, operands: Collection[str]) -> Measuring[Exponentials]:
        (maximum,) = yield Gather(
            lambda tile: (self.logits(tile).max(axis=1, keepdims=True),), (np.maximum,)
        )

        def sums_of(tile: Arrays) -> tuple[RowSum, HostArray, HostArray, HostArray]:
            apart = self.logits(tile) - maximum
            terms, is_maximum = np.exp(apart), apart == 0
            return (
                RowSum(terms, self.arithmetic.accumulator),
                row_sum(np.where(is_maximum, 0, terms)),
                is_maximum.sum(axis=1, keepdims=True),
                row_sum(_times(terms, self._exponent_error(tile, apart, maximum))),
            )

        terms, others, maxima, errors = yield Gather(sums_of)
        total, dropped = two_sum(others, maxima.astype(float))
        in_sum = self.arithmetic.sum_error(width) + (2 * terms.drift + errors) / total
        return Exponentials(width, maximum, total, dropped, in_sum + 2 * self.arithmetic.half)

    def expect(self, arrays: Arrays, measures: Exponentials) -> Expected:
        a, apart = self.arithmetic, self.logits(arrays) - measures.maximum
        log_total = np.log(measures.total)
        own = self._exponent_error(arrays, apart, measures.maximum)
        error = own + measures.error + 2 * a.u * np.abs(log_total)
        if self.log:
            value = apart - (log_total + np.nan_to_num(measures.dropped / measures.total))
            bound = error + a.half * np.abs(log_total) + a.v * np.abs(value) + a.tiny
            return Expected(value, np.where(np.isinf(value), a.tiny, bound))
        value = np.exp(apart) / measures.total
        bound = np.minimum(_times(value, np.expm1(np.minimum(error + 2 * a.v, 50))), 1) + a.tiny
        return Expected(value, np.where(measures.maximum == -np.inf, np.inf, bound))

    def earned_bound(
        self, arrays: Arrays, measures: Exponentials, got: HostArray, lost: HostArray
    ) -> HostArray | None:
        """However far its large logits were rounded, a row's probabilities sum to 1."""
        a, n = self.arithmetic, measures.width
        of_maximum = np.asarray(self._logit_rounding * np.abs(measures.maximum))
        wide = np.isfinite(of_maximum) & (of_maximum > max(_WIDE, 4 * a.half))
        if got.shape[1] < n or not wide.any():
            return None
        # A kernel that subtracts logsumexp rounds that, as it does the maximum.
        logits = a.dtype.rounded(np.asarray(self.logits(arrays)))
        logsumexp = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        rounding = np.fmax(
            np.abs(a.dtype.rounded(logsumexp) - logsumexp),
            np.minimum(a.u * np.abs(logsumexp), _MOST_OF_LOGSUMEXP),
        )
        allowed = np.fmax(np.minimum(of_maximum, _USELESS_ERROR), rounding)
        allowed = allowed + n * (a.u + a.tiny) + a.v * (4 + 2 * math.log(n))
        want, got = computed(self.expect(arrays, measures).value, got)
        least, most = (row_sum(np.exp(e) if self.log else e) for e in (got - lost, got + lost))
        is_off = (least > np.exp(allowed)) | (most < np.exp(-allowed))
        strict = allowed + a.v * np.abs(want) if self.log else allowed * want + a.tiny
        return np.where(wide & is_off, strict, np.inf)

    @property
    def _logit_rounding(self) -> float:
        return 2 * self.arithmetic.u + self.arithmetic.half * self.scale_rounds

    def logits(self, arrays: Arrays) -> HostArray:
        return self.scale * arrays["x"]

    def row_scores(self, measures: Exponentials) -> tuple[HostArray, ...]:
        return measures.maximum, -measures.maximum, measures.total

    def ill_conditioned(self, measures: Exponentials) -> int:
        return int((measures.error > _USELESS_ERROR).sum())

    def _exponent_error(self, arrays: Arrays, apart: HostArray, maximum: HostArray) -> HostArray:
        """Of `s - maximum`, with that of exp itself as a change in its argument."""
        a, rounding = self.arithmetic, self._logit_rounding
        # Logits that equal the maximum round alike and cancel, as in a fully masked row.
        # So where their error is large, most of it is moved to the others.
        of_maximum = rounding * np.abs(maximum)
        kept = np.minimum(of_maximum, _USELESS_ERROR)
        of_others = rounding * np.abs(self.logits(arrays)) + (of_maximum - kept)
        of_logits = np.where(apart == 0, kept, of_others)
        error: HostArray = 4 * a.u + of_logits + (3 * a.u + a.half) * np.abs(apart)
        return error + abs(self.scale) * arrays["slack"] if "slack" in arrays else error


class GradientSum(NamedTuple):
    """Each row's `sum(dy * y)`, or for logsoftmax `sum(dy)`, and a sound kernel's error in it."""

    width: int
    total: HostArray
    error: HostArray


@dataclass(frozen=True, kw_only=True)
class SoftmaxGradientModel(Model):
    """The operand x holds y."""

    scale: float
    log: bool
    data: ClassVar[tuple[str, ...]] = ("x", "dy")

    def measure(self, width: int, operands: Collection[str]) -> Measuring[GradientSum]:
        a = self.arithmetic

        def sums_of(tile: Arrays) -> tuple[RowSum, HostArray, HostArray]:
            terms = self.summands(tile)
            errors = np.abs(terms) * a.sum_error(width)
            if "slack" in tile and not self.log:
                errors = errors + np.abs(tile["dy"]) * tile["slack"]
            return RowSum(terms, a.accumulator), row_sum(errors), row_sum((a.half * terms) ** 2)

        terms, errors, roundings = yield Gather(sums_of)
        error = errors + 2 * terms.drift + a.half * np.abs(terms.total)
        if not self.log:
            error = error + 3 * np.sqrt(roundings) + a.tiny * math.sqrt(width)
        return GradientSum(width, terms.total, error)

    def expect(self, arrays: Arrays, measures: GradientSum) -> Expected:
        a, y, dy, total = self.arithmetic, arrays["x"], arrays["dy"], measures.total
        share, slack = self.shares(arrays), arrays.get("slack", 0.0)
        if self.log:
            value = dy - share * total
            relative = a.u * (4 + 2 * np.abs(y)) + 2 * a.v + slack
            bound = (_times(share, relative) + a.tiny) * np.abs(total) + a.u * np.abs(dy)
        else:
            value = y * (dy - total)
            bound = a.v * np.abs(y) * (np.abs(dy) + np.abs(total)) + slack * np.abs(dy - total)
        bound = bound + np.abs(share) * measures.error + 2 * a.v * np.abs(value) + 2 * a.tiny
        return Expected(self.scale * value, abs(self.scale) * bound + a.tiny)

    def earned_bound(
        self, arrays: Arrays, measures: GradientSum, got: HostArray, lost: HostArray
    ) -> HostArray | None:
        """Where dy's mean dwarfs its spread, a wrong sum still leaves the other term as it is."""
        if self.log:
            return None
        y, dy, total = arrays["x"], arrays["dy"], measures.total
        least = max(_WIDE, 16 * self.arithmetic.half) * row_sum(np.abs(y * (dy - total)))
        if not (wide := np.asarray(measures.error * row_sum(np.abs(y)) > least)).any():
            return None
        strict = self.expect(arrays, measures._replace(error=0 * measures.error)).bound
        y, dy, got, strict = computed(y, dy, got, strict)
        fit = fit_rows(got, self.scale * y * dy, [y])
        reach = fit.moved_by(strict + 2 * self.arithmetic.v * np.abs(got) + lost)
        return np.where(wide & (np.abs(fit.factor - 1) > reach), strict, np.inf)

    def summands(self, arrays: Arrays) -> HostArray:
        return arrays["dy"] if self.log else arrays["dy"] * arrays["x"]

    def shares(self, arrays: Arrays) -> HostArray:
        """The probabilities: how much of the sum each element of `dx / scale` loses."""
        return np.exp(arrays["x"]) if self.log else arrays["x"]

    def row_scores(self, measures: GradientSum) -> tuple[HostArray, ...]:
        return (np.abs(measures.total),)


def _times(share: HostArray, error: HostArray) -> HostArray:
    """A share of 0, as -inf has, takes none of an infinite error."""
    return np.where(share == 0, 0.0, share * error)
