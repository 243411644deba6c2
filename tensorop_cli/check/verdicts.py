"""Someone else's outputs of an op or a chain, judged and explained."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.chain import CheckedLink, ExactStep
from tensorop_cli.check.compare import scaled_to
from tensorop_cli.check.diagnosis.agreement import agreed_causes
from tensorop_cli.check.diagnosis.bias import BiasTest, channel_bias
from tensorop_cli.check.diagnosis.blind_spots import not_shown
from tensorop_cli.check.diagnosis.misreadings import widened_from
from tensorop_cli.check.diagnosis.path import Diagnosis, diagnose
from tensorop_cli.check.diagnosis.ranking import has_a_name
from tensorop_cli.check.float8 import is_float8
from tensorop_cli.check.judging import Rule
from tensorop_cli.check.results import UNKNOWN, Cause, Figures, Verdict
from tensorop_cli.check.sample import Origin, Sample, Stored
from tensorop_cli.check.sampling import whole_sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.tolerance import Allowed, Tolerance
from tensorop_cli.check.variants import best_reading
from tensorop_cli.core.dtypes import HALVES, DType, coarser
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor


class Dump(NamedTuple):
    ref: str
    tensor: Tensor


def judge_outputs(
    x: Tensor,
    links: Sequence[CheckedLink],
    dumps: Mapping[str, Dump],
    tolerance: Tolerance,
    runtime: Runtime,
    wholes: Mapping[Storage, Layout] = {},
    explains: bool = True,
    slack: Tensor | None = None,
) -> dict[str, Verdict]:
    """`dumps` are outputs of the last step, by name. `wholes` has all that some storages hold.

    Without `explains` a verdict says only whether it is a match, which takes far less time.
    `slack` is how far from x the steps before these may have left each value.
    """
    with np.errstate(all="ignore"):
        # With its default, NumPy copies a value for each row into a buffer, at twice the cost.
        # Leaving `errstate` restores it.
        np.setbufsize(1024)
        steps = [ExactStep(links[0], x, slack, runtime)]
        for link in links[1:]:
            steps.append(steps[-1].then(link))
        checker = _Checker(steps, dumps, tolerance, wholes)
        if not explains:
            return {name: checker.unexplained(name) for name in dumps}
        cases = {name: checker.judged(name) for name in dumps}
        diagnoses = {name: checker.diagnosed(name, each) for name, each in cases.items()}
        causes = agreed_causes(diagnoses)
        return {
            name: checker.explained(name, cases[name], each.case, causes[name])
            for name, each in diagnoses.items()
        }


class _Checker(NamedTuple):
    steps: list[ExactStep]
    dumps: Mapping[str, Dump]
    tolerance: Tolerance
    wholes: Mapping[Storage, Layout]

    def unexplained(self, name: str) -> Verdict:
        """A small output that passes needs no sweep, and gets no figures."""
        last, dump = self.steps[-1], self.dumps[name]
        subject, origin, rule = self._terms_of(last, name, dump)
        got, sample = dump.tensor.layout, None
        is_plain = got.shape == subject.shape and got.dtype.is_float and subject.computes
        if is_plain and not subject.model.variant(None):
            placed = in_shape(dump.tensor, subject.placed, last.runtime)
            sample = whole_sample(subject, origin, placed, rule, last.runtime)
        if sample and not sample.bad.any() and not self._bias(sample, last):
            return Verdict(None, None, None, 0, None, origin.row_noun, [], None)
        return self.verdict(name, self.judged(name)[0])

    def judged(self, name: str, held_to: DType | None = None) -> list[Case]:
        """A kernel whose result is narrower than the stored x may have been given x rounded.

        So a mismatch is judged that way too. If that matches, it is the only case returned.
        """
        last, dump = self.steps[-1], self.dumps[name]
        case = self._examine(last, name, dump, held_to)
        stored, main = last.x.layout.dtype, self.dumps.get(last.main_output)
        of_main = (
            held_to if held_to and main is dump else main.tensor.layout.dtype if main else stored
        )
        narrow = coarser(stored, last.layout().dtype, of_main)
        if (
            case.values_match
            or narrow is None
            or narrow == stored
            or not last.computes
            or last.slack
            or self.tolerance.given
        ):
            return [case]
        # A float8 result does not show that x was a half, widened to be saved. Its values do.
        halves = _halves_holding(case.sample) if is_float8(narrow) else []
        cases = [case]
        for dtype in (*halves[:1], narrow):
            if not _is_lost_by_rounding(case.sample, dtype):
                cases[1:] = [self._examine(last, name, dump, held_to, dtype)]
            if cases[-1].values_match:
                return cases[-1:]
        return cases

    def diagnosed(self, name: str, cases: list[Case]) -> Diagnosis:
        """The first way of reading the inputs and the dump under which a cause has a name."""
        op, case = self.steps[-1].step.op, cases[0]
        if not case.values_match and not self.tolerance.given and (half := widened_from(case)):
            as_half = self.judged(name, half)
            cases = cases if as_half[0].values_match else as_half
        found = [diagnose(cases[0], op)]
        if cases[1:] and not has_a_name(found[0].fits):
            found.append(diagnose(cases[1], op))
        return max(found, key=lambda each: (has_a_name(each.fits), bool(each.fits)))

    def verdict(self, name: str, case: Case) -> Verdict:
        shape, subject = case.got.layout.shape, case.subject
        problem = f"has shape {format_shape(shape)}, not {format_shape(subject.shape)}"
        figures = case.tally.figures(self._allowed(case)) if case.tally else None
        passes = case.values_match and shape == subject.shape
        warnings = _leniency(name, subject, figures) if figures and passes else []
        if case.tally and case.tally.zeros_for_nan:
            where = subject.model.undefined
            warnings.append(f"{name} is 0 in {where}, which passes; the definition gives NaN")
        return Verdict(
            problem if shape != subject.shape else None,
            figures,
            subject.inputs_as,
            case.ill_conditioned_rows,
            case.bias,
            case.origin.row_noun,
            warnings,
            case.reading,
        )

    def explained(
        self, name: str, cases: list[Case], diagnosed: Case, causes: list[Cause]
    ) -> Verdict:
        """The figures of a widened dump stay those of the dtype that it has."""
        last, case = self.steps[-1], diagnosed if diagnosed in cases else cases[0]
        test = self._bias_test(diagnosed, last)
        if last.computes:
            hidden = not_shown(diagnosed, last.step.op, test)
        else:
            case, causes, hidden = self._looking_back(case, causes)
            diagnosed = case
        named = {each.id for each in causes}
        return self.verdict(name, case)._replace(
            causes=causes,
            not_shown=[each for each in hidden if each not in named],
            rounding=test.order_of(test.sample.got) if test and case.values_match else None,
            widened_from=None if diagnosed is case else diagnosed.subject.dtype,
        )

    def _examine(
        self,
        at: ExactStep,
        name: str,
        dump: Dump,
        held_to: DType | None = None,
        inputs_as: DType | None = None,
    ) -> Case:
        subject, origin, rule = self._terms_of(at, name, dump, held_to, inputs_as)
        case = best_reading(Case(subject, origin, dump.tensor, rule, at.runtime))
        is_tested = self._may_hide_bias(subject) or subject.model.reach == "channel"
        if case.values_match and is_tested and (sample := case.sample):
            case.bias, sample.bias_weights = self._bias(sample, at) or (None, None)
        return case

    def _bias(self, sample: Sample, at: ExactStep) -> tuple[float, HostArray] | None:
        """With the weights that sum the errors to it."""
        if self._may_hide_bias(sample.subject):
            test = sample.once(BiasTest, at.step.op)
            if (bias := test.bias_of(sample.got)) is not None:
                return bias, test.weights
        has_channels = sample.model.reach == "channel" and not self.tolerance.given
        return channel_bias(sample, at.step.op) if has_channels else None

    def _terms_of(
        self,
        at: ExactStep,
        name: str,
        dump: Dump,
        held_to: DType | None = None,
        inputs_as: DType | None = None,
    ) -> tuple[Subject, Origin, Rule]:
        dtype = held_to or coarser(at.layout(name).dtype, dump.tensor.layout.dtype)
        subject = at.subject(name, dtype, inputs_as)
        given = scaled_to(subject, self.tolerance, at.runtime) if self.tolerance.given else None
        rule = Rule(given, not subject.is_exact)
        stored = {
            name: Stored(each, self.wholes.get(each.storage, each.layout))
            for name, each in {"x": at.x, **at.step.link.sides}.items()
        }
        is_main, channel_axis = name == at.main_output, at.step.op.channel_axis
        spans_batch = 0 in subject.rows.reduced
        origin = Origin(at.x.layout.shape, dump.ref, is_main, channel_axis, stored, spans_batch)
        return subject, origin, rule

    def _may_hide_bias(self, subject: Subject) -> bool:
        """In a wider dtype, each element's own bound is tight enough."""
        return subject.model.arithmetic.dtype in HALVES and not self.tolerance.given

    def _bias_test(self, case: Case, at: ExactStep) -> BiasTest | None:
        if not self._may_hide_bias(case.subject) or not case.sample:
            return None
        return case.sample.once(BiasTest, at.step.op)

    def _looking_back(self, case: Case, causes: list[Cause]) -> tuple[Case, list[Cause], list[str]]:
        """After layout steps, the causes and blind spots are those of the last that computes.

        So is the verdict, if the values pass one by one and fail that step's tests of many.
        """
        got = case.got
        if got.layout.shape != case.subject.shape or not any(s.computes for s in self.steps):
            return case, causes, []
        number = len(self.steps)
        while not (at := self.steps[number - 1]).computes:
            number, got = number - 1, at.undo(got)
        inner = self._examine(at, at.main_output, Dump(case.origin.ref, got))
        converts = any(each.step.converts for each in self.steps[number:])
        if case.values_match and not inner.values_match and not converts:
            case = inner
        if (case is inner or (causes and causes[0].id == UNKNOWN)) and not inner.values_match:
            place, found = f"in step {number} ({at.step.name}), ", diagnose(inner, at.step.op)
            causes = [each._replace(evidence=place + each.evidence) for each in found.causes()]
        return case, causes, not_shown(inner, at.step.op)

    def _allowed(self, case: Case) -> Allowed:
        subject = case.subject
        if self.tolerance.given or subject.dtype is None:
            return (case.rule.tolerance or self.tolerance).allowed(subject.dtype)
        return Allowed("exact" if subject.is_exact else "derived", subject.dtype)


def _halves_holding(sample: Sample | None) -> list[DType]:
    if sample is None or sample.subject.operands["x"].layout.dtype in HALVES:
        return []
    return [
        dtype
        for dtype in reversed(HALVES)
        if np.array_equal(dtype.rounded(sample.x), sample.x, equal_nan=True)
    ]


def _is_lost_by_rounding(sample: Sample | None, dtype: DType) -> bool:
    """Whether x in this dtype keeps little of its spread, and the dump little of the truth."""
    if sample is None:
        return False
    x, want = sample.x, sample.right.value

    def is_far(values: HostArray, right: HostArray, size: HostArray) -> bool:
        known = np.isfinite(right + size)
        return not np.linalg.norm((values - right)[known]) <= np.linalg.norm(size[known]) / 2

    spread = x - x.mean(axis=1, keepdims=True)
    added = sample.arrays.get(sample.model.added_last, 0.0) if want.shape == x.shape else 0.0
    return is_far(dtype.rounded(x), x, spread) and is_far(sample.got, want, want - added)


def _leniency(name: str, subject: Subject, figures: Figures) -> list[str]:
    """Warns if a half-precision sum over rows passed with an error of several ULP."""
    largest, (source, dtype, *_) = figures.max_abs, figures.tolerance
    if not subject.model.allows_half_sums or not largest or source != "derived":
        return []
    if (
        dtype is None
        or dtype not in HALVES
        or largest.error <= 8 * dtype.bits.roundoff * abs(largest.want)
    ):
        return []
    return [
        f"{name} is off by up to {largest.error:.3g}, and passes because the bound allows for sums "
        f"kept in {dtype}; for a kernel that sums in float32, leave out --like"
    ]
