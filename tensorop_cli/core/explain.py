"""What a layout is, and why a view of it fails, in words. The cost never depends on its size."""

from itertools import combinations, product
from math import gcd, prod

from tensorop_cli.core.layout import AnyLayout, Layout, PartialShape, Shape
from tensorop_cli.core.text import format_axes, format_bytes
from tensorop_cli.core.views import Seam, blocking_seams, permuted

_MAX_ENUMERATED = 4096


def broadcast_axes(layout: Layout) -> list[int]:
    return [axis for axis in _moving_axes(layout) if layout.strides[axis] == 0]


def reversed_axes(layout: Layout) -> list[int]:
    return [axis for axis in _moving_axes(layout) if layout.strides[axis] < 0]


def overlapping_axes(layout: Layout) -> list[int] | None:
    """The axes, broadcast ones aside, along which different indices read the same element.

    None where only a search through a large tensor could tell: in general this is subset sum.
    """
    steps, axes = [abs(stride) for stride in layout.strides], _interleaved_axes(layout)
    meeting: set[int] = set()
    for a, b in combinations(axes, 2):
        common = gcd(steps[a], steps[b])
        if steps[b] // common < layout.shape[a] and steps[a] // common < layout.shape[b]:
            meeting |= {a, b}
    if meeting or len(axes) < 3:
        return sorted(meeting)
    count = prod(layout.shape[axis] for axis in axes)
    if count > 1 + sum((layout.shape[axis] - 1) * steps[axis] for axis in axes):
        return sorted(axes)
    if count > _MAX_ENUMERATED:
        return None
    reaches = (range(0, layout.shape[axis] * steps[axis], steps[axis]) for axis in axes)
    return sorted(axes) if len({sum(parts) for parts in product(*reaches)}) < count else []


def describe_origin(layout: Layout) -> str:
    """How the layout could have come from a contiguous tensor: `a contiguous tensor with ...`."""
    if layout.contiguous:
        return "a contiguous tensor"
    repeated, backward = broadcast_axes(layout), reversed_axes(layout)
    base = layout._replace(
        shape=tuple(1 if axis in repeated else size for axis, size in enumerate(layout.shape)),
        strides=tuple(map(abs, layout.strides)),
    )
    moving = _moving_axes(base)
    by_stride = iter(sorted(moving, key=lambda axis: -base.strides[axis]))
    order = [next(by_stride) if axis in moving else axis for axis in range(len(base.shape))]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    changes = []
    if len(moved) == 2:
        changes.append(f"{format_axes(moved)} swapped")
    elif moved:
        dims = ",".join(str(order.index(axis)) for axis in range(len(order)))
        changes.append(f"its axes permuted by {dims}")
    if backward:
        changes.append(f"{format_axes(backward)} reversed")
    if repeated:
        changes.append(f"{format_axes(repeated)} broadcast")
    if permuted(base, order).contiguous:
        origin = "a contiguous tensor"
    elif overlapping := overlapping_axes(base):
        origin = f"a sliding window, in which {format_axes(overlapping)} overlap"
    elif _interleaved_axes(base):
        origin = "a tensor of hand-set strides, whose axes interleave"
    else:
        origin = "a slice of a larger tensor"
    if not changes:
        return origin
    return f"{origin}{',' if ',' in origin else ''} with {', and '.join(changes)}"


def why_no_view(layout: Layout, shape: Shape) -> str:
    reasons = why_no_merge(layout, blocking_seams(layout, shape))
    return (
        f"{reasons}; this is {describe_origin(layout)}; a copy costs {format_bytes(layout.nbytes)}"
    )


def why_no_merge(layout: AnyLayout, seams: list[Seam]) -> str:
    assert layout.shape is not None and layout.strides is not None
    reasons = []
    for outer, inner in seams:
        stride, size = layout.strides[inner], layout.shape[inner]
        assert size is not None
        reasons.append(
            f"axes {outer} and {inner} cannot merge, because axis {outer} has stride "
            f"{layout.strides[outer]} and would need {stride * size} "
            f"(axis {inner}'s stride {stride} x its size {size})"
        )
    return "; ".join(reasons)


def aligned_shapes(shape: PartialShape, target: PartialShape, marked: list[int]) -> str:
    """The two shapes right-aligned, with a mark under each axis in `marked` (counted from -1)."""
    rank = max(len(shape), len(target))
    rows = [
        [""] * (rank - len(sizes)) + ["?" if size is None else str(size) for size in sizes]
        for sizes in (shape, target)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.append(["^" * widths[axis] if axis in marked else "" for axis in range(-rank, 0)])
    return "\n".join(
        f"  {label:<6}  {'  '.join(map(str.rjust, cells, widths))}".rstrip()
        for label, cells in zip(("x", "target", ""), rows, strict=True)
    )


def _interleaved_axes(layout: Layout) -> list[int]:
    """What is left, by rising step, without the axes that step over everything inside them."""
    steps = {axis: abs(layout.strides[axis]) for axis in _moving_axes(layout)}
    axes = sorted((axis for axis in steps if steps[axis]), key=steps.__getitem__)
    while axes and steps[axes[-1]] > sum((layout.shape[a] - 1) * steps[a] for a in axes[:-1]):
        axes.pop()
    return axes


def _moving_axes(layout: Layout) -> list[int]:
    return [axis for axis, size in enumerate(layout.shape) if size > 1] if layout.size else []
