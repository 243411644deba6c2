"""Steps that are given the wrong operands, or are taken in the wrong order."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tensorop_cli.reference.edits.graph import Edit, Graph
from tensorop_cli.tensors.tensor import HostArray

_SWAPPED = "operands-swapped"
_MOST_PAIRED = 12
_MOST_STAND_INS = 6


def swapped_operands(graph: Graph) -> Iterator[Edit]:
    for first, second in _alike_pairs(graph):
        a, b = graph.describe(first), graph.describe(second)
        a, b = (f"one part of {a}", "another") if a == b else (a, b)
        at, to = (min(graph.uses(each), default=graph.output) for each in (first, second))
        one = graph.fixed(first, graph.values[second])
        other = graph.fixed(second, graph.values[first])
        yield Edit(_SWAPPED, f"it swapped {a} and {b}", min(at, to), one | other)
        yield Edit(_SWAPPED, f"it took {b} for {a}", at, one)
        yield Edit(_SWAPPED, f"it took {a} for {b}", to, other)
    for index, node in graph.named("sub", "div", "where"):
        if not any(graph.nodes[arg].kind == "number" for arg in node.args):
            changed = graph.replaced(index, lambda own, *given: own(*given[:-2], *given[:-3:-1]))
            evidence = f"it swapped the operands of {graph.step_name(index)}"
            yield Edit(_SWAPPED, evidence, index, changed)


def _alike_pairs(graph: Graph) -> Iterator[tuple[int, int]]:
    """Inputs, parts of one array, functions of one array, and the numbers of one line."""
    families = [graph.inputs]
    for index, _ in graph.steps():
        own = ((each, graph.nodes[each]) for each in graph.users[index])
        families.append(
            [
                i
                for i, node in own
                if node.kind == "move" or (node.kind != "cast" and not node.args[1:])
            ]
        )
    families.append([i for i, node in graph.steps("number") if node.is_float and graph.values[i]])
    for family in families:
        for a, b in combinations(family[:_MOST_PAIRED], 2):
            x, y = graph.values[a], graph.values[b]
            is_alike = (x.shape, x.dtype) == (y.shape, y.dtype) and x.dtype != bool
            is_pair = graph.nodes[a].kind != "number" or (x + y == 1 and x.dtype.kind == "f")
            if is_alike and is_pair and not np.array_equal(x, y):
                yield a, b


def other_operands(graph: Graph) -> Iterator[Edit]:
    """One use of a value takes an earlier one, such as a state from before its update."""
    results = [i for i, node in graph.steps() if graph.origin(i) == i and node.is_float]
    for index, node in graph.steps("elementwise", "product", "sum"):
        for at, arg in enumerate(node.args):
            own = graph.origin(arg)
            if not graph.values[arg].ndim or graph.values[own].shape != graph.values[arg].shape:
                continue
            alike = [
                i for i in results if i < index and graph.nodes[i].shape == graph.nodes[own].shape
            ]
            earlier = graph.program.ancestors([own])
            for other in [each for each in alike if each != own][-_MOST_STAND_INS:]:
                used, right = graph.describe(other), graph.describe(own)
                evidence = f"{graph.step_name(index)} took {used} in place of {right}"
                args = (*node.args[:at], other, *node.args[at + 1 :])
                cause, line = ("step-skipped", own) if other in earlier else (_SWAPPED, index)
                yield Edit(cause, evidence, line, {index: node._replace(args=args)})


def reordered_steps(graph: Graph) -> Iterator[Edit]:
    """As a bias that is added after the activation, or an eps after the root."""
    for index, node in graph.steps("elementwise", "move"):
        for at, arg in enumerate(node.args if graph.origin(index) == index else ()):
            inner = graph.nodes[before := graph.origin(arg)]
            if inner.kind not in ("elementwise", "move") or not inner.is_float or inner.axes:
                continue
            for place, each in enumerate(inner.args):
                if graph.values[each].shape == graph.values[arg].shape == node.shape:
                    run = partial(_in_other_order, node.run, at, inner.run, place, len(node.args))
                    changed = {index: node._replace(run=run, args=node.args + inner.args)}
                    evidence = f"it took {graph.step_name(index)} before {graph.step_name(before)}"
                    yield Edit("steps-reordered", evidence, index, changed)


def _in_other_order(
    outer: Callable[..., Any],
    at: int,
    inner: Callable[..., Any],
    place: int,
    count: int,
    *given: HostArray,
) -> Any:
    own, others = list(given[:count]), list(given[count:])
    own[at] = others[place]
    others[place] = np.asarray(outer(*own))
    return inner(*others)
