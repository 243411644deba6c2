"""The model of each output of a normalisation, and which faults apply to it."""

from collections.abc import Iterator, Mapping
from math import prod

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import Alternative, other_axes
from tensorop_cli.check.diagnosis.coverage import unread_tail
from tensorop_cli.check.diagnosis.faults import (
    Fault,
    OpCheck,
    Order,
    Quantity,
    Sums,
    changing,
    formula,
)
from tensorop_cli.check.diagnosis.half_sums import half_accumulation
from tensorop_cli.check.diagnosis.overflow import half_overflow
from tensorop_cli.check.diagnosis.padding import padding_counted
from tensorop_cli.check.diagnosis.sides import run_twice, side_faults
from tensorop_cli.check.probe_values import NARROW, overflow_aims, stall_aims
from tensorop_cli.check.regression import Terms
from tensorop_cli.check.results import UNKNOWN, Stage
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import HALVES, DType, result_float
from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.diagnosis.check import FormulaCheck
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.normalise.check import (
    eps,
    gradients,
    grouping,
    inputs,
    one_pass,
    orders,
    probes,
    running,
    statistics,
    variants,
)
from tensorop_cli.ops.normalise.check.formulas import formulas
from tensorop_cli.ops.normalise.check.model import RUNNING, NormaliseModel
from tensorop_cli.ops.normalise.check.wide_rows import WideRowModel
from tensorop_cli.ops.normalise.passes import Normalisation


class NormaliseCheck(FormulaCheck):
    probe_sides = probes.SIDES

    def __init__(
        self, passes: Normalisation, params: Mapping[str, object], like: str | None
    ) -> None:
        self._like = like
        self._passes, roles = passes, passes.units.roles
        self.channel_axis = roles.index("G") if "axis" not in params else None
        self._is_per_channel = params.keys().isdisjoint(("axis", "groups"))
        if "axis" in params:
            self.probe_params = {"axis": params["axis"], "normalized_shape": None}

    def model(self, output: str, dtype: DType) -> NormaliseModel:
        passes, recipe, work = self._passes, self._passes.recipe, self._passes.work()
        summed = [axis for axis, size in enumerate(work.outputs[output].shape) if size == 1]
        return WideRowModel(
            arithmetic=Arithmetic(dtype),
            output=output,
            eps=passes.how.eps,
            centred=passes.how.centred,
            rstd_holds_variance=recipe.rstd_holds_variance,
            weight_offset=recipe.weight_offset,
            sum_dtype=result_float(recipe.inputs["x"]) if "residual" in recipe.inputs else None,
            frozen=recipe.frozen,
            uses_running=recipe.frozen and "rstd" not in recipe.inputs,
            update=recipe.update,
            sums_rows_in_half=self._like == "torch",
            half_statistics=self._is_per_channel
            and all(each in HALVES for each in recipe.inputs.values()),
            terms=prod(work.domain[axis] for axis in summed),
            samples=prod(work.domain[axis] for axis in summed if axis not in work.reduced),
        )

    def faults(self, subject: Subject) -> list[Fault]:
        model, given = subject.model, subject.operands
        assert isinstance(model, NormaliseModel)
        if model.output in RUNNING:
            return running.UPDATE_FAULTS
        residual = Fault("residual-misapplied", "addressing", changes=inputs.residual_misapplied)
        if model.output == "sum":
            return [residual]
        measures = "rstd" not in given and not model.frozen
        has_eps = measures or model.uses_running
        table = [
            *_of_statistics(self, model, measures, has_eps),
            *((True, each) for each in side_faults(subject)),
            ("weight" in given, changing("one-plus-weight", "affine", inputs.one_plus_weight)),
            (model.output == "y", Fault("applied-twice", "affine", changes=run_twice)),
            (not {"residual", "dsum"}.isdisjoint(given), residual),
            (
                model.reach == "channel",
                Fault(UNKNOWN, "gradient", (), (gradients.mixed_summands,)),
            ),
            (
                model.frozen and model.output == "dx",
                Fault("gradient-term", "gradient", (gradients.terms_of_training,)),
            ),
            (has_eps, Fault("wrong-axis", "statistics", alternatives=self._other_rows)),
            (
                "running_mean" in given,
                Fault(UNKNOWN, "statistics", alternatives=running.other_mode),
            ),
        ]
        return [fault for applies, fault in table if applies]

    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        return formulas(sample)

    def may_overflow(self, sample: Sample) -> list[Quantity]:
        return statistics.may_overflow(sample)

    def row_terms(self, sample: Sample) -> Terms:
        return statistics.row_terms(sample)

    def column_terms(self, sample: Sample) -> Terms | None:
        return inputs.column_terms(sample)

    def sums(self, sample: Sample) -> Iterator[Sums]:
        return statistics.recovered_sums(sample)

    def orders(self, sample: Sample) -> Iterator[Order]:
        return orders.orders(sample)

    def shared_roundings(self, sample: Sample) -> float:
        return orders.shared_roundings(sample)

    def factor_range(self, sample: Sample) -> tuple[float, float] | None:
        assert isinstance(sample.model, WideRowModel)
        return sample.model.factor_range(sample)

    def follows_from(self, sample: Sample, other: Sample) -> bool:
        return statistics.follows_from(sample, other)

    def flags_for_shape(self, case: Case) -> str | None:
        more_axes = len(case.got.layout.shape) > len(case.subject.shape)
        if self.channel_axis is None and case.subject.model.reach == "row" and more_axes:
            return "--like torch, which keeps the normalised axes"
        return None

    def probe_shapes(self, rows: Rows) -> dict[str, Shape]:
        shape, axis = rows.domain, self.channel_axis
        channels = tuple(shape[each] for each in rows.reduced)
        if axis is not None:
            channels = (prod(shape[axis : axis + 2]),)
            shape = (*shape[:axis], *channels, *shape[axis + 2 :])
        like_weight = (*probes.SIDES, "normalized_shape")
        return dict.fromkeys(like_weight, channels) | dict.fromkeys(NormaliseModel.data, shape)

    def _other_rows(self, case: Case) -> Iterator[Alternative]:
        axis, shape, affine = self.channel_axis, case.origin.x_shape, case.subject.sides

        def flags_for(axes: Shape) -> str | None:
            return f"--axis {axes[0]}" if axes[-1] == len(shape) - 1 and not affine else None

        if axis is None:
            yield from other_axes(case, flags_for)
        elif all(each.layout.size == prod(shape[axis : axis + 1]) for each in affine.values()):
            pooled = 0 in case.subject.rows.reduced
            yield from (grouping.other_batches if pooled else grouping.other_groups)(case, axis)
            yield from grouping.other_formats(case, axis)


def _of_statistics(
    op: OpCheck, model: NormaliseModel, measures: bool, has_eps: bool
) -> list[tuple[bool, Fault]]:
    """`measures`: the kernel takes its statistics from x."""
    stage: Stage = "statistics"
    rounds_mean = (variants.rounded_mean,) * (measures and model.centred)
    half_sums = half_accumulation(op, stage, stall_aims(2))._replace(fixed=rounds_mean)
    eps_value = Fault("eps-value", stage, (), (eps.eps_value,), usual=eps.nearby_eps)
    cancels = Fault("one-pass-variance", stage, (), (one_pass.one_pass_variance,))
    return [
        (has_eps, eps_value._replace(aims=probes.eps_aims(model.eps))),
        (has_eps, formula("eps-outside-sqrt", stage, variants.eps_outside_sqrt)),
        (measures, formula("unbiased-variance", stage, variants.unbiased_variance, aims=(NARROW,))),
        (
            measures and model.centred,
            cancels._replace(usual=one_pass.typical_one_pass, aims=probes.CANCELLATION_AIMS),
        ),
        (measures, half_overflow(op, stage, overflow_aims(2))),
        (not model.frozen or model.reach == "channel", half_sums),
        (model.centred, formula("mean-not-subtracted", stage, variants.mean_not_subtracted)),
        (measures and not model.centred, Fault(UNKNOWN, stage, (variants.mean_subtracted,))),
        (measures and model.centred, Fault("wrong-count", stage, (), (variants.undivided_mean,))),
        (measures, padding_counted(op, stage, NARROW, variants.padded_divisors)),
        (True, Fault("rstd-is-variance", stage, (variants.rstd_is_variance,))),
        (measures, unread_tail(stage)),
    ]
