"""The sum that a softmax kernel must have used in each row, and the causes that change only it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses, Order, RecoveredSum, Sums
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Estimate, Term, Terms
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.sums import row_sum
from tensorop_cli.core.dtypes import FLOAT16, FLOAT32
from tensorop_cli.ops.softmax.check.model import SoftmaxModel
from tensorop_cli.tensors.tensor import HostArray


def model_of(sample: Sample) -> SoftmaxModel:
    assert isinstance(sample.model, SoftmaxModel)
    return sample.model


def exponents(sample: Sample) -> HostArray:
    """`s - maximum`."""
    apart: HostArray = model_of(sample).logits(sample.arrays) - sample.measures.maximum
    return apart


def logarithms(sample: Sample) -> tuple[HostArray, HostArray]:
    """The logarithm of each probability in the dump, and its weight in a fit; 0 if it has none."""
    a, got = sample.model.arithmetic, sample.got
    logs = got if model_of(sample).log else np.log(got)
    noise = a.v * (np.abs(got) if model_of(sample).log else 1 + a.tiny / a.v / got)
    noise = noise + a.u * (4 + np.abs(logs))
    usable = np.isfinite(logs) & np.isfinite(sample.once(exponents))
    return np.where(usable, logs, 0), np.where(usable, noise**-2, 0)


def implied_totals(sample: Sample) -> Estimate:
    logs, weights = sample.once(logarithms)
    weight = row_sum(weights)
    total = np.exp(
        row_sum(np.where(weights > 0, sample.once(exponents) - logs, 0) * weights) / weight
    )
    return Estimate(total, total * (weight**-0.5 + 2 * sample.model.arithmetic.u))


def with_totals(sample: Sample, total: HostArray) -> Expected:
    return sample.expect(measures=sample.measures._replace(total=total))


def row_terms(sample: Sample) -> Terms:
    if model_of(sample).log:
        return Terms("statistics", [Term("maximum + log(sum)", -np.ones_like(sample.got), 0.0)])
    return Terms("statistics", [Term("factor 1 / sum", sample.right.value)])


def recovered_sums(sample: Sample) -> Iterator[Sums]:
    """About each row's maximum; then about one for all rows, in case the maxima were mixed too."""
    m = sample.measures
    padding = {"exp(0 - maximum)": np.exp(-m.maximum), "exp(0)": 1.0}

    def in_units_of(unit: HostArray | float) -> Sums:
        def found() -> Estimate:
            return Estimate(*(each * unit for each in sample.once(implied_totals)))

        terms, total = np.exp(sample.once(exponents)) * unit, m.total * unit
        each = RecoveredSum("exponentials", terms, total, m.error * total, found, padding)
        return Sums("statistics", [each], lambda used: with_totals(sample, used[0] / unit), False)

    yield in_units_of(1.0)._replace(may_be_padded=True)
    yield in_units_of(np.exp(m.maximum - m.maximum.max()))._replace(are_added=False)


def orders(sample: Sample) -> Iterator[Order]:
    model, apart, total = model_of(sample), sample.once(exponents), sample.measures.total
    dtype, slack = (
        model.arithmetic.dtype,
        model.arithmetic.u * (32 + 4 * np.abs(np.nan_to_num(apart))),
    )
    rounded, ends = dtype.rounded, (np.maximum(0, 1 - slack), 1 + slack)
    if model.log:
        low, high = (rounded(apart - rounded(np.log(total) * each)) for each in ends[::-1])
        yield Order(f"the logarithm of the sum rounded to {dtype}", low, high)
    else:
        low, high = (rounded(rounded(np.exp(apart) * each) / total * each) for each in ends)
        yield Order(f"each exponential rounded to {dtype}, and summed in float32", low, high)
    if not (model.scale_rounds and sample.has_whole_rows):
        return
    # A scale and a temperature break ties differently.
    scale = np.float64(model.scale)
    for product in (sample.x * np.float32(scale), sample.x / np.float32(1 / scale)):
        logits = rounded(product.astype(np.float32).astype(float))
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        ends = logs - np.minimum(slack, 1), logs + np.minimum(slack, 1)
        low, high = (rounded(each if model.log else np.exp(each)) for each in ends)
        yield Order(f"the scaled logits rounded to {dtype}, and the rest in float32", low, high)


def before_last_rounding(sample: Sample) -> Iterator[HostArray]:
    """The scale or temperature, the logits, their distances and logsumexp may have been rounded."""
    model, x = model_of(sample), sample.x
    if not sample.has_whole_rows:
        return
    rounded = model.arithmetic.dtype.rounded
    scale, temperature = rounded(np.power(model.scale, [1.0, -1.0]))
    for product in (x * each for each in dict.fromkeys((model.scale, scale, 1 / temperature))):
        for logits in (product, rounded(product)):
            apart = logits - logits.max(axis=1, keepdims=True)
            for each in (apart, rounded(apart)):
                logs = each - np.log(row_sum(np.exp(each)))
                yield logs if model.log else np.exp(logs)
            logs = rounded(logits - rounded(np.logaddexp.reduce(logits, axis=1, keepdims=True)))
            yield logs if model.log else np.exp(logs)


def other_form(sample: Sample) -> Guesses:
    model = model_of(sample)
    own, other = ("logsoftmax", "softmax") if model.log else ("softmax", "logsoftmax")
    fix = f"{'take' if model.log else 'leave out'} the logarithm, or run {other} if that is meant"
    cause = Cause(UNKNOWN, f"the values are those of {other}, not {own}", fix)
    yield cause, sample.expect(replace(model, log=not model.log))


def log_of_softmax(sample: Sample) -> Guesses:
    """A probability below a dtype's normal range keeps few digits or none, so no edit is exact."""
    got, want = sample.got, np.exp(sample.right.value)
    for dtype in dict.fromkeys((sample.model.arithmetic.dtype, FLOAT32, FLOAT16)):
        is_near = np.abs(np.exp(got) - want) <= 2 * dtype.bits.smallest + want * sample.right.bound
        lost = (want < 2.0**dtype.bits.min_exponent) & (is_near | (got == -np.inf))
        cause = Cause(
            "not-finite" if np.isinf(got[sample.bad]).any() else "rounded-early",
            f"the values fit the logarithm of a softmax whose smallest values underflow {dtype}",
            "subtract log(sum) from the shifted logits, and take no logarithm of a probability",
            Freedom.RANGE_OF_OVERFLOW,
        )
        yield cause, sample.right._replace(value=np.where(lost, got, sample.right.value))
