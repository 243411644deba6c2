"""Numbers that a kernel may have wrong, which are fitted to its output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tensorop_cli.reference.edits.arithmetic import is_count
from tensorop_cli.reference.edits.graph import MASKED, Graph, Nodes


class Knob(NamedTuple):
    """`evidence` has a place for the value, and completes "as if"."""

    id: str
    evidence: str
    at: int
    right: float
    set_to: Callable[[float], Nodes]
    others: tuple[float, ...] = ()
    """Values to start from, where the output is far from linear in it."""


def constants(graph: Graph) -> Iterator[Knob]:
    """Each number, and then all equal ones together."""
    alike: dict[float, list[int]] = {}
    for index in graph.live:
        node, value = graph.nodes[index], graph.values[index]
        is_given = not node.args and value.size == 1 and value.dtype.kind in "if"
        if is_given and node.dtype.is_float and MASKED < value.item() < 1e30 and value.item():
            alike.setdefault(value.item(), []).append(index)
    for right, indices in alike.items():
        for group in [[each] for each in indices[:4]] + [indices] * (len(indices) > 1):
            others = (
                *(right * each for each in (2, 0.5, 10, 0.1, 50, 0.02, -1)),
                right * right,
                abs(right) ** 0.5,
                1 / right,
            )
            named = graph.nodes[group[0]].kind == "input"
            what = f"{graph.describe(group[0])}, which is {right:.6g}" if named else f"{right:.6g}"
            set_to = partial(_set, graph, group, right)
            at = (
                graph.users[group[0]][0]
                if graph.users[group[0]] and not named
                else graph.line_of(group[0])
            )
            if is_count(graph, group[0]):
                yield Knob(
                    "wrong-count", f"it divided by {{}}, not by {what}", at, right, set_to, others
                )
            else:
                yield Knob("wrong-constant", f"it used {{}} for {what}", at, right, set_to, others)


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
    return {i: graph.nodes[i].giving(graph.values[i] * (value / right)) for i in indices}


def _scaled(graph: Graph, index: int, factor: float) -> Nodes:
    return graph.result(index, lambda values: values * factor)
