"""The model of the normalisations. check/README.md derives its bounds.

It shares no arithmetic with the kernels, so it can judge them too.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.lazy import rounded
from tensorop_cli.check.model import (
    EXTREMES,
    Expected,
    Gather,
    Measuring,
    Model,
    ModelVariant,
    Reach,
    safe_scale,
)
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sums import LONGEST_RUN, RowSum, row_sum
from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType, coarser
from tensorop_cli.ops.normalise.recipe import Update
from tensorop_cli.tensors.tensor import HostArray

RUNNING = ("running_mean", "running_var")
_REACH: dict[str, Reach] = {"mean": "row", "rstd": "row", "dweight": "channel", "dbias": "channel"}
_REACH |= dict.fromkeys(RUNNING, "row")
_MOST_ROWS_SUMMED_IN_HALF = 256
# A bound this wide, in units of the row's spread, checks little.
_TOO_WIDE = 0.1
_ZERO = np.zeros((1, 1))


def _of_each_row(*names: str) -> Gather:
    """Operands that have one value a row. An absent one is 0."""
    return Gather(
        lambda tile: tuple(tile.get(name, _ZERO).copy() for name in names),
        [lambda left, _: left] * len(names),
    )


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
    from_mean: HostArray = _ZERO
    """The part of `rstd_error` that comes of taking the squares about a wrong mean."""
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


@dataclass(frozen=True, kw_only=True)
class NormaliseModel(Model):
    data = ("x", "dy", "residual", "dsum")
    scaled_by = "weight"
    added_last = "bias"
    summed_like = "weight"

    output: str
    eps: float
    centred: bool
    rstd_holds_variance: bool = False
    terms: int = 1
    """How many each value of dweight or dbias sums."""
    samples: int = 1
    """How many rows those terms come from."""
    weight_offset: float = 0.0
    sum_dtype: DType | None = None
    """That of `x + residual`, if there is a residual."""
    rounds_sum: bool = False
    frozen: bool = False
    """The statistics are constants, as batchnorm's are in inference."""
    uses_running: bool = False
    """They are the running ones, and were not saved by a forward pass."""
    update: Update | None = None
    sums_rows_in_half: bool = False
    """PyTorch's CPU kernels add up the rows' shares of a gradient in its own half dtype."""
    half_statistics: bool = False
    """PyTorch's batchnorm and instancenorm round theirs to half, if every input is half."""

    @property
    def reach(self) -> Reach:
        return _REACH.get(self.output, "element")

    @property
    def is_gradient(self) -> bool:
        return self.output.startswith("d")

    @property
    def when_empty(self) -> float:
        return math.nan if self.reach == "row" else 0.0

    @property
    def needs_whole_rows(self) -> bool:
        return self.output == "dx" and not self.frozen

    @property
    def allows_half_sums(self) -> bool:
        return self.sums_rows_in_half and self.reach == "channel"

    def effective(self, arrays: Arrays) -> Arrays:
        """`x` becomes what is normalised, and `weight` what multiplies it.

        The stored ones stay as `addend` and `stored_weight`, so this may be applied again.
        """
        arrays = dict(arrays)
        if self.sum_dtype:
            total = arrays.setdefault("addend", arrays["x"]) + arrays["residual"]
            arrays["x"] = rounded(total, self.sum_dtype) if self.rounds_sum else total
        if self.weight_offset:
            stored = arrays.setdefault("stored_weight", arrays["weight"])
            arrays["weight"] = stored + self.weight_offset
        if self.uses_running:
            arrays["mean"] = arrays["running_mean"]
            arrays["rstd"] = 1 / np.sqrt(arrays["running_var"] + self.eps)
        return arrays

    def effective_side(self, name: str, stored: HostArray) -> HostArray:
        return stored + self.weight_offset * (name == "weight")

    def with_operand(self, arrays: Arrays, name: str, values: HostArray) -> Arrays:
        changed = arrays | {"addend" if name == "x" and self.sum_dtype else name: values}
        if name not in self.data:
            return self.effective(
                changed
                | ({"stored_weight": values} if name == "weight" and self.weight_offset else {})
            )
        kept = {n: a for n, a in arrays.items() if n in ("weight", "rstd")}
        return self.effective(changed) | kept

    def variant(self, inputs_as: DType | None) -> ModelVariant | None:
        dtype = self.sum_dtype and coarser(self.sum_dtype, inputs_as or self.sum_dtype)
        if dtype in (None, FLOAT64) or self.output in ("sum", "dbias"):
            return None
        readings = (
            ("exact", "the kernel normalises x + residual without rounding it"),
            ("rounded", f"the kernel rounds x + residual to {dtype} before it normalises"),
            (
                "either",
                "this cannot tell whether the kernel rounds x + residual first" * self._is_main,
            ),
        )
        return ModelVariant(
            replace(self, sum_dtype=dtype, rounds_sum=True), "residual_sum", readings
        )

    @property
    def _is_main(self) -> bool:
        return self.output in ("y", "dx")

    def measure(self, width: int, operands: Collection[str]) -> Measuring[Measures]:
        measures = yield from self._moments(width)
        if "rstd" in operands or self.uses_running:
            mean, saved, variance = yield _of_each_row("mean", "rstd", "running_var")
            rstd = 1 / np.sqrt(saved + self.eps) if self.rstd_holds_variance else saved
            measures = measures._replace(
                scale=_ZERO + 1,
                shift=mean,
                offset=_ZERO,
                gain=rstd,
                mean_error=_ZERO,
                from_mean=_ZERO,
                rstd_error=_ZERO + 4 * self.arithmetic.u,
            )
            if self.uses_running:
                # Frameworks pass eps as a float32.
                error = measures.rstd_error + FLOAT32.bits.roundoff * self.eps * rstd**2
                measures = measures._replace(spread=np.sqrt(variance), rstd_error=error)
        elif self.arithmetic.half and (self.is_gradient or self.half_statistics):
            # The forward pass may have saved its statistics in the half dtype.
            mean, rstd = measures.mean, measures.rstd
            mean_lost, rstd_lost = (
                np.abs(rounded(each, self.arithmetic.dtype) - each) for each in (mean, rstd)
            )
            # It may then have taken the variance about that mean.
            about_it = (mean_lost * rstd) ** 2 * self.half_statistics
            measures = measures._replace(
                mean_error=2 * measures.mean_error + mean_lost * rstd,
                rstd_error=2 * measures.rstd_error + rstd_lost / rstd + about_it,
                from_mean=2 * measures.from_mean + about_it,
            )
        return (yield from self.with_gradient_sums(measures))

    def with_gradient_sums(self, measures: Measures) -> Measuring[Measures]:
        if not self.needs_whole_rows:
            return measures

        def sums_of(tile: Arrays) -> tuple[HostArray, ...]:
            g = tile["dy"] * tile.get("weight", 1.0)
            gh = g * measures.normalised(tile["x"])
            return tuple(map(row_sum, (g, gh, np.abs(g), np.abs(gh))))

        sums = yield Gather(sums_of)
        g_mean, gh_mean, g_size, gh_size = (total / measures.width for total in sums)
        g_mean = g_mean if self.centred else _ZERO
        return measures._replace(g_mean=g_mean, gh_mean=gh_mean, g_size=g_size, gh_size=gh_size)

    def row_scores(self, measures: Measures) -> tuple[HostArray, ...]:
        return measures.rstd, measures.condition, np.maximum(measures.high, -measures.low)

    def ill_conditioned(self, measures: Measures) -> int:
        return int((measures.mean_error + measures.rstd_error > _TOO_WIDE).sum())

    def expect(self, arrays: Arrays, measures: Measures) -> Expected:
        if self.output in RUNNING:
            return self._updated(arrays[self.output][:, :1], measures)
        if self.reach == "row":
            return self._statistic(measures)
        u, v, half = self.arithmetic.u, self.arithmetic.v, self.arithmetic.half
        if self.output == "sum":
            floor = arrays.get("slack", 0.0) + self.arithmetic.tiny
            return Expected(arrays["x"], (u + v) * np.abs(arrays["x"]) + floor)
        h = measures.normalised(arrays["x"])
        if self.reach == "channel":
            return self._terms(arrays["dy"], h, measures)
        # The second term is that of `x * rstd - mean * rstd`; the third, of a mean kept in half.
        condition = measures.condition
        shifted = measures.mean_error + 4 * u * condition + half * np.minimum(condition, 1)
        if "slack" in arrays:
            shifted = shifted + arrays["slack"] * measures.rstd
        return self.elements(arrays, h, shifted, measures)

    def elements(
        self, arrays: Arrays, h: HostArray, shifted: HostArray, measures: Measures
    ) -> Expected:
        """Of y or dx. `shifted` is the error in `h` that does not grow with it."""
        v = self.arithmetic.v
        if self.output == "dx":
            return self._with_dsum(arrays, self._dx(arrays, h, shifted, measures))
        weight, bias = arrays.get("weight", 1.0), arrays.get("bias", _ZERO)
        y = h * weight + bias
        roundings = 2 + sum(name in arrays for name in ("weight", "bias", "stored_weight"))
        relative = measures.rstd_error + roundings * v
        h_error = np.abs(h) * relative + (shifted + self.arithmetic.tiny)
        floor = v * np.abs(bias) + self.arithmetic.tiny
        return Expected(y, h_error * np.abs(weight) + v * np.abs(y) + floor)

    def summed(self, total: HostArray, error: HostArray) -> Expected:
        drift = self.arithmetic.u * min(self.terms, LONGEST_RUN) / 4
        relative = self.arithmetic.sum_error(self.terms) + drift + 2 * self.arithmetic.v
        relative += self.running_sum_error
        return Expected(total, error + relative * np.abs(total) + self.arithmetic.tiny)

    @property
    def running_sum_error(self) -> float:
        rows = min(self.samples, _MOST_ROWS_SUMMED_IN_HALF)
        return self.arithmetic.half * math.sqrt(rows) * self.sums_rows_in_half

    def _moments(self, width: int) -> Measuring[Measures]:
        u, accumulator = self.arithmetic.u, self.arithmetic.accumulator
        low, high = yield EXTREMES
        scale = safe_scale(low, high)
        shift = drift = _ZERO
        if self.centred:
            (total,) = yield Gather(lambda tile: (RowSum(tile["x"] * scale, accumulator),))
            shift, drift = total.total / width, total.drift / width

        def about_the_mean(tile: Arrays) -> tuple[RowSum, HostArray, HostArray]:
            deviations = tile["x"] * scale - shift
            total = row_sum(deviations) if self.centred else _ZERO
            slack = row_sum(np.square(tile["slack"] * scale)) if "slack" in tile else _ZERO
            return RowSum(np.square(deviations), accumulator), total / width, slack / width

        squares, offset, slack = yield Gather(about_the_mean)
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
            + FLOAT32.bits.roundoff * (floor * gain) ** 2
        )
        rstd_error = variance_error / 2 + 4 * u + inherited
        errors = mean_error + inherited * self.centred, rstd_error, mean_error**2 / 2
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

    def _updated(self, old: HostArray, measures: Measures) -> Expected:
        """The batch's statistic has its own error. Each product, and their sum, is rounded."""
        assert self.update is not None
        kept, taken, unbiased = self.update
        of_mean, n = self.output == "running_mean", measures.width
        statistic = replace(self, output="mean" if of_mean else "rstd", rstd_holds_variance=True)
        new, error, _ = statistic._statistic(measures)
        taken *= 1 if of_mean else n / (n - unbiased)
        value, v = kept * old + taken * new, self.arithmetic.v
        # Frameworks pass the momentum as a float32, which moves its complement by as much.
        momentum = FLOAT32.bits.roundoff * (np.abs(old) + np.abs(new))
        products = 2 * v * (kept * np.abs(old) + taken * np.abs(new))
        return Expected(value, taken * error + products + momentum + self.arithmetic.tiny)

    def _with_dsum(self, arrays: Arrays, dx: Expected) -> Expected:
        if "dsum" not in arrays:
            return dx
        total = dx.value + arrays["dsum"]
        return Expected(total, dx.bound + 2 * self.arithmetic.v * np.abs(total))

    def _dx(self, arrays: Arrays, h: HostArray, shifted: HostArray, m: Measures) -> Expected:
        v, rounding = self.arithmetic.v, self.arithmetic.sum_error(m.width)
        g = arrays["dy"] * arrays.get("weight", 1.0)
        if self.frozen:
            dx = g * m.rstd
            return Expected(dx, (m.rstd_error + 4 * v) * np.abs(dx) + self.arithmetic.tiny)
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
        rounding = walk + 6 * self.arithmetic.half + 1.5 * self.running_sum_error
        if self.output == "dbias":
            return Expected(dy, rounding * np.abs(dy))
        terms = dy * h
        bound = rounding * np.abs(terms) + walk * measures.condition * np.abs(dy)
        return Expected(terms, bound, (dy * measures.mean_error, terms * measures.rstd_error))
