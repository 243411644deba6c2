"""Numbers that a kernel may have wrong, which are fitted to its output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorop_cli.reference.edits.arithmetic import is_count
from tensorop_cli.reference.edits.graph import MASKED, Edit, Graph, Nodes


class Knob(NamedTuple):
    """`evidence` has a place for the value, and completes "as if"."""

    id: str
    evidence: str
    at: int
    right: float
    set_to: Callable[[float], Nodes]
    others: tuple[float, ...] = ()
    """Values to start from, where the output is far from linear in it."""
    is_new: bool = False
    """The reference has no such number."""


def constants(graph: Graph) -> Iterator[Knob]:
    """Each number, and then all equal ones together, with any that are 1 minus it."""
    alike: dict[float, list[int]] = {}
    for index in graph.live:
        node, value = graph.nodes[index], graph.values[index]
        is_given = not node.args and value.size == 1 and value.dtype.kind in "if"
        if is_given and node.dtype.is_float and MASKED < value.item() < 1e30 and value.item():
            alike.setdefault(value.item(), []).append(index)
    for right, indices in alike.items():
        rest = [
            i
            for other in alike
            if abs(other + right - 1) < 1e-12 and other != right
            for i in alike[other]
        ]
        groups = (
            [[each] for each in indices[:4]]
            + [indices] * (len(indices) > 1)
            + [indices + rest] * bool(rest)
        )
        starts = (
            *(right * each for each in (2, 0.5, 10, 0.1, 50, 0.02, -1)),
            right**2,
            abs(right) ** 0.5,
            1 / right,
        )
        for group in groups:
            index, what = group[0], f"{right:.6g}"
            if graph.nodes[index].kind == "input":
                what = f"{graph.describe(index)}, which is {what}"
            words = (
                ("wrong-count", "it divided by {}, not by ")
                if is_count(graph, index)
                else ("wrong-constant", "it used {} for ")
            )
            yield Knob(
                words[0],
                words[1] + what,
                graph.line_of(index),
                right,
                partial(_set, graph, group, right),
                starts,
            )


def whole_numbers(graph: Graph) -> Iterator[Edit]:
    """Those in steps on integers, such as an offset of codes or of positions."""
    for index, node in graph.steps("number"):
        if node.dtype.kind == "int" and graph.values[index].dtype.kind == "i":
            right = graph.values[index].item()
            cause = (
                "wrong-constant"
                if graph.positions.isdisjoint(graph.users[index])
                else "index-shifted"
            )
            for other in dict.fromkeys((right + 1, right - 1, 2 * right, right // 2)):
                changed = graph.fixed(index, np.asarray(other))
                yield Edit(
                    cause, f"it used {other} for {right}", index, changed, {"estimate": other}
                )


def offset_weights(graph: Graph) -> Iterator[Edit]:
    """The kernel takes a weight to be stored as its distance from 1."""
    for index, node in graph.named("mul"):
        for arg in node.args if node.is_float else ():
            is_weight = 1 < graph.values[arg].size < graph.values[index].size
            if is_weight and graph.nodes[graph.origin(arg)].kind == "input":
                evidence = f"it multiplied by 1 + {graph.describe(arg)}, as Gemma does"
                changed = graph.result(arg, lambda values: 1 + values)
                yield Edit("one-plus-weight", evidence, index, changed)


def factors(graph: Graph) -> Iterator[Knob]:
    """A factor that the reference does not have: on the output, a function's argument or a term."""
    yield Knob(
        "wrong-constant",
        "it multiplied the result by {}",
        graph.origin(graph.output),
        1.0,
        partial(_scaled, graph, graph.output),
    )
    for index, node in graph.named("exp", "tanh", "sigmoid", "sin", "add", "sub"):
        is_term = node.name in ("add", "sub")
        for arg in node.args if node.is_float else ():
            source = graph.nodes[graph.origin(arg)]
            if source.name == "sub" and node.name == "exp":
                evidence, cause = "it scaled the logits by {}", "wrong-temperature"
            elif (
                source.kind in ("number", "sum")
                or source.name == "max"
                or (is_term and arg in graph.masks)
            ):
                continue
            else:
                evidence, cause = f"it multiplied {graph.describe(arg)} by {{}}", "wrong-constant"
            yield Knob(cause, evidence, index, 1.0, partial(_scaled, graph, arg), (2, 0.5))
    for index in graph.inputs:
        if graph.nodes[index].is_float and index not in graph.masks:
            evidence = f"it multiplied {graph.describe(index)} by {{}}"
            yield Knob(
                "wrong-constant",
                evidence,
                graph.line_of(index),
                1.0,
                partial(_scaled, graph, index),
            )


def _set(graph: Graph, indices: list[int], right: float, value: float) -> Nodes:
    own = {index: graph.values[index] for index in indices}
    return {
        i: graph.nodes[i].giving(np.where(each == right, value, 1 - value))
        for i, each in own.items()
    }


def _scaled(graph: Graph, index: int, factor: float) -> Nodes:
    return graph.result(index, lambda values: values * factor)
