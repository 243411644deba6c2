"""Elements that are read from the wrong place, or paired in the wrong order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tensorop_cli.core.layout import Layout, dense_strides
from tensorop_cli.core.text import format_shape
from tensorop_cli.reference.edits.graph import BLOCKS, Edit, Graph, Nodes, shifted
from tensorop_cli.reference.program import widened
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import HostArray

_Change = Callable[[HostArray], Any]
_MOST_INPUTS = 12
_WIDEST_FILTER = 11


def wrong_strides(graph: Graph) -> Iterator[Edit]:
    """An input's memory, read with other strides. Those that are not dense come first."""
    views = []
    for index in graph.inputs:
        name, value = graph.describe(index), graph.values[index]
        tensor = graph.stored.get(name)
        if tensor is None or tensor.layout.shape != value.shape or tensor.layout.contiguous:
            continue
        (storage, layout), dense = tensor, dense_strides(value.shape)
        assert isinstance(storage, MemoryStorage)
        pitched = (*dense[:-1], layout.strides[-1])
        for strides in dict.fromkeys((dense, (*layout.strides[:-1], 1), pitched)):
            other = Layout(layout.dtype, layout.shape, strides, layout.offset)
            if (
                strides == layout.strides
                or other.bounds[1] > storage.elements.size
                or other.bounds[0] < 0
            ):
                continue
            used, own = format_shape(strides), format_shape(layout.strides)
            evidence = f"it read {name} with strides {used}, not {own}"
            changed = graph.fixed(index, widened(storage.resident(other), layout.dtype))
            edit = Edit(
                "wrong-stride",
                evidence,
                graph.line_of(index),
                changed,
                {"strides": list(strides), "input": name},
            )
            views += [edit] * (strides == dense)
            yield edit
    if views[1:]:
        changed = {index: node for edit in views for index, node in edit.nodes.items()}
        yield views[0]._replace(
            evidence="it read every input as if it were contiguous", nodes=changed
        )
    for index in graph.inputs[:_MOST_INPUTS]:
        if min((1, *graph.values[index].shape)[-2:], default=1) > 1:
            name, cause = graph.describe(index), _cause_of(graph, index, "wrong-stride")
            for change in (_as_transposed, _transposed_as_dense):
                evidence = f"it read {name} with its last two axes in the other order"
                yield Edit(
                    cause,
                    evidence,
                    _first_use(graph, index),
                    graph.result(index, change),
                    {"input": name},
                )
    if min((1, *graph.values[graph.output].shape)[-2:], default=1) > 1:
        evidence = "it stored the result with its last two axes in the other order"
        yield Edit(
            "wrong-stride",
            evidence,
            graph.origin(graph.output),
            graph.result(graph.output, _transposed_as_dense),
        )


def _as_transposed(values: HostArray) -> HostArray:
    return values.reshape(values.mT.shape).mT


def _transposed_as_dense(values: HostArray) -> HostArray:
    return values.mT.reshape(values.shape)


def _cause_of(graph: Graph, index: int, otherwise: str) -> str:
    """Reading the wrong element of a mask, a position or a scale has a name of its own."""
    if index in graph.masks or (
        index in graph.positions and graph.masks.issuperset(graph.uses(index))
    ):
        return "mask-misplaced"
    if index in graph.positions:
        return otherwise if otherwise == "mixed-rows" else "index-shifted"
    return "scale-misplaced" if _is_scale(graph, index) else otherwise


def _is_scale(graph: Graph, index: int) -> bool:
    """Whether it multiplies or divides larger codes, or what is about to become them."""
    larger = [each for each in graph.codes if graph.values[each].size > graph.values[index].size]
    waiting, uses = graph.uses(index) if larger else [], []
    while waiting:
        node = graph.nodes[each := waiting.pop()]
        uses += [each] * (node.name in ("mul", "div", "sub"))
        waiting += graph.uses(each) if node.kind == "move" or node.name == "exp2" else ()
    related = graph.program.descendants(larger).union(graph.program.ancestors(larger))
    return not related.isdisjoint(graph.program.descendants(uses))


def _first_use(graph: Graph, index: int) -> int:
    """For a scale, the step that spreads it over its block."""
    if graph.nodes[index].kind != "input":
        return index
    spreading = (
        each
        for each in graph.live
        if graph.origin(each) == index and graph.values[each].size > graph.values[index].size
    )
    return next(spreading, graph.line_of(index))


def wrong_rows(graph: Graph) -> Iterator[Edit]:
    """In an input, or in what a reduction gives. The smallest come first."""
    reductions = [index for index, node in graph.steps("sum", "move") if node.axes]
    read = graph.inputs[:_MOST_INPUTS] + reductions
    for index in sorted(read, key=lambda index: graph.values[index].size):
        value, at = graph.values[index], _first_use(graph, index)
        is_shared = value.size < graph.values[graph.output].size or _is_scale(graph, index)
        for cause, evidence, change in _misreadings(graph.describe(index), value, is_shared):
            yield Edit(_cause_of(graph, index, cause), evidence, at, graph.result(index, change))
        if value.dtype in (np.int8, np.uint8):
            other = np.dtype(np.int8 if value.dtype == np.uint8 else np.uint8)
            changed = graph.fixed(index, value.view(other).astype(np.int16))
            yield Edit("wrong-dtype", f"it read {graph.describe(index)} as {other}", at, changed)
    yield from _rows_of_all_scales(graph)
    yield from _spread_otherwise(graph)
    for index, node in graph.steps("move"):
        if node.args[1:] and node.args[1] in graph.positions and graph.values[node.args[1]].ndim:
            changed = graph.operand(index, 1, lambda at: at * 0 + np.arange(at.shape[-1]))
            table, order = map(graph.describe, node.args[:2])
            evidence = f"it read {table} in order, not by {order}"
            yield Edit(
                _cause_of(graph, graph.origin(node.args[0]), "index-shifted"),
                evidence,
                index,
                changed,
            )


def _misreadings(
    name: str, value: HostArray, is_shared: bool
) -> Iterator[tuple[str, str, _Change]]:
    axes = [axis for axis, size in enumerate(value.shape) if size > 1]
    for axis in axes:
        place, size = f"{name} along axis {axis}" if axes[1:] else name, value.shape[axis]
        for which, word in ((0, "first"), (-1, "last"))[: 1 + is_shared]:
            yield (
                "mixed-rows",
                f"the {word} index of {place} served for all",
                partial(_one_for_all, axis, which),
            )
        for by, word in ((1, "late"), (-1, "early")):
            for edge in ("clip", "wrap", "zero"):
                change = partial(shifted, axis=axis, by=by, edge=edge)
                yield "index-shifted", f"it read {place} one index too {word}", change
        for block in (each for each in BLOCKS[:5] if is_shared and each < size):
            change = partial(np.take, indices=np.arange(size) % block, axis=axis)
            yield (
                "index-shifted",
                f"it read {place} from its start in each block of {block}",
                change,
            )
    if axes[1:] and is_shared:
        yield (
            "mixed-rows",
            f"the first element of {name} served for all",
            lambda v: np.full_like(v, v.flat[0]),
        )
    if value.ndim > 1 and 1 < value.shape[-1] <= _WIDEST_FILTER:
        filters = tuple(range(min(2, value.ndim - 1), value.ndim))
        yield (
            "wrong-pairing",
            f"it read {name} reversed, from axis {filters[0]} on",
            partial(np.flip, axis=filters),
        )


def _spread_otherwise(graph: Graph) -> Iterator[Edit]:
    """A line of values is spread along the other axis of a square."""
    for index, node in graph.steps("elementwise"):
        for at, arg in enumerate(
            node.args if node.shape[1:] and node.shape[-1] == node.shape[-2] > 1 else ()
        ):
            if sorted((1, 1, *graph.values[arg].shape)[-2:]) == [1, node.shape[-1]]:
                changed = graph.operand(index, at, lambda values: np.atleast_2d(values).mT)
                evidence = f"it spread {graph.describe(arg)} along the other axis"
                yield Edit(
                    _cause_of(graph, graph.origin(arg), "wrong-axis"), evidence, index, changed
                )


def _rows_of_all_scales(graph: Graph) -> Iterator[Edit]:
    """Both operands of a product have scales, and a scale has a zero point."""
    scales = [index for index in graph.inputs[:_MOST_INPUTS] if _is_scale(graph, index)]
    sizes = {size for index in scales for size in graph.values[index].shape if size > 1}
    for size in sorted(sizes) if scales[1:] else ():
        for pick in (0, -1):
            changed: Nodes = {}
            for index in scales:
                if axes := [axis for axis, n in enumerate(graph.values[index].shape) if n == size]:
                    changed |= graph.result(index, partial(_one_for_all, axes[pick], 0))
            evidence = f"the first of the {size:,} blocks' scales served for all"
            yield Edit("scale-misplaced", evidence, _first_use(graph, min(changed)), changed)


def _one_for_all(axis: int, which: int, values: HostArray) -> HostArray:
    return np.broadcast_to(values.take([which], axis), values.shape)


def wrong_pairings(graph: Graph) -> Iterator[Edit]:
    """An axis that stands for two, with the inner one taken for the outer.

    A kernel that pairs the wrong elements computes as the reference would on reordered inputs,
    and its result is then in that order too.
    """
    inputs, tried = graph.inputs[:_MOST_INPUTS], set()
    for index in inputs:
        shape = graph.values[index].shape
        for axis in range(-len(shape), 0):
            alike = [each for each in inputs if _size_at(graph, each, axis) == shape[axis]]
            twins = [each for each in alike if graph.values[each].shape == shape]
            for order, words in _orders(graph, index, axis):
                for group in map(tuple, ([index], twins, alike)):
                    if (key := (group, axis, order.tobytes())) in tried:
                        continue
                    tried.add(key)
                    changed = graph.results(group, partial(np.take, indices=order, axis=axis))
                    evidence = (
                        f"along axis {len(shape) + axis} of {graph.describe(index)}, it {words}"
                    )
                    edit = Edit("wrong-pairing", evidence, _splitting(graph, index, axis), changed)
                    if (
                        _size_at(graph, graph.output, axis) == shape[axis]
                        and graph.output not in group
                    ):
                        back = partial(np.take, indices=np.argsort(order), axis=axis)
                        yield edit._replace(nodes=changed | graph.result(graph.output, back))
                    yield edit
    for index, node in graph.steps("move"):
        yield from _repeats(graph, index)
        if node.name in ("cat", "stack") and len(node.args) == 2:
            changed = graph.replaced(index, lambda own, a, b: own(b, a))
            yield Edit(
                "wrong-pairing", "it joined the two parts in the other order", index, changed
            )


def _size_at(graph: Graph, index: int, axis: int) -> int | None:
    shape = graph.values[index].shape
    return shape[axis] if len(shape) >= -axis else None


def _orders(graph: Graph, index: int, axis: int) -> Iterator[tuple[HostArray, str]]:
    """Only splits into sizes that the program has."""
    size = graph.values[index].shape[axis]
    if axis == -1:
        views = (graph.values[i].shape for i in graph.live if graph.nodes[i].kind == "move")
        widths = {
            shape[-2] if shape[1:] and shape[-1] == 2 else shape[-1] for shape in views if shape
        }
        widths |= {size // 2} if any(graph.named("roll", "flip", "sin")) else set()
        for half in sorted((each for each in widths if 1 < each <= size // 2), reverse=True)[:3]:
            rest = np.arange(2 * half, size)
            yield (
                np.r_[_regrouped(2 * half, half), rest],
                "paired neighbours, where the reference pairs the halves",
            )
            yield (
                np.r_[_regrouped(2 * half, 2), rest],
                "paired the halves, where the reference pairs neighbours",
            )
        return
    for count in sorted({n for each in graph.inputs if (n := _size_at(graph, each, axis))}):
        if 1 < count < size and size % count == 0:
            yield (
                _regrouped(size, size // count),
                f"gave index i the partner i % {count}, not i // {size // count}",
            )
            yield (
                _regrouped(size, count),
                f"gave index i the partner i // {size // count}, not i % {count}",
            )


def _regrouped(size: int, outer: int) -> HostArray:
    return np.arange(size).reshape(outer, -1).T.ravel()


def _splitting(graph: Graph, index: int, axis: int) -> int:
    """The first move that splits this axis, or that makes one of its size from a smaller one."""
    size = graph.values[index].shape[axis]
    for each in graph.live:
        node = graph.nodes[each]
        if (
            node.kind == "move"
            and node.args
            and not node.axes
            and graph.nodes[node.args[0]].is_float
        ):
            before, after = graph.values[node.args[0]].shape, node.shape
            is_own = graph.origin(node.args[0]) == index
            if before.count(size) != after.count(size) and (is_own or axis != -1):
                return each
    return graph.line_of(index)


def _repeats(graph: Graph, index: int) -> Iterator[Edit]:
    """One input that is tiled where it should be repeated, or the other way."""
    source, shape = graph.origin(index), graph.values[index].shape
    small = graph.values[source].shape
    if (
        source == index
        or len(small) != len(shape)
        or graph.values[graph.nodes[index].args[0]].shape == shape
    ):
        return
    for axis, (count, size) in enumerate(zip(small, shape, strict=True)):
        if 1 < count < size and size % count == 0:
            cause = "scale-misplaced" if _is_scale(graph, source) else "wrong-pairing"
            for outer, words in ((count, "tiled"), (size // count, "repeated")):
                changed = graph.result(
                    index, partial(np.take, indices=_regrouped(size, outer), axis=axis)
                )
                yield Edit(
                    cause, f"it {words} {graph.describe(source)} along axis {axis}", index, changed
                )
