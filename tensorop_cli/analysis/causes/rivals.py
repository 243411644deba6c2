"""Causes under which the output is right for another choice of what to reduce over."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Case
from tensorop_cli.analysis.causes.cause import Cause, Freedom
from tensorop_cli.analysis.judging import judged_pieces
from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import rounded
from tensorop_cli.analysis.rows import Rows, in_shape
from tensorop_cli.analysis.sample import misfit_of
from tensorop_cli.analysis.subject import Subject
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_axes, plural
from tensorop_cli.store.tensor import Tensor

_MOST_GROUPS = 4096
_AFFINE = ("weight", "bias")


class Rival(NamedTuple):
    """A cause that is tested on every element, by checking another output or another reading."""

    cause: Cause
    subject: Subject
    got: Tensor
    holds: DType | None = None
    """Every value of `got` must be one of this dtype."""

    def misfit(self, case: Case) -> float | None:
        """None as soon as an element mismatches."""
        size = self.got.layout.size
        if prod(self.subject.placed) != size:
            return None
        squares, far = 0.0, 0
        for _, (got, _, error, excess) in judged_pieces(
            self.subject, self.got, case.rule, case.runtime
        ):
            if excess.max() > 1:
                return None
            if self.holds and not np.array_equal(
                rounded(got.real, self.holds), got, equal_nan=True
            ):
                return None
            squares += float(np.square(excess).sum())
            far += int((error > np.abs(got / 4)).sum())
        # An ill-conditioned rival has bounds so wide that anything would pass.
        return misfit_of(squares, size, case.subject.dtype) if far <= size / 5 else None


def other_reductions(case: Case) -> Iterator[Rival]:
    subject, axis = case.subject, case.origin.channel_axis
    if isinstance(subject.model, Given) or "rstd" in subject.operands or 0 in subject.rows.domain:
        return
    if axis is None:
        rivals = _other_axes(case)
    elif all(each.layout.size == case.origin.x_shape[axis] for each in _affine(case).values()):
        rivals = (each for kind in (_other_groups, _other_formats) for each in kind(case, axis))
    else:
        return
    for rival in rivals:
        # Rows of one element normalise to nothing, as they do under several other faults.
        is_vague = rival.subject.rows.width == 1
        cause = rival.cause._replace(freedom=Freedom.ANY_NUMBER) if is_vague else rival.cause
        yield rival._replace(cause=cause)


def _other_axes(case: Case) -> Iterator[Rival]:
    subject, rows, affine = case.subject, case.subject.rows, _affine(case)
    every = tuple(range(len(rows.domain)))
    candidates = [every[start:] for start in reversed(every)] + [(axis,) for axis in every]
    seen = {_moving(rows.reduced, rows.domain)}
    for axes in candidates + [every[:end] for end in every[2:]]:
        if _moving(axes, rows.domain) in seen:
            continue
        seen.add(_moving(axes, rows.domain))
        own = format_axes(rows.reduced or every)
        fix = f"reduce over {own}"
        if isinstance(subject.model, PNorm):
            fix += f", or pass --dim {','.join(map(str, axes))} if that is meant"
        elif axes[-1] == every[-1] and not affine:
            fix += f", or pass --axis {axes[0]} if that is meant"
        cause = Cause("wrong-axis", f"the values are right for {format_axes(axes)}, not {own}", fix)
        rival = subject._replace(rows=Rows(rows.domain, axes))
        yield Rival(cause, rival, case.got)
        along = tuple(size if axis in axes else 1 for axis, size in enumerate(rows.domain))
        if affine and all(each.layout.size == prod(along) for each in affine.values()):
            moved = {name: in_shape(each, along, case.runtime) for name, each in affine.items()}
            yield Rival(cause, rival._replace(operands={**subject.operands, **moved}), case.got)


def _other_groups(case: Case, axis: int) -> Iterator[Rival]:
    shape, rows = case.origin.x_shape, case.subject.rows
    channels, groups = shape[axis], rows.domain[axis]
    for count in range(1, min(channels, _MOST_GROUPS) + 1):
        if channels % count == 0 and count != groups:
            found = f"{plural(count, 'group')} of {plural(channels // count, 'channel')}"
            cause = Cause(
                "wrong-groups",
                f"the values are right for {found}, not {groups:,} of {channels // groups:,}",
                f"form {plural(groups, 'group')}, or pass --groups {count} if that is meant",
                figures={"groups": count},
            )
            yield Rival(cause, _grouped(case, shape, axis, count, axis), case.got)
    if 1 < groups < channels:
        cause = Cause(
            "wrong-groups",
            f"the values are right if channel c belongs to group c % {groups}",
            f"put channel c in group c // {channels // groups}",
        )
        dealt = _grouped(case, shape, axis, channels // groups, axis)
        reduced = tuple(sorted({*rows.reduced, axis} - {axis + 1}))
        yield Rival(cause, dealt._replace(rows=Rows(dealt.rows.domain, reduced)), case.got)
    for what, reduced in {"all samples": (0, *rows.reduced), "each pixel": (axis + 1,)}.items():
        if _moving(reduced, rows.domain) != _moving(rows.reduced, rows.domain):
            fix = "reduce over one sample's group of channels and all its pixels"
            cause = Cause("wrong-axis", f"the values are right for statistics of {what}", fix)
            yield Rival(cause, case.subject._replace(rows=Rows(rows.domain, reduced)), case.got)


def _other_formats(case: Case, axis: int) -> Iterator[Rival]:
    shape, groups = case.origin.x_shape, case.subject.rows.domain[axis]
    channels = shape[axis]
    pixels = prod(shape[1:]) // channels
    if pixels == 1:
        return
    own, other = ("NCHW", "NHWC") if axis == 1 else ("NHWC", "NCHW")
    cause = Cause(
        "wrong-format",
        f"the values are right if the memory of x is read as {other}, not {own}",
        f"give the kernel {other} data, or make it index {own}",
    )
    misread, at = ((pixels, channels), 2) if axis == 1 else ((channels, pixels), 1)
    yield Rival(cause, _grouped(case, (shape[0], *misread), at, groups, at), case.got)
    opposite = len(shape) - 1 if axis == 1 else 1
    if shape[opposite] % groups == 0 and groups > 1:
        cause = Cause(
            "wrong-format",
            f"the values are right if the groups lie along axis {opposite}, as in {other}",
            f"group along axis {axis}, or pass --format {other.lower()} if that is meant",
        )
        yield Rival(cause, _grouped(case, shape, opposite, groups, axis), case.got)


def _grouped(case: Case, shape: Shape, axis: int, groups: int, weight_axis: int) -> Subject:
    def split(sizes: Shape) -> Shape:
        parts = (groups, sizes[axis] // groups) if sizes[axis] > 1 else (1, 1)
        return (*sizes[:axis], *parts, *sizes[axis + 1 :])

    domain = split(shape)
    along = split(tuple(size if a == weight_axis else 1 for a, size in enumerate(shape)))
    operands = {
        name: in_shape(each, along if name in _AFFINE else domain, case.runtime)
        for name, each in case.subject.operands.items()
    }
    rows = Rows(domain, tuple(a for a in range(1, len(domain)) if a != axis))
    return case.subject._replace(rows=rows, operands=operands)


def _affine(case: Case) -> dict[str, Tensor]:
    return {name: each for name, each in case.subject.operands.items() if name in _AFFINE}


def _moving(axes: Shape, domain: Shape) -> Shape:
    return tuple(axis for axis in axes if domain[axis] > 1)
