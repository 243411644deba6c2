"""Sums and maxima that are taken over the wrong elements."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorop_cli.core.text import plural
from tensorop_cli.reference.edits.arithmetic import is_count
from tensorop_cli.reference.edits.graph import BLOCKS, Edit, Graph, Nodes, along
from tensorop_cli.reference.program import Node
from tensorop_cli.tensors.tensor import HostArray


def summed_axis(graph: Graph, node: Node) -> tuple[int, int]:
    """Of its first operand: the last axis that it adds along, and that axis's size."""
    if not node.axes:
        is_convolution = node.name == "convolution"
        return (1, graph.nodes[node.args[0]].shape[1]) if is_convolution else (0, 0)
    axis = node.axes[0 if node.kind == "product" else -1]
    return axis, graph.nodes[node.args[0]].shape[axis]


def partial_sums(graph: Graph) -> Iterator[Edit]:
    sums = [(i, *summed_axis(graph, node)) for i, node in graph.steps("sum", "product")]
    sums = [each for each in sums if each[2] > 1 and not is_count(graph, each[0])]
    for rare in (False, True):
        for number, (index, _, size) in enumerate(sums):
            # A loop over keys feeds both the sum of the weights and the product with the values.
            together = [each for each in sums[number:] if each[2] == size]
            for group in [together] * (len(together) > 1) + [together[:1]]:
                for start, stop in _ranges(size, rare):
                    kept = (start <= np.arange(size)) & (np.arange(size) < stop)
                    changed: Nodes = {}
                    for each, axis, _ in group:
                        changed |= graph.operand(each, 0, partial(_only, kept, axis))
                    left = f"the first {start:,}" if start else f"the last {size - stop:,}"
                    what = graph.step_name(index) + " and those after it" * (len(group) > 1)
                    evidence = f"{what} left out {left} of {size:,} terms"
                    yield Edit("partial-sum", evidence, index, changed, {"summed": stop - start})
    for index, node in graph.named("max", "min"):
        axis, size = summed_axis(graph, node)
        for start, stop in _ranges(size, False) + _ranges(size, True) if size > 1 else ():
            change = partial(np.take, indices=np.arange(start, stop), axis=axis)
            evidence = f"{graph.step_name(index)} was over only {stop - start:,} of {size:,} values"
            yield Edit(
                "partial-sum",
                evidence,
                index,
                graph.operand(index, 0, change),
                {"summed": stop - start},
            )
    for index, _ in graph.named("cumsum"):
        yield from _wrong_scans(graph, index)


def _ranges(size: int, rare: bool) -> list[tuple[int, int]]:
    """Whole blocks only; or else all but the last block, one block alone, or half."""
    blocks = [block for block in BLOCKS if block < size]
    whole = dict.fromkeys((0, size - size % block) for block in blocks if size % block)
    if not rare:
        return list(whole | {(0, size - 1): None})
    others = [(0, size - block) for block in blocks if size % block == 0] + [
        (0, size // 2),
        (1, size),
    ]
    others += [(0, block) for block in blocks] + [
        ((size - 1) // block * block, size) for block in blocks[:5]
    ]
    return [each for each in dict.fromkeys(others) if each not in whole]


def _only(kept: HostArray, axis: int, terms: HostArray) -> HostArray:
    return np.where(along(axis, terms.ndim, kept), terms, np.zeros((), terms.dtype))


def _wrong_scans(graph: Graph, index: int) -> Iterator[Edit]:
    changed = graph.replaced(index, lambda own, terms: own(terms) - terms)
    yield Edit("index-shifted", "the running sum left out each element's own term", index, changed)
    totals = graph.values[index]
    for axis, size in enumerate(totals.shape):
        for block in (each for each in BLOCKS if each < size):
            changed = graph.result(index, partial(_restarted, axis, block))
            yield Edit(
                "partial-sum",
                f"the running sum began again after every {block:,} terms",
                index,
                changed,
                {"summed": block},
            )


def _restarted(axis: int, block: int, totals: HostArray) -> HostArray:
    before = np.arange(totals.shape[axis]) // block * block - 1
    return np.asarray(totals - _only(before >= 0, axis, totals.take(before, axis)))


def wrong_counts(graph: Graph) -> Iterator[Edit]:
    counts: Nodes = {}
    for index, node in graph.steps("sum"):
        terms = graph.values[node.args[0]]
        count = terms.size // max(graph.values[index].size, 1)
        if is_count(graph, index):
            changed = graph.result(index, partial(np.full_like, fill_value=count))
            counts = counts | changed
            for each in [changed] + [counts] * (counts != changed):
                yield Edit(
                    "wrong-count",
                    f"it counted all {count:,} elements, the ignored ones too",
                    index,
                    each,
                    {"count": count},
                )
            for more, word in ((1, "many"), (-1, "few")):
                changed = graph.result(index, partial(np.add, more))
                yield Edit("wrong-count", f"it counted one element too {word}", index, changed)
        elif node.is_float and count > 1:
            changed = graph.result(index, partial(np.multiply, 1 / count))
            yield Edit(
                "wrong-count", "it took the mean for the sum", index, changed, {"count": count}
            )
    divisors = [index for index, _ in graph.steps("number") if is_count(graph, index)]
    for group in [[each] for each in divisors] + [divisors] * (len(divisors) > 1):
        index, right = group[0], graph.values[group[0]].item()
        padded = [-(-right // block) * block for block in BLOCKS] + [
            1 << int(right - 1).bit_length()
        ]
        total = graph.nodes[graph.origin(graph.nodes[graph.uses(index)[0]].args[0])]
        shape = graph.nodes[total.args[0]].shape if total.args else ()
        for count in dict.fromkeys((right - 1, right + 1, prod(shape), *shape, *padded)):
            is_padded = count in padded and count > right + 1
            cause = "padding-counted" if is_padded else "wrong-count"
            evidence = f"it divided by {count:,g}, not by {right:,g}"
            figures = {"padded_width" if is_padded else "count": int(count)}
            yield Edit(
                cause,
                evidence,
                index,
                graph.results(group, partial(np.full_like, fill_value=count)),
                figures,
            )


def wrong_axes(graph: Graph) -> Iterator[Edit]:
    """For all the reductions of one line, then of the whole program, and then for each alone."""
    reductions = [
        (i, node) for i, node in graph.named("sum", "max", "min") if node.axes and node.is_float
    ]
    for index, node in reductions:
        rank = graph.values[node.args[0]].ndim
        alike = [
            i
            for i, other in reductions
            if other.axes == node.axes and graph.values[other.args[0]].ndim == rank
        ]
        in_line = [i for i in alike if graph.nodes[i].caller.source == node.caller.source]
        groups = [each for each in (in_line, alike) if each[0] == index] + [[index]]
        choices = [(axis,) for axis in range(rank)] + [
            tuple(range(start, rank)) for start in range(rank - 1)
        ]
        for group in dict.fromkeys(map(tuple, groups)):
            for axes in (each for each in choices if each != node.axes):
                for turned in (False, True)[: 1 + _keeps_its_size(graph, node, axes)]:
                    changed: Nodes = {}
                    for each in group:
                        changed |= _reduced_over(graph, each, axes, turned)
                    names = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes[0]} to {axes[-1]}"
                    yield Edit(
                        "wrong-axis", f"{graph.step_name(index)} ran along {names}", index, changed
                    )


def _keeps_its_size(graph: Graph, node: Node, axes: tuple[int, ...]) -> bool:
    shape = graph.values[node.args[0]].shape
    return len(node.shape) == len(shape) and prod(shape[a] for a in axes) * prod(
        node.shape
    ) == prod(shape)


def _reduced_over(graph: Graph, index: int, axes: tuple[int, ...], turned: bool) -> Nodes:
    """A mean's count changes with its sum. A turned result is spread as the right one would be."""
    node, terms = graph.nodes[index], graph.values[graph.nodes[index].args[0]]
    reduce, keeps = getattr(np, node.name), len(node.shape) == terms.ndim
    divisors = [
        graph.nodes[each].args[-1] for each in graph.uses(index) if graph.nodes[each].name == "div"
    ]
    own, other = (prod(terms.shape[axis] for axis in each) for each in (node.axes, axes))
    share = own / other if any(is_count(graph, each) for each in divisors) else 1

    def run(_: Any, given: HostArray) -> Any:
        found = reduce(given, axes, keepdims=keeps) * share
        found = found.reshape(node.shape) if turned else found
        return found if keeps else np.broadcast_to(found, node.shape)

    return {i: each._replace(axes=axes) for i, each in graph.replaced(index, run).items()}


def counted_padding(graph: Graph) -> Iterator[Edit]:
    """Each sum gains the terms that zeros, loaded past the end, would give."""
    for index, node in graph.named("max", "min"):
        changed = graph.result(index, partial(np.maximum if node.name == "max" else np.minimum, 0))
        yield Edit(
            "padding-counted", f"{graph.step_name(index)} counted a zero of padding", index, changed
        )
    for index, node in graph.named("sum"):
        axis, size = summed_axis(graph, node)
        if size < 2 or not node.is_float or (term := _term_of_zeros(graph, node, axis)) is None:
            continue
        for width in dict.fromkeys(
            (*(-(-size // block) * block for block in BLOCKS), 1 << (size - 1).bit_length())
        ):
            if width != size:
                changed = graph.result(
                    index, partial(np.add, (width - size) * term.reshape(node.shape))
                )
                evidence = (
                    f"{graph.step_name(index)} counted {plural(width - size, 'zero')} of padding"
                )
                yield Edit("padding-counted", evidence, index, changed, {"padded_width": width})


def _term_of_zeros(graph: Graph, node: Node, axis: int) -> HostArray | None:
    """The elementwise steps before the sum, on zeros, with each row's maximum or mean as it is."""
    terms, known, waiting = node.args[0], {}, [node.args[0]]
    shape = graph.values[terms].shape
    while waiting:
        own = graph.nodes[index := waiting.pop()]
        value = graph.values[index]
        if value.shape != shape and value.shape[axis - len(shape) :][:1] != shape[axis:][:1]:
            known[index] = value
        elif own.kind in ("elementwise", "cast") and own.args and graph.masks.isdisjoint(own.args):
            waiting += own.args
        else:
            known[index] = np.zeros_like(value.take([0], axis - len(shape)))
    try:
        (term,) = graph.program._replace(outputs={"": terms}).run(known).values()
        term = np.broadcast_to(term, (*shape[:axis], 1, *shape[axis + 1 :])).sum(node.axes)
    except ValueError:
        return None
    return term if term.any() else None
