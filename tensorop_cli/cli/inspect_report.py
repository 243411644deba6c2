"""The report of `inspect`, drawn from its record."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from rich.text import Text

from tensorop_cli.cli.command import Report
from tensorop_cli.cli.inspect_tree import describe_storage, stats_lines, tree
from tensorop_cli.cli.risk import risk_report
from tensorop_cli.cli.tables import facts, layout_cells
from tensorop_cli.cli.terminal import printable
from tensorop_cli.core.text import format_axes, format_bytes, format_shape, plural
from tensorop_cli.engine.record import Record

_Fact = tuple[str, str]
_WIDTH = 80
_SPECIAL_AXES = {
    "broadcast": "stride 0, so every index reads the same element",
    "reversed": "a negative stride",
    "overlapping": "different indices read the same element",
}


def inspect_report(record: Record) -> Report:
    items = defaultdict(list)
    for item in (*record["tensors"], *record["others"]):
        items[item["source"]].append(item)
    for number, source in enumerate(record["sources"]):
        if number:
            yield ""
        if source["kind"] == "container":
            yield _heading(source["ref"], _contents(source, items[number]))
            if items[number]:
                yield tree(items[number])
        else:
            (tensor,) = items[number]
            yield _heading(source["ref"], source["format"] or "a layout with no data")
            yield facts([*_layout_facts(tensor), *_data_facts(tensor)])
            if tensor["storage_indices"] and tensor["shape"]:
                yield "\nThe storage element that each index reads:"
                yield "\n".join(_picture(tensor["shape"], tensor["storage_indices"]))
    if any("risk" in tensor for tensor in record["tensors"]):
        yield ""
        yield from risk_report(record)


def _heading(ref: str, summary: str) -> Text:
    return Text.assemble((printable(ref), "bold cyan"), "  ", summary)


def _contents(source: Record, items: list[Record]) -> str:
    tensors = [item for item in items if "dtype" in item]
    size = format_bytes(sum(tensor["bytes"] for tensor in tensors))
    summary = f"{source['format']}, {plural(len(tensors), 'tensor')}, {size}"
    others = len(items) - len(tensors)
    return f"{summary}; {plural(others, 'other item')}" if others else summary


def _layout_facts(tensor: Record) -> Iterator[_Fact]:
    dtype, shape, strides, _, size = layout_cells(tensor)
    yield from (("dtype", dtype), ("shape", shape), ("strides", strides), ("bytes", size))
    yield "contiguous", _contiguity(tensor["contiguous"], tensor["fortran_contiguous"])
    if collapsed := tensor["collapsed"]:
        shape, strides = format_shape(collapsed["shape"]), format_shape(collapsed["strides"])
        yield "collapsed", f"shape {shape}, strides {strides}"
        low, high = tensor["bounds"]
        reach = f", over storage elements {low:,} to {high - 1:,}" if high > low else ""
        yield "span", f"{plural(tensor['span_bytes'], 'byte')}{reach}"
    for kind, meaning in _SPECIAL_AXES.items():
        if axes := tensor[f"{kind}_axes"]:
            yield kind, f"{format_axes(axes)}: {meaning}"
    if collapsed and tensor["overlapping_axes"] is None:
        yield "overlapping", "not known: the axes interleave, and the tensor is too large to search"
    if collapsed and not tensor["contiguous"]:
        yield "looks like", tensor["origin"]
    if not collapsed:
        yield "unresolved", "? marks what depends on sizes or strides that are still unknown"


def _contiguity(c_order: bool | None, fortran_order: bool | None) -> str:
    if c_order and fortran_order:
        return "yes, in both C and Fortran order"
    if c_order:
        return "yes, in C order"
    if fortran_order:
        return "in Fortran order, not in C order"
    return "?" if c_order is None else "no"


def _data_facts(tensor: Record) -> Iterator[_Fact]:
    if "storage" in tensor:
        yield "storage", describe_storage(tensor)
    if "stats" in tensor:
        yield from zip(("values", ""), stats_lines(tensor), strict=False)


def _picture(shape: list[int], indices: list[int]) -> Iterator[str]:
    """A line for each row along the last axis, folded where it is long."""
    cell = max(len(str(index)) for index in indices)
    labels = [
        f"  [{', '.join([*map(str, index), ':'])}]" for index in product(*map(range, shape[:-1]))
    ]
    margin = max(map(len, labels)) + 1
    fitting = max(1, (_WIDTH - margin) // (cell + 1))
    for row, label in enumerate(labels):
        cells = [f" {index:{cell}}" for index in indices[row * shape[-1] : (row + 1) * shape[-1]]]
        for start in range(0, len(cells), fitting):
            yield ("" if start else label).ljust(margin) + "".join(cells[start : start + fitting])
