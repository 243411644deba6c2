"""The faults that a softmax kernel can have, and the probes that show them."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from tensorop_cli.check.diagnosis.coverage import unread_tail
from tensorop_cli.check.diagnosis.faults import Fault, Order, RecoveredSum, Sums, wrong_axis
from tensorop_cli.check.diagnosis.half_sums import half_accumulation
from tensorop_cli.check.diagnosis.overflow import half_overflow
from tensorop_cli.check.diagnosis.padding import padding_counted
from tensorop_cli.check.diagnosis.sides import run_twice
from tensorop_cli.check.probe_values import LONG_ROW, Aim, Elements, Values
from tensorop_cli.check.regression import Estimate, Term, Terms, recover
from tensorop_cli.check.results import UNKNOWN
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT16, FLOAT64, HALVES, DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.diagnosis.check import FormulaCheck
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.softmax.check import formulas, maximum, temperature, totals
from tensorop_cli.ops.softmax.check.model import SoftmaxGradientModel, SoftmaxModel
from tensorop_cli.ops.softmax.kernels.interface import Form
from tensorop_cli.tensors.tensor import HostArray

_WRONG_AXIS = wrong_axis("statistics", lambda axes: None if axes[1:] else f"--dim {axes[0]}")


class SoftmaxCheck(FormulaCheck):
    def __init__(self, form: Form) -> None:
        self._form = form

    def model(self, output: str, dtype: DType) -> SoftmaxModel:
        return SoftmaxModel(
            arithmetic=Arithmetic(dtype), scale=self._form.scale, log=self._form.log
        )

    def faults(self, subject: Subject) -> list[Fault]:
        aim = partial(_aim, self._form)
        negative = aim("negative", "padding: a zero would outweigh every logit", _negative)
        return [
            Fault(
                "max-not-subtracted",
                "statistics",
                (maximum.max_not_subtracted,),
                usual=maximum.max_not_subtracted,
                aims=(aim("large", "overflow and underflow in exp", _large),),
            ),
            Fault(
                "stale-maximum",
                "statistics",
                usual=maximum.usual_stale_maximum,
                aims=(aim("rising", "a maximum that rises along the row", _rising),),
            ),
            Fault(
                "wrong-temperature",
                "affine",
                (temperature.usual_temperatures, *[temperature.in_base_two] * self._form.log),
                (temperature.fitted_temperature,),
                usual=temperature.usual_temperatures,
            ),
            padding_counted(self, "statistics", negative),
            half_accumulation(self, "statistics", _stall_aims(self._form)),
            half_overflow(self, "statistics"),
            unread_tail("statistics"),
            Fault("not-finite", "arithmetic", fitted=(totals.log_of_softmax,) * self._form.log),
            Fault("applied-twice", "affine", changes=run_twice),
            Fault(UNKNOWN, "affine", (totals.other_form,)),
            _WRONG_AXIS,
        ]

    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        function = formulas.logsoftmax if self._form.log else formulas.softmax
        yield NamedFormula(function, {"x": sample.x, "scale": self._form.scale})

    def other_blocks(self, sample: Sample) -> Iterator[int]:
        return maximum.likeliest_block(sample)

    def row_terms(self, sample: Sample) -> Terms:
        return totals.row_terms(sample)

    def sums(self, sample: Sample) -> Iterator[Sums]:
        return totals.recovered_sums(sample)

    def orders(self, sample: Sample) -> Iterator[Order]:
        return totals.orders(sample)

    def before_last_rounding(self, sample: Sample) -> Iterator[HostArray]:
        return totals.before_last_rounding(sample)

    def error_sizes(self, sample: Sample) -> HostArray:
        """However its logits are rounded, a row sums to 1. These sizes test that sum."""
        return np.sqrt(sample.right.value) if _tests_the_sum(sample) else sample.right.bound

    def shared_roundings(self, sample: Sample) -> float:
        """The scale may be rounded, and the rounding of a row's largest logit shifts that row."""
        model, usual = totals.model_of(sample), super().shared_roundings(sample)
        if not model.scale_rounds or _tests_the_sum(sample):
            return usual
        want, bound, _ = sample.right
        shifts = sample.measures.maximum * (1 if model.log else want)
        usable = np.isfinite(want + shifts)
        shift, size = (np.linalg.norm((each / bound)[usable]) for each in (shifts, want))
        return 1 + usual * (1 + float(shift / size))


class GradientCheck(FormulaCheck):
    # All of one sign, so that a row's sum grows and an error in it shows.
    probe_sides = {"dy": lambda position, noise: 1 + noise / 2}  # noqa: RUF012

    def __init__(self, form: Form) -> None:
        self._form, self._summand = form, "dy" if form.log else "dy * y"

    def model(self, output: str, dtype: DType) -> SoftmaxGradientModel:
        form = self._form
        return SoftmaxGradientModel(arithmetic=Arithmetic(dtype), scale=form.scale, log=form.log)

    def faults(self, subject: Subject) -> list[Fault]:
        usual_scales = temperature.usual_temperatures
        return [
            Fault("wrong-temperature", "gradient", (usual_scales,), usual=usual_scales),
            half_accumulation(self, "gradient", _stall_aims(self._form)),
            half_overflow(self, "gradient"),
            unread_tail("gradient"),
            _WRONG_AXIS._replace(stage="gradient"),
        ]

    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        function = formulas.logsoftmax_backward if self._form.log else formulas.softmax_backward
        given = {"y": sample.x, "dy": sample.arrays["dy"], "scale": self._form.scale}
        yield from [NamedFormula(function, given)] * sample.has_whole_rows

    def row_terms(self, sample: Sample) -> Terms:
        model, total = sample.model, sample.measures.total
        assert isinstance(model, SoftmaxGradientModel)
        of_sum = f"term {'exp(y)' if model.log else 'y'} * sum({self._summand})"
        terms = [
            Term(f"term {self._summand}", model.scale * model.summands(sample.arrays)),
            Term(of_sum, -model.scale * model.shares(sample.arrays), total),
        ]
        return Terms("gradient", terms)

    def sums(self, sample: Sample) -> Iterator[Sums]:
        model, m = sample.model, sample.measures
        assert isinstance(model, SoftmaxGradientModel)

        @cache
        def found() -> Estimate:
            (error,) = recover(sample, Terms("gradient", self.row_terms(sample).terms[1:])).errors
            return Estimate(m.total + error.value, error.noise)

        each = RecoveredSum(self._summand, model.summands(sample.arrays), m.total, m.error, found)
        yield Sums("gradient", [each], lambda used: totals.with_totals(sample, used[0]), False)

    def before_last_rounding(self, sample: Sample) -> Iterator[HostArray]:
        yield sample.right.value

    def probe_shapes(self, rows: Rows) -> dict[str, Shape]:
        return {"x": rows.domain, "dy": rows.domain}


def _tests_the_sum(sample: Sample) -> bool:
    model = totals.model_of(sample)
    return model.scale_rounds and not model.log and sample.has_whole_rows


def _aim(form: Form, name: str, purpose: str, logits: Values, width: int | None = None) -> Aim:
    """`logits` gives the values after scaling."""

    def values(at: Elements) -> HostArray:
        limit = at.dtype.bits.largest
        return np.clip(logits(at) / (form.scale or 1), -limit, limit)

    return Aim(name, purpose, values, width)


def _stall_aims(form: Form) -> tuple[Aim, ...]:
    purpose = "sums that stall in half precision"
    return (
        _aim(form, "stall", purpose, _stall),
        _aim(form, "long", f"{purpose}, on long rows", _stall, LONG_ROW),
    )


def _large(at: Elements) -> HostArray:
    """Some rows are ordinary, and their being right shows that the formula is."""
    past_exp = 800 if at.dtype == FLOAT64 else 120
    logits: HostArray = at.by_row(past_exp, -past_exp, 0) + 2 * at.noise
    return logits


def _rising(at: Elements) -> HostArray:
    return at.by_row(6, 3, -4, 9) * (at.column / at.width - 0.5) + at.noise / 2


def _negative(at: Elements) -> HostArray:
    return at.by_row(-8, -5, -11) + at.noise


def _stall(at: Elements) -> HostArray:
    """The first term of a row's sum is 1, and each of the rest is too small to move that."""
    roundoff = (at.dtype if at.dtype in HALVES else FLOAT16).bits.roundoff
    small = np.log(at.by_row(0.8, 0.5, 0.65) * roundoff) + at.noise / 20
    return np.where(at.column == 0, 0.0, small)
