"""The model of layernorm, rmsnorm and groupnorm. docs/diagnosing.md derives its bounds.

It shares no arithmetic with the kernels, so it can judge them too.
"""

import math
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.model import Expected, Parts, Reach, extremes
from tensorop_cli.analysis.precision import PRECISIONS, rounded
from tensorop_cli.analysis.rows import Arrays
from tensorop_cli.analysis.sums import LONGEST_RUN, Arithmetic, RowSum, row_sum
from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.store.tensor import HostArray

_REACH: dict[str, Reach] = {"mean": "row", "rstd": "row", "dweight": "channel", "dbias": "channel"}
_MOST_ROWS_SUMMED_IN_HALF = 256
_ZERO = np.zeros((1, 1))


class Measures(NamedTuple):
    """Rows normalise as `((x * scale - shift) - offset) * gain`. The scale is a power of two."""

    width: int
    low: HostArray
    high: HostArray
    scale: HostArray
    shift: HostArray
    offset: HostArray
    gain: HostArray
    spread: HostArray
    """The standard deviation, or without centring the root mean square."""
    mean_error: HostArray
    """What a sound kernel's mean may be off by, times rstd."""
    rstd_error: HostArray
    """Relative."""
    g_mean: HostArray = _ZERO
    gh_mean: HostArray = _ZERO
    g_size: HostArray = _ZERO
    gh_size: HostArray = _ZERO

    @property
    def mean(self) -> HostArray:
        return (self.shift + self.offset) / self.scale  # type: ignore[no-any-return]

    @property
    def rstd(self) -> HostArray:
        return self.gain * self.scale

    @property
    def variance(self) -> HostArray:
        return self.spread**2

    @property
    def condition(self) -> HostArray:
        """How many times the mean is larger than the spread."""
        return np.abs(self.shift) * np.abs(self.gain)

    def normalised(self, x: HostArray) -> HostArray:
        return (x * self.scale - self.shift - self.offset) * self.gain  # type: ignore[no-any-return]

    def restated(self, mean: HostArray | None, rstd: HostArray) -> "Measures":
        """With the statistics that some other kernel used. None keeps the mean."""
        gain = rstd / self.scale
        changed = self._replace(gain=gain, mean_error=self.mean_error * np.abs(gain / self.gain))
        return changed if mean is None else changed._replace(shift=mean * self.scale, offset=_ZERO)


class Normalisation(NamedTuple):
    output: str
    eps: float
    centred: bool
    arithmetic: Arithmetic
    rstd_holds_variance: bool = False
    terms: int = 1
    """How many each value of dweight or dbias sums."""
    samples: int = 1
    """How many rows those terms come from."""

    @property
    def reach(self) -> Reach:
        return _REACH.get(self.output, "element")

    @property
    def is_gradient(self) -> bool:
        return self.output.startswith("d")

    def measure(self, parts: Parts) -> Measures:
        measures = self._moments(parts)
        first = next(iter(parts()))
        if "rstd" in first:
            saved = first["rstd"]
            rstd = 1 / np.sqrt(saved + self.eps) if self.rstd_holds_variance else saved
            measures = measures._replace(
                scale=_ZERO + 1,
                shift=first.get("mean", _ZERO),
                offset=_ZERO,
                gain=rstd,
                mean_error=_ZERO,
                rstd_error=_ZERO + 4 * self.arithmetic.u,
            )
        elif self.is_gradient and self.arithmetic.half:
            # The forward pass may have saved its statistics in the half dtype.
            mean, rstd = measures.mean, measures.rstd
            mean_lost, rstd_lost = (
                np.abs(rounded(each, self.arithmetic.dtype) - each) for each in (mean, rstd)
            )
            measures = measures._replace(
                mean_error=2 * measures.mean_error + mean_lost * rstd,
                rstd_error=2 * measures.rstd_error + rstd_lost / rstd,
            )
        return self.with_gradient_sums(parts, measures)

    def with_gradient_sums(self, parts: Parts, measures: Measures) -> Measures:
        if self.output != "dx":
            return measures
        sums = [_ZERO] * 4
        for part in parts():
            g = part["dy"] * part.get("weight", 1.0)
            gh = g * measures.normalised(part["x"])
            terms = (g, gh, np.abs(g), np.abs(gh))
            sums = [total + row_sum(each) for total, each in zip(sums, terms, strict=True)]
        g_mean, gh_mean, g_size, gh_size = (total / measures.width for total in sums)
        g_mean = g_mean if self.centred else _ZERO
        return measures._replace(g_mean=g_mean, gh_mean=gh_mean, g_size=g_size, gh_size=gh_size)

    def telling(self, measures: Measures) -> tuple[HostArray, ...]:
        return measures.rstd, measures.condition, np.maximum(measures.high, -measures.low)

    def expect(self, arrays: Arrays, measures: Measures) -> Expected:
        if self.reach == "row":
            return self._statistic(measures)
        u, v, half = self.arithmetic.u, self.arithmetic.v, self.arithmetic.half
        h = measures.normalised(arrays["x"])
        if self.reach == "channel":
            return self._terms(arrays["dy"], h, measures)
        # The second term is that of `x * rstd - mean * rstd`; the third, of a mean kept in half.
        condition = measures.condition
        shifted = measures.mean_error + 4 * u * condition + half * np.minimum(condition, 1)
        if "slack" in arrays:
            shifted = shifted + arrays["slack"] * measures.rstd
        if self.output == "dx":
            return self._dx(arrays, h, shifted, measures)
        weight, bias = arrays.get("weight", 1.0), arrays.get("bias", _ZERO)
        y = h * weight + bias
        relative = (
            measures.rstd_error + (2 + sum(name in arrays for name in ("weight", "bias"))) * v
        )
        h_error = np.abs(h) * relative + (shifted + self.arithmetic.tiny)
        floor = v * np.abs(bias) + self.arithmetic.tiny
        return Expected(y, h_error * np.abs(weight) + v * np.abs(y) + floor)

    def summed(self, total: HostArray, error: HostArray) -> Expected:
        """A channel's value, from the sum of its terms and the error of those."""
        drift = self.arithmetic.u * min(self.terms, LONGEST_RUN) / 4
        relative = self.arithmetic.sum_error(self.terms) + drift + 2 * self.arithmetic.v
        relative += self._running_sum_error
        return Expected(total, error + relative * np.abs(total) + self.arithmetic.tiny)

    @property
    def _running_sum_error(self) -> float:
        """PyTorch's CPU kernels add up the rows' shares of a gradient in its own half dtype."""
        return self.arithmetic.half * math.sqrt(min(self.samples, _MOST_ROWS_SUMMED_IN_HALF))

    def _moments(self, parts: Parts) -> Measures:
        u, accumulator = self.arithmetic.u, self.arithmetic.accumulator
        width, low, high = extremes(parts)
        scale = np.ldexp(1.0, -np.clip(np.frexp(np.maximum(high, -low))[1], -900, 1000))
        shift = offset = drift = slack = _ZERO
        if self.centred:
            total = RowSum(accumulator)
            for part in parts():
                total.add(part["x"] * scale)
            shift, drift = total.total / width, total.drift / width
        squares = RowSum(accumulator)
        for part in parts():
            deviations = part["x"] * scale - shift
            squares.add(np.square(deviations))
            if self.centred:
                offset = offset + row_sum(deviations) / width
            if "slack" in part:
                slack = slack + row_sum(np.square(part["slack"] * scale)) / width
        spread = np.sqrt(np.maximum(squares.total / width - offset**2, 0))
        offset = np.where(np.isfinite(offset), offset, 0)
        floor = math.sqrt(self.eps) * scale
        gain = 1 / np.hypot(spread, floor)

        rounding, inherited = self.arithmetic.sum_error(width), np.sqrt(slack) * gain
        mean_error = (rounding * np.hypot(shift, spread) + 2 * drift) * gain * self.centred
        variance_error = (
            rounding * (spread * gain) ** 2
            + 2 * squares.drift / width * gain * gain
            + mean_error**2
            + 8 * u * np.abs(shift) * gain
            # Frameworks pass eps as a float32, to float64 kernels too.
            + PRECISIONS[FLOAT32].roundoff * (floor * gain) ** 2
        )
        errors = mean_error + inherited * self.centred, variance_error / 2 + 4 * u + inherited
        return Measures(width, low, high, scale, shift, offset, gain, spread / scale, *errors)

    def _statistic(self, measures: Measures) -> Expected:
        v, tiny = self.arithmetic.v, self.arithmetic.tiny
        if self.output == "mean":
            value, error = measures.mean, measures.mean_error / measures.gain / measures.scale
        elif self.rstd_holds_variance:
            value, error = measures.variance, 2 * measures.rstd_error / measures.rstd**2
        else:
            value, error = measures.rstd, measures.rstd * measures.rstd_error
        return Expected(value, error + 2 * v * np.abs(value) + tiny)

    def _dx(self, arrays: Arrays, h: HostArray, shifted: HostArray, m: Measures) -> Expected:
        v, rounding = self.arithmetic.v, self.arithmetic.sum_error(m.width)
        g = arrays["dy"] * arrays.get("weight", 1.0)
        dx = (g - m.g_mean - h * m.gh_mean) * m.rstd
        # Terms that were rounded to half before they were summed.
        rounding += 2 * self.arithmetic.half * min(1, 4 / math.sqrt(m.width))
        g_error = rounding * m.g_size * self.centred + 3 * v * np.abs(m.g_mean)
        gh_error = (
            rounding * m.gh_size
            + self.arithmetic.sum_error(m.width) * m.condition * m.g_size
            + m.mean_error * np.abs(m.g_mean)
            + (2 * m.rstd_error + 4 * v) * np.abs(m.gh_mean)
        )
        if "slack" in arrays:
            gh_error = gh_error + 2 * m.rstd_error * (m.g_size + m.gh_size)
        along_h = (np.abs(h) + shifted) * gh_error + shifted * np.abs(m.gh_mean)
        inside = 3 * v * np.abs(g) + g_error + along_h
        bound = inside * np.abs(m.rstd) + (m.rstd_error + v) * np.abs(dx)
        return Expected(dx, bound + self.arithmetic.tiny)

    def _terms(self, dy: HostArray, h: HostArray, measures: Measures) -> Expected:
        # Partial sums wander to a few times the root of the sum of squares.
        walk = 6 * self.arithmetic.sum_error(self.terms)
        rounding = walk + 6 * self.arithmetic.half + 1.5 * self._running_sum_error
        if self.output == "dbias":
            return Expected(dy, rounding * np.abs(dy))
        terms = dy * h
        bound = rounding * np.abs(terms) + walk * measures.condition * np.abs(dy)
        return Expected(terms, bound, (dy * measures.mean_error, terms * measures.rstd_error))
