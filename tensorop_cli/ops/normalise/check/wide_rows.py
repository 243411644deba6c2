"""Rows whose mean so dwarfs their spread that the bound alone would pass zeros.

A sound kernel's error there comes from its mean, which shifts the row, and shrinks it to match.
A row of the dump that is not like that is allowed no error in the mean.
"""

from dataclasses import dataclass

import numpy as np

from tensorop_cli.check.lazy import computed
from tensorop_cli.check.model import Expected
from tensorop_cli.check.row_fit import fit_rows
from tensorop_cli.check.rows import Arrays
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.ops.normalise.check.model import Measures, NormaliseModel
from tensorop_cli.tensors.tensor import HostArray

# In units of the spread: the error in the mean from which a row is wide, and the most that any
# other rounding may leave there.
_WIDE, _MOST_ROUNDING = 1e-3, 0.25


@dataclass(frozen=True, kw_only=True)
class WideRowModel(NormaliseModel):
    def earned_bound(
        self, arrays: Arrays, measures: Measures, got: HostArray, lost: HostArray
    ) -> HostArray | None:
        has_rstd = self.output in ("y", "rstd", "running_var") or self.needs_whole_rows
        if not has_rstd or "slack" in arrays or not (wide := self._wide(measures)).any():
            return None
        if self.reach != "row":
            # Every long row is wide, and fitting it takes several times as long as judging it.
            strict = self._with_no_error_in_the_mean(arrays, measures)
            if (np.abs(got - strict.value) - strict.bound).max() <= 0:
                return None
        arrays = dict(zip(arrays, computed(*arrays.values()), strict=True))
        measures = Measures(*computed(*measures))
        test = self._statistic_test if self.reach == "row" else self._row_test
        unsound, bound = test(arrays, measures, np.asarray(got), lost)
        return np.where(wide & unsound, bound, np.inf)

    def factor_range(self, sample: Sample) -> tuple[float, float] | None:
        """What the rows' errors in rstd may leave on all of dweight."""
        m = sample.measures
        if self.output != "dweight" or "slack" in sample.arrays or not self._wide(m).any():
            return None
        # Where the terms cancel, what is left may be rounding alone.
        if np.linalg.norm(sample.right.value) < np.linalg.norm(sample.channel_terms()) / 10:
            return None
        own = _with_right_mean(m).rstd_error.max() + self.summed(np.ones(1), np.zeros(1)).bound[0]
        return float(_least_factor(m).min() * (1 - own)), float(1 + own)

    def _wide(self, m: Measures) -> HostArray:
        shift = m.mean_error + 4 * self.arithmetic.u * m.condition
        return np.asarray(shift > max(_WIDE, 4 * self.arithmetic.half))

    def _with_no_error_in_the_mean(self, arrays: Arrays, m: Measures) -> Expected:
        a, h = self.arithmetic, m.normalised(arrays["x"])
        # A row whose spread is below eps has little or nothing to lose.
        folded = np.minimum(4 * a.u * m.condition, _MOST_ROUNDING / (m.spread * m.rstd))
        shifted = folded + a.half * np.minimum(m.condition, 1)
        return self.elements(arrays, h, shifted, _with_right_mean(m)._replace(shift=0 * m.shift))

    def _statistic_test(
        self, arrays: Arrays, m: Measures, got: HostArray, lost: HostArray
    ) -> tuple[HostArray, HostArray]:
        """A wrong mean can only add to the variance."""
        want, strict, _ = self.expect(arrays, _with_right_mean(m))
        if self.output == "running_var" or self.rstd_holds_variance:
            return got + lost < want, strict
        return (got - lost > want) | (got + lost < (want - strict) * _least_factor(m)), strict

    def _row_test(
        self, arrays: Arrays, m: Measures, got: HostArray, lost: HostArray
    ) -> tuple[HostArray, HostArray]:
        a, h, least = self.arithmetic, m.normalised(arrays["x"]), _least_factor(m)
        strict = self._with_no_error_in_the_mean(arrays, m)
        weight = np.broadcast_to(arrays.get("weight", 1.0), got.shape)
        if self.output == "dx":
            values = got - arrays.get("dsum", 0.0)
            fit = fit_rows(values, arrays["dy"] * weight * m.rstd, [1.0, h])
            doubt = fit.doubt
        else:
            values, doubt = got - arrays.get("bias", 0.0), 0 * least
            fit = fit_rows(values, h * weight, [weight])
            shift = np.abs(row_sum((values - fit.factor * h * weight) * weight))
            shift = (shift + row_sum((strict.bound + lost) * np.abs(weight))) / row_sum(weight**2)
            # About its own mean, the row still has a mean square of 1.
            least = np.fmax(least, np.sqrt(1 - shift**2))
        # Roundings before the last shrink with the row.
        errors = strict.bound * np.clip(fit.factor, least, 1) + 2 * a.v * np.abs(got) + lost
        reach = doubt + fit.moved_by(errors)
        return (fit.factor < least - reach) | (fit.factor > 1 + reach), strict.bound


def _least_factor(m: Measures) -> HostArray:
    """On rstd, from the worst mean."""
    return 1 / np.hypot(1, m.mean_error)


def _with_right_mean(m: Measures) -> Measures:
    own = np.minimum(m.rstd_error - m.from_mean, _MOST_ROUNDING)
    return m._replace(mean_error=0 * m.mean_error, rstd_error=own)
