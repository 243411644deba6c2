"""A container as a tree. It is plain text: Rich takes minutes over a hundred thousand rows."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from rich.cells import cell_len

from tensorop_cli.cli.reports.tables import layout_cells
from tensorop_cli.cli.terminal import printable
from tensorop_cli.core.text import format_shape
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.jobs.inspect import InspectedTensor, OtherItem

_BARS = " ▁▂▃▄▅▆▇█"
_AFTER_A_SLASH = re.compile(r"(?<=/)(?!\Z)")
# One long name or shape must not push every other row past the edge.
_WIDEST_NAME, _WIDEST_SHAPE = 48, 24
_Item = InspectedTensor | OtherItem


class _Row(NamedTuple):
    """`item` is None for a group. `indent` continues the branches under the row."""

    label: str
    indent: str
    item: _Item | None


class _Group(dict[str, "_Group | _Item"]):
    """Children by name. A group's name ends in a slash, so a tensor of that name can be too."""


def tree(items: Sequence[_Item]) -> str:
    rows = list(_rows(_nested(items)))
    tensors = [each for each in items if isinstance(each, InspectedTensor)]
    cells = cache(layout_cells)
    distinct = [cells(layout) for layout in {tensor.layout for tensor in tensors}]
    dtypes, shapes, sizes = (max((len(each[n]) for each in distinct), default=0) for n in (0, 1, 4))
    names = min(_WIDEST_NAME, max(_width(row.label) for row in rows if row.item))
    shapes = min(_WIDEST_SHAPE, shapes)
    lines = []
    for label, indent, item in rows:
        if item is None:
            lines.append(label)
            continue
        label += " " * (names - _width(label))
        if isinstance(item, OtherItem):
            lines.append(f"{label}  {printable(_describe_other(item.entry))}")
            continue
        dtype, shape, _, _, size = cells(item.layout)
        stored = describe_storage(item)
        lines.append(f"{label}  {dtype:{dtypes}}  {shape:{shapes}}  {size:>{sizes}}  {stored}")
        if item.stats:
            lines += [f"{indent}  {line}" for line in stats_lines(item)]
        elif item.unread:
            lines.append(f"{indent}  its values cannot be read")
    return "\n".join(lines)


def describe_storage(tensor: InspectedTensor) -> str:
    entry = tensor.entry
    assert entry is not None
    storage = entry.storage
    if storage == "contiguous" and not tensor.view and not tensor.layout.contiguous:
        storage = "Fortran order"
    parts = [f"{storage} {format_shape(entry.chunks)}" if entry.chunks else storage]
    if entry.filters:
        parts.append(printable("+".join(entry.filters)))
    if entry.big_endian:
        parts.append("big-endian")
    if entry.link:
        parts.append(f"link to {printable(entry.link)}")
    return ", ".join(parts)


def stats_lines(tensor: InspectedTensor) -> Iterator[str]:
    if (stats := tensor.stats) is None:
        return
    counts = f"{stats.nan:,} NaN, {stats.inf:,} infinite, {stats.zero:,} zero"
    if stats.histogram is None:
        yield counts if stats.elements else "no values"
        return
    figures = (f"{name} {_figure(getattr(stats, name))}" for name in ("min", "max", "mean", "std"))
    yield "magnitudes: " * (tensor.layout.dtype.kind == "complex") + ", ".join(figures)
    bins = stats.histogram.counts
    # Rounded up, so that a lone outlier shows.
    bars = "".join(_BARS[ceil(count / max(bins) * (len(_BARS) - 1))] for count in bins)
    yield f"|{bars}|  {counts}" if len(bins) > 1 else counts


def _figure(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _describe_other(entry: Entry) -> str:
    what = entry.problem or ""
    if entry.layout is not None:
        what += f", shape {format_shape(entry.layout.shape)}"
    if entry.link and not what.endswith(entry.link):
        what += f": {entry.link}"
    return what


def _nested(items: Sequence[_Item]) -> _Group:
    root = _Group()
    for item in items:
        # A key may end in a slash.
        *groups, name = _AFTER_A_SLASH.split(item.entry.key if item.entry else "")
        parent = root
        for group in groups:
            child = parent.setdefault(group, _Group())
            assert isinstance(child, _Group)
            parent = child
        parent[f"{name} " if name.endswith("/") else name] = item
    return root


def _rows(root: _Group) -> Iterator[_Row]:
    stack = [("", root, _last_first(root))]
    while stack:
        indent, group, names = stack[-1]
        if not names:
            stack.pop()
            continue
        name = names.pop()
        branch, below = ("├─ ", "│  ") if names else ("└─ ", "   ")
        label, child = indent + branch + printable(name), group[name]
        if isinstance(child, _Group):
            stack.append((indent + below, child, _last_first(child)))
        yield _Row(label, indent + below, None if isinstance(child, _Group) else child)


def _last_first(group: _Group) -> list[str]:
    return list(reversed(group))


def _width(label: str) -> int:
    return len(label) if label.lstrip("├└│─ ").isascii() else cell_len(label)
