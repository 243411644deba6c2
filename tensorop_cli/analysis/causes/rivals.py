"""Causes under which the output is right, but for another op or another reading of the dump."""

from collections.abc import Iterator
from itertools import combinations, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Case, squeezed
from tensorop_cli.analysis.causes.cause import Cause
from tensorop_cli.analysis.judging import judged_pieces
from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import HALVES, PRECISIONS, coarser, rounded
from tensorop_cli.analysis.rows import Rows, in_shape, index_of, numbers
from tensorop_cli.analysis.sample import misfit_of
from tensorop_cli.analysis.subject import Subject
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_axes, format_shape, plural
from tensorop_cli.core.views import permuted
from tensorop_cli.store.tensor import HostArray, Storage, Tensor

_MOST_AXES_PERMUTED = 5
_MOST_GROUPS = 4096
_EXAMPLES_TRIED = 8


class Rival(NamedTuple):
    cause: Cause
    subject: Subject
    got: Tensor
    holds: DType | None = None
    """Every value of `got` must be one of this dtype."""

    def misfit(self, case: Case) -> float | None:
        """The root mean square excess over the whole output. None from its first mismatch on."""
        if prod(self.subject.placed) != self.got.layout.size:
            return None
        squares = telling = 0.0
        for _, judged in judged_pieces(self.subject, self.got, case.rule, case.runtime):
            if judged.excess.max() > 1:
                return None
            if self.holds and not np.array_equal(rounded(judged.got, self.holds), judged.got, True):
                return None
            squares += float(np.square(judged.excess).sum())
            telling += int((~(judged.error > np.abs(judged.got * 0.25))).sum())
        # An ill-conditioned rival has bounds so wide that anything would pass.
        size = self.got.layout.size
        return misfit_of(squares, size, case.subject.dtype) if telling >= 0.8 * size else None


def other_reductions(case: Case) -> Iterator[Rival]:
    subject = case.subject
    if isinstance(subject.model, Given) or "rstd" in subject.operands or 0 in subject.rows.domain:
        return
    if case.origin.channel_axis is None:
        yield from _other_axes(case)
    else:
        yield from _other_groups(case, case.origin.channel_axis)


def other_dtypes(case: Case) -> Iterator[Rival]:
    subject, got, ref = case.subject, case.got, case.origin.ref
    stored, first = got.layout.dtype, next(iter(subject.operands.values())).layout.dtype
    for dtype in HALVES:
        if stored.itemsize == 2 and stored != dtype:
            evidence = f"the values are right if the bits are read as {dtype}, not {stored}"
            name = ref if "@" not in ref else "FILE"
            cause = Cause("wrong-dtype", evidence, f"name the dump as {name}@{dtype.short}")
            yield Rival(cause, _held_to(subject, coarser(dtype, first)), _read_as(got, dtype))
        if first.itemsize == 2 and first != dtype:
            operands = {name: _read_as(each, dtype) for name, each in subject.operands.items()}
            files = "the inputs" if stored == dtype else "every dump"
            evidence = f"the values are right if the bits of {files} are read as {dtype}"
            cause = Cause("wrong-dtype", evidence, f"add @{dtype.short} to the name of each")
            for misread in (
                operands,
                dict(subject.operands) | dict([next(iter(operands.items()))]),
            ):
                yield Rival(
                    cause, _held_to(subject, dtype)._replace(operands=misread), _read_as(got, dtype)
                )
    if stored.is_float and subject.dtype:
        for dtype in (*HALVES[::-1], FLOAT32):
            if (
                PRECISIONS[dtype].bits < PRECISIONS[subject.dtype].bits
                and subject.dtype not in HALVES
            ):
                is_main = case.origin.output == case.origin.step.step.op.outputs[0]
                way = f"pass --out-dtype {dtype.short}" if is_main else "save it in that dtype"
                cause = Cause(
                    "wrong-dtype",
                    f"the dump is {stored}, but every value is a {dtype}, and as that it is right",
                    f"if the kernel is meant to work in {dtype}, {way}",
                )
                for inputs_as in (None, dtype):
                    narrow = _held_to(subject, dtype)._replace(inputs_as=inputs_as)
                    yield Rival(cause, narrow, got, dtype)


def other_orders(case: Case) -> Iterator[Rival]:
    """The dump's values lie in the order of a permutation of the output, whatever its shape says."""
    shape, got = case.subject.shape, case.got
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if got.layout.size != prod(shape) or got.layout.size == 0:
        return
    for order in _orders(len(moving)):
        sizes = tuple(shape[moving[axis]] for axis in order)
        if (
            not case.tally
            and sizes != squeezed(got.layout.shape)
            and len(sizes) == len(squeezed(got.layout.shape))
        ):
            continue
        stored = in_shape(got, sizes, case.runtime)
        restored = stored.view(permuted(stored.layout, np.argsort(order).tolist()))
        if not _holds_examples(case, restored):
            continue
        dims = list(range(len(shape)))
        for place, axis in zip(moving, order, strict=True):
            dims[place] = moving[axis]
        back = ",".join(map(str, np.argsort(dims)))
        true_shape = tuple(shape[axis] for axis in dims)
        read = (
            ""
            if true_shape == got.layout.shape
            else f"read it as {format_shape(true_shape)}, then "
        )
        cause = Cause(
            "transposed",
            f"the values are right, but the dump holds the axes in the order {format_shape(dims)}",
            f"{read}put them back with tensorop permute --dims {back}",
        )
        yield Rival(cause, case.subject, restored)


def _orders(rank: int) -> Iterator[Shape]:
    same = tuple(range(rank))
    if rank <= _MOST_AXES_PERMUTED:
        return (order for order in permutations(same) if order != same)
    swaps = ((*same[:a], b, *same[a + 1 : b], a, *same[b + 1 :]) for a, b in combinations(same, 2))
    return iter([same[::-1], *swaps])


def _holds_examples(case: Case, got: Tensor) -> bool:
    """A few single reads rule out most orders before any row is computed."""
    examples = case.tally.examples if case.tally and not case.rule.tolerance else []
    for position, _, want, bound in examples[:: len(examples) // _EXAMPLES_TRIED + 1]:
        box = tuple((at, 1) for at in index_of(position, got.layout.shape))
        if abs(numbers(got.tile(box)).item() - want) > bound < np.inf and abs(want) < 6e4:
            return False
    return True


def _other_axes(case: Case) -> Iterator[Rival]:
    subject, rows = case.subject, case.subject.rows
    every = tuple(range(len(rows.domain)))
    candidates = [every[start:] for start in reversed(every)] + [(axis,) for axis in every]
    candidates += [every[:end] for end in every[2:]]
    seen = {_moving(rows.reduced, rows.domain)}
    for axes in candidates:
        if _moving(axes, rows.domain) in seen:
            continue
        seen.add(_moving(axes, rows.domain))
        flag = f"--dim {','.join(map(str, axes))}" if isinstance(subject.model, PNorm) else None
        flag = flag or (f"--axis {axes[0]}" if axes[-1] == every[-1] else None)
        cause = Cause(
            "wrong-axis",
            f"the values are right for {format_axes(axes)}, not {format_axes(rows.reduced)}",
            f"reduce over {format_axes(rows.reduced)}"
            + (f", or pass {flag} if that is meant" if flag else ""),
        )
        rival = subject._replace(rows=Rows(rows.domain, axes))
        yield Rival(cause, rival, case.got)
        affine = {name: t for name, t in subject.operands.items() if name in ("weight", "bias")}
        along = tuple(size if axis in axes else 1 for axis, size in enumerate(rows.domain))
        if affine and all(each.layout.size == prod(along) for each in affine.values()):
            moved = {name: in_shape(each, along, case.runtime) for name, each in affine.items()}
            yield Rival(cause, rival._replace(operands={**subject.operands, **moved}), case.got)


def _other_groups(case: Case, axis: int) -> Iterator[Rival]:
    shape, subject = case.origin.x_shape, case.subject
    channels, groups = shape[axis], subject.rows.domain[axis]
    affine = [each for name, each in subject.operands.items() if name in ("weight", "bias")]
    if any(each.layout.size != channels for each in affine):
        return
    for count in range(1, min(channels, _MOST_GROUPS) + 1):
        if channels % count == 0 and count != groups:
            cause = Cause(
                "wrong-groups",
                f"the values are right for {plural(count, 'group')} of {plural(channels // count, 'channel')}, "
                f"not {groups:,} of {channels // groups:,}",
                f"form {plural(groups, 'group')}, or pass --groups {count} if that is meant",
                figures={"groups": count},
            )
            yield _grouped(case, cause, shape, axis, count, axis)
    if 1 < groups < channels:
        cause = Cause(
            "wrong-groups",
            f"the values are right if channel c belongs to group c % {groups}",
            f"put channel c in group c // {channels // groups}",
        )
        rival = _grouped(case, cause, shape, axis, channels // groups, axis)
        reduced = tuple(sorted({*rival.subject.rows.reduced, axis} - {axis + 1}))
        yield rival._replace(
            subject=rival.subject._replace(rows=Rows(rival.subject.rows.domain, reduced))
        )
    pixels = prod(shape[1:]) // channels
    if pixels == 1:
        return
    own, other = ("NCHW", "NHWC") if axis == 1 else ("NHWC", "NCHW")
    cause = Cause(
        "wrong-format",
        f"the values are right if the memory of x is read as {other}, not {own}",
        f"give the kernel {other} data, or make it index {own}",
    )
    misread = (shape[0], pixels, channels) if axis == 1 else (shape[0], channels, pixels)
    yield _grouped(case, cause, misread, 2 if axis == 1 else 1, groups, 2 if axis == 1 else 1)
    opposite = len(shape) - 1 if axis == 1 else 1
    if shape[opposite] % groups == 0:
        cause = Cause(
            "wrong-format",
            f"the values are right if the groups lie along axis {opposite}, as in {other}",
            f"group along axis {axis}, or pass --format {other.lower()} if that is meant",
        )
        yield _grouped(case, cause, shape, opposite, groups, axis)
    rows = subject.rows
    for reduced, what in (
        ((0, *rows.reduced), "all samples together"),
        ((axis + 1,), "each pixel alone"),
    ):
        if _moving(reduced, rows.domain) != _moving(rows.reduced, rows.domain):
            fix = "reduce over one sample's group of channels and all its pixels"
            cause = Cause("wrong-axis", f"the values are right for statistics of {what}", fix)
            yield Rival(cause, subject._replace(rows=Rows(rows.domain, reduced)), case.got)


def _grouped(
    case: Case, cause: Cause, shape: Shape, axis: int, groups: int, weight_axis: int
) -> Rival:
    def split(sizes: Shape) -> Shape:
        parts = (groups, sizes[axis] // groups) if sizes[axis] > 1 or groups == 1 else (1, 1)
        return (*sizes[:axis], *parts, *sizes[axis + 1 :])

    domain = split(shape)
    along = split(tuple(size if a == weight_axis else 1 for a, size in enumerate(shape)))
    operands = {
        name: in_shape(each, along if name in ("weight", "bias") else domain, case.runtime)
        for name, each in case.subject.operands.items()
    }
    rows = Rows(domain, tuple(a for a in range(1, len(domain)) if a != axis))
    return Rival(cause, case.subject._replace(rows=rows, operands=operands), case.got)


def _moving(axes: Shape, domain: Shape) -> Shape:
    return tuple(axis for axis in axes if domain[axis] > 1)


def _read_as(tensor: Tensor, dtype: DType) -> Tensor:
    """The same bits as another half dtype. Tensors of other sizes stay as they are."""
    is_half = tensor.layout.dtype.itemsize == 2
    return Tensor(_Retyped(tensor), tensor.layout._replace(dtype=dtype)) if is_half else tensor


class _Retyped(Storage):
    def __init__(self, tensor: Tensor) -> None:
        self.storage, self.stored = tensor.storage, tensor.layout.dtype

    def read(self, layout: Layout, out: HostArray) -> None:
        self.storage.read(layout._replace(dtype=self.stored), out.view(self.stored.carrier))

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("an input is only read")

    def can_address(self, layout: Layout) -> bool:
        return self.storage.can_address(layout)

    def grain(self, layout: Layout) -> Shape | None:
        return self.storage.grain(layout)


def _held_to(subject: Subject, dtype: DType | None) -> Subject:
    model = subject.model
    if isinstance(model, Normalisation | PNorm) and dtype:
        return subject._replace(model=model._replace(arithmetic=Arithmetic(dtype)), dtype=dtype)
    return subject._replace(model=Given(dtype), dtype=dtype)
