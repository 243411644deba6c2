"""The report of `inspect`."""

from collections.abc import Iterator, Sequence
from itertools import product

from rich.text import Text

from tensorop_cli.cli.reports.risk import risk_report
from tensorop_cli.cli.reports.tables import facts, layout_cells
from tensorop_cli.cli.reports.tree import describe_storage, stats_lines, tree
from tensorop_cli.cli.terminal import Report, printable
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.text import format_axes, format_bytes, format_shape, plural
from tensorop_cli.jobs.geometry import StorageGeometry
from tensorop_cli.jobs.inspect import Inspected, InspectedSource, InspectedTensor

_Fact = tuple[str, str]
_WIDTH = 80


def report(found: Inspected) -> Report:
    for number, source in enumerate(found.sources):
        if number:
            yield ""
        if source.kind == "container":
            yield _heading(source.ref, _contents(source))
            if source.items:
                yield tree(source.items)
            continue
        (tensor,) = source.tensors
        layout, geometry = tensor.layout, tensor.geometry
        assert geometry is not None
        yield _heading(source.ref, source.format or "a layout with no data")
        yield facts([*_layout_facts(layout, geometry), *_data_facts(tensor)])
        if geometry.storage_indices and isinstance(layout, Layout) and layout.shape:
            yield "\nThe storage element that each index reads:"
            yield "\n".join(_picture(layout.shape, geometry.storage_indices))
    tensors = [tensor for source in found.sources for tensor in source.tensors]
    if any(tensor.risk for tensor in tensors):
        yield ""
        yield from risk_report(tensors)


def _heading(ref: str, summary: str) -> Text:
    return Text.assemble((printable(ref), "bold cyan"), "  ", summary)


def _contents(source: InspectedSource) -> str:
    layouts = [each.layout for each in source.tensors if isinstance(each.layout, Layout)]
    size = format_bytes(sum(layout.nbytes for layout in layouts))
    summary = f"{source.format}, {plural(len(layouts), 'tensor')}, {size}"
    return f"{summary}; {plural(len(source.others), 'other item')}" if source.others else summary


def _layout_facts(layout: AnyLayout, geometry: StorageGeometry) -> Iterator[_Fact]:
    dtype, shape, strides, _, size = layout_cells(layout)
    yield from (("dtype", dtype), ("shape", shape), ("strides", strides), ("bytes", size))
    yield "contiguous", _contiguity(layout.contiguous, geometry.fortran_contiguous)
    if collapsed := geometry.collapsed:
        assert geometry.bounds and geometry.span_bytes is not None
        shape, strides = format_shape(collapsed["shape"]), format_shape(collapsed["strides"])
        yield "collapsed", f"shape {shape}, strides {strides}"
        low, high = geometry.bounds
        reach = f", over storage elements {low:,} to {high - 1:,}" if high > low else ""
        yield "span", f"{plural(geometry.span_bytes, 'byte')}{reach}"
    if axes := geometry.broadcast_axes:
        yield "broadcast", f"{format_axes(axes)}: stride 0, so every index reads the same element"
    if axes := geometry.reversed_axes:
        yield "reversed", f"{format_axes(axes)}: a negative stride"
    if axes := geometry.overlapping_axes:
        yield "overlapping", f"{format_axes(axes)}: different indices read the same element"
    if collapsed and geometry.overlapping_axes is None:
        yield "overlapping", "not known: the axes interleave, and the tensor is too large to search"
    if geometry.origin and not layout.contiguous:
        yield "looks like", geometry.origin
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


def _data_facts(tensor: InspectedTensor) -> Iterator[_Fact]:
    if tensor.entry:
        yield "storage", describe_storage(tensor)
    yield from zip(("values", ""), stats_lines(tensor), strict=False)


def _picture(shape: Sequence[int], indices: list[int]) -> Iterator[str]:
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
