"""Causes under which the output is right for other groups, or for the other order of axes."""

from collections.abc import Iterator
from math import prod

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import Alternative, moving_axes
from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.subject import Subject
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import plural
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.ops.normalise.check.model import NormaliseModel

_MOST_GROUPS = 4096


def other_groups(case: Case, axis: int) -> Iterator[Alternative]:
    shape, rows = case.origin.x_shape, case.subject.rows
    channels, groups = shape[axis], rows.domain[axis]
    passed = "check it as groupnorm" if groups == channels else "pass"
    for count in range(1, min(channels, _MOST_GROUPS) + 1):
        if channels % count == 0 and count != groups:
            found = f"{plural(count, 'group')} of {plural(channels // count, 'channel')}"
            cause = Cause(
                "wrong-groups",
                f"the values are right for {found}, not {groups:,} of {channels // groups:,}",
                f"form {plural(groups, 'group')}, or {passed} --groups {count} if that is meant",
                figures={"groups": count},
            )
            yield Alternative(cause, _grouped(case, shape, axis, count, axis), case.got)
    if 1 < groups < channels:
        cause = Cause(
            "wrong-groups",
            f"the values are right if channel c belongs to group c % {groups}",
            f"put channel c in group c // {channels // groups}",
        )
        dealt = _grouped(case, shape, axis, channels // groups, axis)
        reduced = tuple(sorted({*rows.reduced, axis} - {axis + 1}))
        yield Alternative(cause, dealt._replace(rows=Rows(dealt.rows.domain, reduced)), case.got)
    for what, reduced in {"all samples": (0, *rows.reduced), "each pixel": (axis + 1,)}.items():
        if moving_axes(reduced, rows.domain) != moving_axes(rows.reduced, rows.domain):
            fix = "reduce over one sample's group of channels and all its pixels"
            cause = Cause("wrong-axis", f"the values are right for statistics of {what}", fix)
            yield Alternative(
                cause, case.subject._replace(rows=Rows(rows.domain, reduced)), case.got
            )


def other_batches(case: Case, axis: int) -> Iterator[Alternative]:
    """For batchnorm, whose statistics run along every axis but the channels'."""
    subject, (domain, reduced) = case.subject, case.subject.rows
    if isinstance(subject.model, NormaliseModel) and subject.model.frozen:
        return
    fix = "reduce over all samples and all pixels of one channel"
    for what, axes in {"each sample alone": reduced[1:], "each pixel alone": (0, axis + 1)}.items():
        if moving_axes(axes, domain) != moving_axes(reduced, domain):
            cause = Cause("wrong-axis", f"the values are right for statistics of {what}", fix)
            yield Alternative(cause, subject._replace(rows=Rows(domain, axes)), case.got)


def other_formats(case: Case, axis: int) -> Iterator[Alternative]:
    shape, groups = case.origin.x_shape, case.subject.rows.domain[axis]
    pixels = prod(shape[1:]) // prod(shape[axis : axis + 1])
    if pixels == 1:
        return
    channels = shape[axis]
    own, other = ("NCHW", "NHWC") if axis == 1 else ("NHWC", "NCHW")
    cause = Cause(
        "wrong-format",
        f"the values are right if the memory of x is read as {other}, not {own}",
        f"give the kernel {other} data, or make it index {own}",
        stage="addressing",
    )
    misread, at = ((pixels, channels), 2) if axis == 1 else ((channels, pixels), 1)
    yield Alternative(cause, _grouped(case, (shape[0], *misread), at, groups, at), case.got)
    opposite = len(shape) - 1 if axis == 1 else 1
    pooled = 0 in case.subject.rows.reduced
    fits = shape[opposite] == groups if pooled else shape[opposite] % groups == 0
    if fits and groups > 1:
        along = opposite if pooled else axis
        cause = Cause(
            "wrong-format",
            f"the values are right if the groups lie along axis {opposite}, as in {other}",
            f"group along axis {axis}, or pass --format {other.lower()} if that is meant",
        )
        yield Alternative(cause, _grouped(case, shape, opposite, groups, along), case.got)


def _grouped(case: Case, shape: Shape, axis: int, groups: int, weight_axis: int) -> Subject:
    def split(sizes: Shape) -> Shape:
        parts = (groups, sizes[axis] // groups) if sizes[axis] > 1 else (1, 1)
        return (*sizes[:axis], *parts, *sizes[axis + 1 :])

    domain = split(shape)
    along = split(tuple(size if a == weight_axis else 1 for a, size in enumerate(shape)))
    operands = {
        name: in_shape(each, along if name in case.subject.sides else domain, case.runtime)
        for name, each in case.subject.operands.items()
    }
    first = 0 if 0 in case.subject.rows.reduced else 1
    rows = Rows(domain, tuple(a for a in range(first, len(domain)) if a != axis))
    return case.subject._replace(rows=rows, operands=operands)
