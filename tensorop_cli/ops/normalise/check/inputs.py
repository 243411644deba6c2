"""Kernels that use the weight, the bias or the residual otherwise."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from tensorop_cli.check.diagnosis.coverage import BLOCK_SIZES
from tensorop_cli.check.diagnosis.faults import Change
from tensorop_cli.check.regression import Term, Terms
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.rows import Arrays, numbers
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.normalise.check.statistics import model_of
from tensorop_cli.tensors.tensor import HostArray

_MOST_CHANNELS = 1 << 20
_Index = Callable[[Sample, HostArray], HostArray]
"""From each element's own channel, the one that the kernel took."""


def column_terms(sample: Sample) -> Terms | None:
    model, m, arrays = model_of(sample), sample.measures, sample.arrays
    if model.output not in ("y", "dx") or "weight" not in arrays:
        return None
    weighed = m.normalised(sample.x) if model.output == "y" else arrays["dy"] * m.rstd
    terms = [Term("weight", weighed, arrays["weight"], partial(_whole, sample, "weight"))]
    if model.output == "y":
        whole = partial(_whole, sample, "bias") if "bias" in arrays else None
        terms.append(Term("bias", np.ones_like(weighed), arrays.get("bias", 0.0), whole))
    noun = "column" if sample.origin.channel_axis is None else "channel"
    return Terms("affine", terms, sample.places_in("weight"), noun)


def weight_ignored(sample: Sample) -> Iterator[Change]:
    fix = "multiply by the weight, and see that it reaches the kernel"
    cause = Cause("weight-ignored", "the values fit a weight of 1", fix)
    yield _change(cause, lambda a: {"weight": np.ones_like(a["weight"])})
    if "bias" in sample.arrays:
        evidence = "the values fit a weight of 1 and a bias of 0"
        cause = Cause(cause.id, evidence, "apply the weight and the bias", Freedom.ROUND_NUMBER)
        yield _change(cause, lambda a: {"weight": np.ones_like(a["weight"]), "bias": 0 * a["bias"]})


def one_plus_weight(sample: Sample) -> Iterator[Change]:
    if offset := model_of(sample).weight_offset:
        evidence = f"the values fit the weight alone, not {offset:g} + weight"
        fix = f"add {offset:g} to the weight in float32, or leave out --weight-offset"
        yield _change(
            Cause("one-plus-weight", evidence, fix), lambda a: {"weight": a["stored_weight"]}
        )
    evidence = "the values fit a factor of 1 + weight, as Gemma uses"
    cause = Cause("one-plus-weight", evidence, "multiply by the weight itself, or store weight - 1")
    yield _change(cause, lambda a: {"weight": a["weight"] + 1})


def bias_ignored(sample: Sample) -> Iterator[Change]:
    fix = "add the bias, and see that it reaches the kernel"
    yield _change(
        Cause("bias-ignored", "the values fit a bias of 0", fix), lambda a: {"bias": 0 * a["bias"]}
    )
    if "weight" in sample.arrays:
        cause = Cause(UNKNOWN, "the bias was added before the weight", "multiply, then add")
        yield _change(cause, lambda a: {"bias": a["bias"] * a["weight"]})


def applied_twice(sample: Sample) -> Iterator[Change]:
    def twice(what: str) -> Cause:
        fix = "apply it once: look for a second launch, or for an unfused step after a fused one"
        return Cause("applied-twice", f"the values fit {what} applied twice", fix)

    def again(of: Sample) -> Sample | None:
        return of.reading(of.arrays | {"x": of.right.value}) if of.has_whole_rows else None

    given = [name for name in ("weight", "bias") if name in sample.arrays]
    if "weight" in given:
        yield _change(twice("the weight"), lambda a: {"weight": a["weight"] ** 2})
    if "bias" in given:
        yield _change(twice("the bias"), lambda a: {"bias": 2 * a["bias"]})
    if len(given) == 2:
        both = twice("the weight and the bias")
        yield _change(
            both, lambda a: {"weight": a["weight"] ** 2, "bias": a["bias"] * (a["weight"] + 1)}
        )
    if model_of(sample).output == "y":
        yield Change(twice("the whole op"), again)


def weight_misplaced(sample: Sample) -> Iterator[Change]:
    operands = sample.subject.operands
    names = [name for name in ("weight", "bias") if name in operands]
    if any(not 1 < operands[name].layout.size <= _MOST_CHANNELS for name in names):
        return
    values = {name: _whole(sample, name) for name in names}
    fix = "index it by the element's own channel, with the block's offset"

    def indexed(chosen: list[str], index: _Index, of: Sample) -> Sample:
        taken = {name: index(of, of.places_in(name)) for name in chosen}
        read = of.reading(
            of.arrays | {n: values[n].take(at, mode="wrap") for n, at in taken.items()}
        )
        # What lies past the end is unknown.
        past = np.any([at >= values[name].size for name, at in taken.items()], axis=0)
        if model_of(of).output != "y" or not 0 < past.mean() < 0.6:
            return read
        return read.changed(
            right=read.right._replace(value=np.where(past, of.got, read.right.value))
        )

    for how, index in _indexings(sample, values[names[0]].size):
        for chosen in [names, *[[name] for name in names if names[1:]]]:
            evidence = f"channel c has the {' and '.join(chosen)} of {how}"
            cause = Cause("weight-misplaced", evidence, fix, Freedom.ROUND_NUMBER)
            yield Change(cause, partial(indexed, chosen, index))
    if names[1:]:
        cause = Cause(
            "weight-misplaced", "the weight and the bias are swapped", "swap the arguments"
        )
        yield _change(cause, lambda a: {"weight": a["bias"], "bias": a["weight"]})


def residual_misapplied(sample: Sample) -> Iterator[Change]:
    def found(
        evidence: str, fix: str = "add the residual to x first, and use the sum throughout"
    ) -> Cause:
        return Cause("residual-misapplied", evidence, fix)

    def using(values: float, statistics: float, after: float, of: Sample) -> Sample | None:
        """With so many times the residual in each place."""
        a = of.arrays
        if not of.has_whole_rows and statistics != 1:
            return None
        arrays, measured_on = (
            a | {"x": a["addend"] + k * a["residual"]} for k in (values, statistics)
        )
        read = of.reading(arrays, measured_on)
        value = read.right.value + (after * a["residual"] if after else 0)
        bound = read.right.bound + 2 * of.model.arithmetic.v * np.abs(value) * after
        return read.changed(right=read.right._replace(value=value, bound=bound))

    if "residual" in sample.arrays:
        yield Change(found("the values fit x without the residual"), partial(using, 0, 0, 0))
        in_statistics = found("the statistics are those of x without the residual")
        yield Change(in_statistics._replace(stage="statistics"), partial(using, 1, 0, 0))
        yield Change(
            found("the residual is in the statistics, but not in the values"),
            partial(using, 0, 1, 0),
        )
        for times, how in ((2, "added twice"), (-1, "subtracted")):
            yield Change(found(f"the residual was {how}"), partial(using, times, times, 0))
        for times, how in (
            ((0, "not before"), (1, "as well as before")) if model_of(sample).output == "y" else ()
        ):
            cause = found(f"the residual was added after the op, {how}")._replace(stage="affine")
            yield Change(cause, partial(using, times, times, 1))
    if "dsum" in sample.arrays and model_of(sample).output == "dx":
        fix = "add dsum to dx once, after the normalisation's own gradient"
        cause = found("dx lacks dsum", fix)._replace(stage="gradient")
        yield _change(cause, lambda a: {"dsum": 0 * a["dsum"]})
        cause = cause._replace(evidence="dsum was added to dy, not to dx")
        yield _change(cause, lambda a: {"dsum": 0 * a["dsum"], "dy": a["dy"] + a["dsum"]})


def _change(cause: Cause, changes: Callable[[Arrays], Arrays]) -> Change:
    return Change(cause, lambda sample: sample.reading(sample.arrays | changes(sample.arrays)))


def _whole(sample: Sample, name: str) -> HostArray:
    offset = model_of(sample).weight_offset * (name == "weight")
    return numbers(sample.subject.operands[name]).ravel() + offset


def _indexings(sample: Sample, count: int) -> Iterator[tuple[str, _Index]]:
    domain, axis = sample.subject.rows.domain, sample.origin.channel_axis
    sizes = {size for size in (1, *BLOCK_SIZES) if size < count}
    sizes |= {count // parts for parts in range(2, 9) if count % parts == 0}
    sizes |= {size for size in domain[1:] if count % size == 0 and size < count}
    for size in sorted(sizes, reverse=True):
        yield f"channel c % {size:,}", lambda _, c, size=size: c % size  # type: ignore[misc]
    for step in (1, -1):
        yield f"channel c {'+' if step > 0 else '-'} 1", lambda _, c, step=step: c + step  # type: ignore[misc]
    for size in sorted(size for size in sizes if 1 < size <= 8 or size in domain):
        yield f"channel c // {size:,}", lambda _, c, size=size: c // size  # type: ignore[misc]
    yield "the channels in reverse", lambda _, c: count - 1 - c
    yield "channel 2 * c", lambda _, c: 2 * c
    yield "the other channel of its pair", lambda _, c: c ^ 1
    yield "its row's number", lambda of, c: of.row_numbers[:, None] % count + 0 * c
    if axis is not None:
        pixels = prod(domain[1:]) // count
        yield "its index % C, as in NHWC", lambda of, _: of.positions % count
        each = domain[axis + 1]
        yield "its index % the group's channels", lambda of, c: c - c % each + of.positions % each
        yield "its index // pixels, as in NCHW", lambda of, _: of.positions // pixels % count
