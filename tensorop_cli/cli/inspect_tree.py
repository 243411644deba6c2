"""A container as a tree. It is plain text: Rich takes minutes over a hundred thousand rows."""

import re
from collections.abc import Iterator
from functools import cache
from math import ceil
from typing import NamedTuple

from rich.cells import cell_len

from tensorop_cli.cli.terminal import printable
from tensorop_cli.core.text import format_bytes, format_shape
from tensorop_cli.engine.record import Record

_BARS = " ▁▂▃▄▅▆▇█"
_AFTER_A_SLASH = re.compile(r"(?<=/)(?!\Z)")
_DIGITS = re.compile("[0-9]+")
# One long name or shape must not push every other row past the edge.
_WIDEST_NAME, _WIDEST_SHAPE = 48, 24


class _Row(NamedTuple):
    """`item` is None for a group. `indent` continues the branches under the row."""

    label: str
    indent: str
    item: Record | None


class _Group(dict[str, "_Group | Record"]):
    """Children by name. A group's name ends in a slash, so a tensor of that name can be too."""


def tree(items: list[Record]) -> str:
    rows = list(_rows(_nested(items)))
    shape_text, size_text = cache(format_shape), cache(format_bytes)
    tensors = [item for item in items if "dtype" in item]
    names = min(_WIDEST_NAME, max(_width(row.label) for row in rows if row.item))
    dtypes = max((len(tensor["dtype"]) for tensor in tensors), default=0)
    shapes = max((len(shape_text(tuple(tensor["shape"]))) for tensor in tensors), default=0)
    shapes = min(_WIDEST_SHAPE, shapes)
    sizes = max((len(size_text(tensor["bytes"])) for tensor in tensors), default=0)
    lines = []
    for label, indent, item in rows:
        if item is None:
            lines.append(label)
            continue
        label += " " * (names - _width(label))
        if "dtype" not in item:
            lines.append(f"{label}  {printable(_describe_other(item))}")
            continue
        lines.append(
            f"{label}  {item['dtype']:{dtypes}}  {shape_text(tuple(item['shape'])):{shapes}}  "
            f"{size_text(item['bytes']):>{sizes}}  {describe_storage(item)}"
        )
        if "stats" in item:
            lines += [f"{indent}  {line}" for line in stats_lines(item)]
        elif "unread" in item:
            lines.append(f"{indent}  its values cannot be read")
    return "\n".join(lines)


def describe_storage(tensor: Record) -> str:
    storage = tensor["storage"]
    if storage == "contiguous" and not tensor["contiguous"] and not tensor["view"]:
        storage = "Fortran order"
    parts = [f"{storage} {format_shape(tensor['chunks'])}" if tensor["chunks"] else storage]
    if tensor["filters"]:
        parts.append(printable("+".join(tensor["filters"])))
    if tensor["big_endian"]:
        parts.append("big-endian")
    if tensor["link"]:
        parts.append(f"link to {printable(tensor['link'])}")
    return ", ".join(parts)


def stats_lines(tensor: Record) -> Iterator[str]:
    stats = tensor["stats"]
    counts = f"{stats['nan']:,} NaN, {stats['inf']:,} infinite, {stats['zero']:,} zero"
    if stats["histogram"] is None:
        yield counts if stats["elements"] else "no values"
        return
    figures = (f"{name} {_figure(stats[name])}" for name in ("min", "max", "mean", "std"))
    yield ("magnitudes: " if tensor["dtype"].startswith("complex") else "") + ", ".join(figures)
    bins = stats["histogram"]["counts"]
    # Rounded up, so that a lone outlier shows.
    bars = "".join(_BARS[ceil(count / max(bins) * (len(_BARS) - 1))] for count in bins)
    yield f"|{bars}|  {counts}" if len(bins) > 1 else counts


def _figure(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _describe_other(item: Record) -> str:
    what: str = item["what"]
    if item["shape"] is not None:
        what += f", shape {format_shape(item['shape'])}"
    if item["link"] and not what.endswith(item["link"]):
        what += f": {item['link']}"
    return what


def _nested(items: list[Record]) -> _Group:
    root = _Group()
    for item in items:
        # A key of NPZ or safetensors may end in a slash.
        *groups, name = _AFTER_A_SLASH.split(item["key"] or "")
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
    """Numbers count by their value, so that block10 follows block9."""
    return sorted(group, key=lambda name: _DIGITS.sub(_padded, name.rstrip("/")), reverse=True)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def _width(label: str) -> int:
    return len(label) if label.lstrip("├└│─ ").isascii() else cell_len(label)
