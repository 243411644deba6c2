"""Which stage is wrong: whether a few numbers for each row, column or shard mend the output."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorop_cli.check.diagnosis.coverage import BLOCK_SIZES
from tensorop_cli.check.diagnosis.faults import Fit, OpCheck
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Estimate, Recovered, Term, Terms, are_among, recover
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import FIT, Sample
from tensorop_cli.core.text import format_list, plural
from tensorop_cli.tensors.tensor import HostArray

# A fit needs this many elements for each number that it recovers.
_ELEMENTS_A_NUMBER = 1.9
_MOST_SHARDS = 16
_ROUNDS = 5
_FIXES = {
    "statistics": "look at how each row's {} is summed, divided and shared between threads",
    "affine": "look at how the {} is loaded, indexed and applied",
    "addressing": "look at what is loaded and added, whose {} is wrong",
    "gradient": "look at how the {} is summed and scaled",
}


def by_rows(sample: Sample, op: OpCheck) -> Fit | None:
    if sample.model.reach == "row":
        return _of_row_values(sample)
    terms = op.row_terms(sample) if sample.model.reach == "element" else None
    return _unnamed(sample, terms, Freedom.UNNAMED_ROWS) if terms else None


def by_columns(sample: Sample, op: OpCheck) -> Iterator[Fit]:
    terms = op.column_terms(sample)
    if not terms or terms.groups is None:
        return
    if sample.model.needs_whole_rows:
        sample = _with_right_sums(sample, op, terms)
    # A weight that is indexed wrongly may differ within one channel.
    places = np.arange(sample.got.shape[1])
    finer = terms.groups * places.size + places
    for groups in (terms.groups, np.unique(finer, return_inverse=True)[1].reshape(finer.shape)):
        if fit := _unnamed(sample, terms._replace(groups=groups), Freedom.UNNAMED_COLUMNS):
            yield fit
            yield from _shuffled(sample, terms._replace(groups=groups), fit)
            return


def with_recovered_sides(sample: Sample, op: OpCheck, by_row: Recovered | None = None) -> Sample:
    """With the side inputs that fit the dump best, once what the rows explain is set aside."""
    terms = op.column_terms(sample)
    assert terms is not None and terms.groups is not None
    got = sample.got - (by_row.expected.value - sample.right.value) if by_row else sample.got
    errors = recover(sample.changed(got=got), terms).errors
    pairs = zip(terms.terms, errors, strict=True)
    sides = {term.name: term.right + error.value[terms.groups, 0] for term, error in pairs}
    return sample.reading(sample.arrays | sides)


def scaled_terms(sample: Sample, op: OpCheck) -> Iterator[Fit]:
    """`gradient-term`: a term has the same wrong factor in every row."""
    terms = op.row_terms(sample) if sample.model.reach == "element" else None
    if not terms or terms.stage != "gradient":
        return
    parts = [Term(each.name, each.values * each.right) for each in terms.terms]
    choices = [[each] for each in parts] + [parts[1:]] * (len(parts) > 2)
    for chosen in choices:
        name = format_list(each.name for each in chosen)
        together = Term(name, np.sum([each.values for each in chosen], axis=0))
        found = recover(sample, Terms("gradient", [together], np.zeros((1, 1), int)))
        if misfit := sample.misfit(found.expected):
            (error,), n = found.errors, sample.measures.width
            usual = {0: "left out", -1: "given the wrong sign", n: f"not divided by {n:,}"}
            fitting = (
                text
                for f, text in usual.items()
                if not error.differs_from(f - 1, 0.01 * abs(f)).any()
            )
            how = next(fitting, None)
            factor = f"{1 + error.value.item():.4g} times what it should be"
            evidence = f"the {name} {'are' if chosen[1:] else 'is'} {how or factor}"
            fix = f"compute the {name} as the formula in the manual has it"
            freedom = Freedom.ROUND_NUMBER if how else Freedom.ONE_NUMBER
            figures = {"term": name.replace("term ", "")}
            cause = Cause("gradient-term", evidence, fix, freedom, figures, "gradient")
            if how == usual[n] and chosen[0] is parts[1] and chosen[-1] is parts[-1]:
                cause = cause._replace(id="wrong-count", figures={**figures, "count": 1})
            yield Fit(misfit, cause)


def by_shards(sample: Sample, op: OpCheck) -> Iterator[Fit]:
    """`split-rows`, or else numbers that differ between the shards of a row."""
    n, terms = sample.got.shape[1], op.row_terms(sample)
    if sample.model.reach != "element" or not sample.has_whole_rows or not terms:
        return
    even = {n // count for count in range(2, _MOST_SHARDS + 1) if n % count == 0}
    few = sample.once(Sample.few_rows)
    for length in sorted(
        even | {size for size in BLOCK_SIZES if n / 256 <= size < n}, reverse=True
    ):
        if few.excess(recover(few, _in_shards(few, op, length)).expected).max() > FIT:
            continue
        shards, alone = -(-n // length), _shards_alone(sample, length)
        split = f"{shards:,} shards of {length:,}"
        evidence = f"each {sample.origin.row_noun} is split into {split}, each with its own sums"
        fix = "add the shards' sums together (across blocks or devices) before any shard uses them"
        cause = Cause(
            "split-rows", evidence, fix, Freedom.ROUND_NUMBER, {"shards": shards}, terms.stage
        )
        if misfit := sample.misfit(alone):
            yield Fit(misfit, cause)
            return
        # The shards' own sums may have been divided by the length of the whole row.
        factor = recover(
            sample.changed(right=alone), _one_factor(sample.changed(right=alone), terms)
        )
        if length in even and (misfit := sample.misfit(factor.expected)):
            yield Fit(misfit, cause._replace(freedom=Freedom.ONE_NUMBER))
            return
        if fit := _unnamed(sample, _in_shards(sample, op, length), Freedom.UNNAMED_SHARDS):
            yield fit
            return


def _with_right_sums(sample: Sample, op: OpCheck, terms: Terms) -> Sample:
    """Takes out of the dump what its side inputs did to the sums over each row."""
    mended = sample
    for _ in range(_ROUNDS):
        mended = with_recovered_sides(mended, op)
    direct = sum((mended.arrays[each.name] - each.right) * each.values for each in terms.terms)
    return sample.changed(got=sample.got - (mended.right.value - sample.right.value - direct))


def _in_shards(sample: Sample, op: OpCheck, length: int) -> Terms:
    terms, (rows, n) = op.row_terms(sample), sample.got.shape
    assert terms is not None
    groups = np.arange(rows)[:, None] * -(-n // length) + np.arange(n) // length
    return terms._replace(groups=groups, noun=f"{length:,}-element shard")


def _one_factor(sample: Sample, terms: Terms) -> Terms:
    first = terms.terms[0]
    part = sample.right.value - sample.arrays.get(sample.model.added_last, 0.0)
    return Terms(terms.stage, [first._replace(values=part)], np.zeros((1, 1), int))


def _shards_alone(sample: Sample, length: int) -> Expected:
    parts = []
    for start in range(0, sample.got.shape[1], length):
        arrays = {
            name: each[:, start : start + length] if each.shape[1] > 1 else each
            for name, each in sample.arrays.items()
        }
        found = sample.model.expect(arrays, sample.measure(arrays))
        parts.append(np.broadcast_arrays(found.value, found.bound))
    value, bound = np.concatenate(parts, axis=2)
    return Expected(value, bound)


def _unnamed(sample: Sample, terms: Terms, freedom: Freedom) -> Fit | None:
    found = recover(sample, terms)
    if sample.got.size < _ELEMENTS_A_NUMBER * found.count:
        return None
    if not (misfit := sample.misfit(found.expected, found.count)):
        return None
    noun = terms.noun or sample.origin.row_noun
    rights = [_of_each_group(each.right, terms.groups, found) for each in terms.terms]
    significant = [
        error.differs_from(0.0, 8 * sample.model.arithmetic.u * np.abs(right))
        & ~np.isinf(error.noise)
        for error, right in zip(found.errors, rights, strict=True)
    ]
    wrong = [k for k, each in enumerate(significant) if each.any()] or [0]
    clauses = [
        _how_wrong(terms.terms[k].name, found.errors[k].value, rights[k], significant[k])
        for k in wrong
    ]
    evidence = f"the values are right but for each {noun}'s {', and its '.join(clauses)}"
    fix = _FIXES[terms.stage].format(format_list(terms.terms[k].name for k in wrong))
    return Fit(misfit, Cause(UNKNOWN, evidence, fix, freedom, stage=terms.stage))


def _of_row_values(sample: Sample) -> Fit | None:
    """For an output with one value a row, such as rstd, which needs no regression."""
    # The dump fits itself exactly, and would beat every formula. So it is given a rounding error.
    rounding = np.fmin(sample.model.arithmetic.half * np.abs(sample.got), sample.right.bound) / 3
    value = sample.got + np.nan_to_num(rounding, posinf=0)
    if not (misfit := sample.misfit(sample.right._replace(value=value))):
        return None
    want, noun = sample.right.value, sample.origin.row_noun
    how = _how_wrong("value", sample.got - want, want, sample.bad)
    evidence = f"nothing explains each {noun}'s {how}"
    fix = _FIXES["statistics"].format("value")
    return Fit(misfit, Cause(UNKNOWN, evidence, fix, Freedom.UNNAMED_SHARDS, stage="statistics"))


def _shuffled(sample: Sample, terms: Terms, fit: Fit) -> Iterator[Fit]:
    """`weight-misplaced`: the recovered values are the input's own, in other places."""
    found, moved = recover(sample, terms), []
    for term, error in zip(terms.terms, found.errors, strict=True):
        right = _of_each_group(term.right, terms.groups, found)
        wrong = error.differs_from(0.0) & np.isfinite(error.noise)
        values = right + error.value
        noise = np.maximum(error.noise, 16 * sample.model.arithmetic.u * np.abs(values))
        if wrong.any():
            if not term.whole or not are_among(Estimate(values[wrong], noise[wrong]), term.whole()):
                return
            moved.append(f"the {term.name} of {plural(int(wrong.sum()), 'column')}")
    if moved:
        evidence = f"{format_list(moved)} is that of another column"
        fix = "index it by the element's own column, with the block's offset"
        yield Fit(
            fit.misfit, Cause("weight-misplaced", evidence, fix, Freedom.EVERY_ROW, stage="affine")
        )


def _of_each_group(right: Any, groups: HostArray | None, found: Recovered) -> HostArray:
    each = np.zeros(found.errors[0].value.shape)
    if groups is None:
        return each + right  # type: ignore[no-any-return]
    groups, right = np.broadcast_arrays(groups, right)
    each[groups, 0] = right
    return each


def _how_wrong(name: str, error: HostArray, right: HostArray, wrong: HostArray) -> str:
    """As a factor or as a difference, whichever varies less."""
    lost = ~np.isfinite(error)
    wrong = lost if lost.any() else wrong
    where = f" in {wrong.sum():,} of the {wrong.size:,} looked at" * bool(0 < wrong.mean() < 1)
    if lost.any():
        return f"{name}, which is not finite{where}"
    error, right = (each[wrong] if wrong.any() else each for each in (error, right))
    factors = 1 + error / right
    if (right == 1).all() or np.ptp(factors) <= np.abs(factors).max() < np.inf:
        return f"{name}, which is {format_range(factors, 1.0)} times the right one{where}"
    return f"{name}, which is off by {format_range(error, 0.0)}{where}"


def format_range(values: HostArray, usual: float) -> str:
    """With enough digits to tell them from the usual value."""
    gap = float(np.abs(values - usual).max())
    digits = 3 + (max(0, min(12, -int(np.log10(gap)))) if usual and gap > 0 else 0)
    low, high = (f"{each:.{digits}g}" for each in (values.min(), values.max()))
    return low if low == high else f"{low} to {high}"
