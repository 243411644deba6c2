"""The inputs that scale and shift each channel of an output: left out, repeated or misplaced."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from tensorop_cli.check.diagnosis.coverage import BLOCK_SIZES
from tensorop_cli.check.diagnosis.faults import Change, Fault, changing, with_arrays
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.rows import numbers
from tensorop_cli.check.sample import Sample
from tensorop_cli.check.subject import Subject
from tensorop_cli.tensors.tensor import HostArray

_MOST_CHANNELS = 1 << 20
_Index = Callable[[Sample, HostArray], HostArray]
"""From each element's own channel, the one that the kernel took."""


def side_faults(subject: Subject) -> list[Fault]:
    """For the operands that the model calls `scaled_by` and `added_last`."""
    names = _given(subject)
    faults = [changing(f"{name}-ignored", "affine", partial(_ignored, name)) for name in names]
    if names and subject.model.reach == "element":
        faults.append(Fault("weight-misplaced", "affine", changes=_misplaced))
        faults.append(Fault("applied-twice", "affine", changes=_twice))
    return faults


def whole_side(sample: Sample, name: str) -> HostArray:
    """All its values, as the formulas take them. A sample may reach only some."""
    return sample.model.effective_side(name, numbers(sample.subject.operands[name]).ravel())


def _given(subject: Subject) -> list[str]:
    return [n for n in (subject.model.scaled_by, subject.model.added_last) if n in subject.operands]


def _ignored(name: str, sample: Sample) -> Iterator[Change]:
    """A kernel that leaves the factor out may leave out what is added too."""
    names = _given(sample.subject)
    neutral = {each: int(each == sample.model.scaled_by) for each in names}
    for chosen in [[name]] + [names] * (len(names) > 1 and name == names[0]):
        evidence = "the values fit " + " and ".join(f"a {n} of {neutral[n]}" for n in chosen)
        fix = f"apply the {' and the '.join(chosen)}, and see that the kernel is given the values"
        freedom = Freedom.ROUND_NUMBER if chosen[1:] else Freedom.NONE
        cause = Cause(f"{name}-ignored", evidence, fix, freedom)
        yield with_arrays(
            cause,
            lambda a, of=chosen: {n: np.full_like(a[n], neutral[n]) for n in of},  # type: ignore[misc]
        )


def _twice(sample: Sample) -> Iterator[Change]:
    factor, added = sample.model.scaled_by, sample.model.added_last
    if factor in sample.arrays:
        yield with_arrays(applied_twice(f"the {factor}"), lambda a: {factor: a[factor] ** 2})
    if added in sample.arrays:
        yield with_arrays(applied_twice(f"the {added}"), lambda a: {added: 2 * a[added]})
    if factor in sample.arrays and added in sample.arrays:
        yield with_arrays(
            applied_twice(f"the {factor} and the {added}"),
            lambda a: {factor: a[factor] ** 2, added: a[added] * (a[factor] + 1)},
        )


def applied_twice(what: str) -> Cause:
    fix = "apply it once: look for a second launch, or for an unfused step after a fused one"
    return Cause("applied-twice", f"the values fit {what} applied twice", fix)


def run_twice(sample: Sample) -> Iterator[Change]:
    """For an op whose output can be its input."""
    if sample.has_whole_rows:
        cause = applied_twice("the whole op")
        yield Change(cause, lambda of: of.reading(of.arrays | {"x": of.right.value}))


def _misplaced(sample: Sample) -> Iterator[Change]:
    names = _given(sample.subject)
    if any(not 1 < sample.subject.operands[name].layout.size <= _MOST_CHANNELS for name in names):
        return
    values = {name: whole_side(sample, name) for name in names}
    fix = "index it by the element's own channel, with the block's offset"

    def indexed(chosen: list[str], index: _Index, of: Sample) -> Sample:
        taken = {name: index(of, of.places_in(name)) for name in chosen}
        read = of.reading(
            of.arrays | {n: values[n].take(at, mode="wrap") for n, at in taken.items()}
        )
        # What lies past the end is unknown.
        past = np.any([at >= values[name].size for name, at in taken.items()], axis=0)
        if of.model.needs_whole_rows or not 0 < past.mean() < 0.6:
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
        evidence = f"the {' and the '.join(names)} are swapped"
        cause = Cause("weight-misplaced", evidence, "swap the arguments")
        yield with_arrays(cause, lambda a: {names[0]: a[names[1]], names[1]: a[names[0]]})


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
