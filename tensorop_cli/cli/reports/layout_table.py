"""The layouts of a job's tensors, in the first of three forms that fits the terminal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tensorop_cli.cli.reports.tables import LAYOUT_COLUMNS, layout_cells, table
from tensorop_cli.core.layout import AnyLayout, Layout

_LABELS = ("  shape  ", "  strides")


class LayoutRow(NamedTuple):
    name: Text
    layout: AnyLayout
    data: Text
    """Where its values are: an input, a view, a copy, or new."""


class LayoutTable(NamedTuple):
    rows: Sequence[LayoutRow]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        roomy = [layout_cells(row.layout) for row in self.rows]
        tight = [[cell.replace(", ", ",") for cell in cells] for cells in roomy]
        short = [column.replace("contiguous", "contig") for column in LAYOUT_COLUMNS]
        for columns, cells in ((LAYOUT_COLUMNS, roomy), (short, tight)):
            header = ("", *columns, "data")
            lines: list[list[str | Text]] = [
                [row.name, *own, row.data] for row, own in zip(self.rows, cells, strict=True)
            ]
            widths = (max(map(len, column)) for column in zip(header, *lines, strict=True))
            if sum(widths) + 2 * (len(header) - 1) <= options.max_width:
                yield table(header, lines)
                return
        for row in self.rows:
            yield _heading(row)
            yield from map(Text, _axes(row.layout, options.max_width))


def _heading(row: LayoutRow) -> Text:
    layout = row.layout
    dtype, *_, size = layout_cells(layout)
    facts = [
        dtype,
        {True: "contiguous", False: "not contiguous", None: None}[layout.contiguous],
        layout.offset and f"offset {layout.offset}",
        isinstance(layout, Layout) and size,
    ]
    return Text.assemble(row.name, ": ", row.data, *(f", {fact}" for fact in facts if fact))


def _axes(layout: AnyLayout, width: int) -> Iterator[str]:
    """Each stride under its size, as many axes to a pair of lines as fit."""
    if not layout.shape:
        yield f"{_LABELS[0]}  {layout_cells(layout)[1]}"
        return
    strides = layout.strides or [None] * len(layout.shape)
    lines = list(_LABELS)
    for axis in zip(layout.shape, strides, strict=True):
        cells = ["?" if number is None else str(number) for number in axis]
        room = 2 + max(map(len, cells))
        if len(lines[0]) + room > width:
            yield from lines
            lines = list(_LABELS)
        lines = [line + cell.rjust(room) for line, cell in zip(lines, cells, strict=True)]
    yield from lines
