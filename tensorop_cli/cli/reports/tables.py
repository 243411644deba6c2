"""The look that every report shares."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from tensorop_cli.cli.terminal import printable
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.text import format_bytes, format_shape

LAYOUT_COLUMNS = ("dtype", "shape", "strides", "contiguous", "bytes")


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A cell that does not fit is folded, never cut."""
    result = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        result.add_column(column, overflow="fold", justify="right" if column == "bytes" else "left")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def facts(rows: Iterable[tuple[str | Text, str | Text]]) -> Table:
    """Labelled lines, whose text wraps beside the labels."""
    result = Table.grid(padding=(0, 2))
    result.add_column(style="bold", no_wrap=True)
    result.add_column(overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def layout_cells(layout: AnyLayout) -> list[str]:
    """The cells under `LAYOUT_COLUMNS`."""
    strides = "?" if layout.strides is None else format_shape(layout.strides)
    return [
        layout.dtype.name,
        format_shape(layout.shape),
        f"{strides} +{layout.offset}" if layout.offset else strides,
        {True: "yes", False: "no", None: "?"}[layout.contiguous],
        format_bytes(layout.nbytes) if isinstance(layout, Layout) else "?",
    ]


def _cell(content: str | Text) -> Text:
    return Text(printable(content)) if isinstance(content, str) else content
