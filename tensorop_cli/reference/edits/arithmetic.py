"""A step that is left out, repeated, or mistaken for another."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tensorop_cli.reference.edits.graph import Edit, Graph
from tensorop_cli.reference.program import COMPARISONS, TO_INTEGERS, Node
from tensorop_cli.tensors.tensor import HostArray

_Function = Callable[..., Any]
_CHOOSING = {
    "clamp",
    "clamp_min",
    "clamp_max",
    "maximum",
    "minimum",
    "relu",
    "abs",
    "neg",
    "where",
    "masked_fill",
}


def _sigmoid(x: HostArray) -> HostArray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _normal_share(x: HostArray) -> HostArray:
    shares = map(math.erfc, (x * -(0.5**0.5)).ravel().tolist())
    return np.fromiter(shares, float, x.size).reshape(x.shape) / 2


_GATES: dict[str, _Function] = {
    "GELU by erf": _normal_share,
    "GELU by tanh": lambda x: _sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "GELU by sigmoid(1.702 x)": lambda x: _sigmoid(1.702 * x),
    "SiLU": _sigmoid,
    "ReLU": lambda x: 1.0 * (x > 0),
    "Mish": lambda x: np.tanh(np.logaddexp(0, x)),
    "hard swish": lambda x: np.clip(x / 6 + 0.5, 0, 1),
}
"""Each activation is x times its gate."""
_FORMS: tuple[Callable[[_Function, HostArray], Any], ...] = (
    lambda gate, x: x * gate(x),
    lambda gate, x: gate(x),
    lambda gate, x: gate(x) + x * (gate(x + 1e-5) - gate(x - 1e-5)) / 2e-5,
)
"""A reference may hold an activation, its gate, or its derivative."""

_FUNCTIONS: dict[str, _Function] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": np.reciprocal,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "hard tanh": lambda x: np.clip(x, -1, 1),
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rounding half away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
_LOOK_ALIKES = (
    ("exp", "exp2", "expm1"),
    ("log", "log2", "log10", "log1p"),
    ("sqrt", "rsqrt", "reciprocal"),
    ("sin", "cos"),
    ("tanh", "sigmoid", "hard tanh"),
    ("round", "floor", "ceil", "trunc", "rounding half away from zero"),
    ("add", "sub"),
    ("mul", "div"),
    ("maximum", "minimum"),
)


def other_activations(graph: Graph) -> Iterator[Edit]:
    """They are known by their values, so it does not matter how the reference spells one."""
    for index, node in graph.steps("elementwise", "move"):
        if not node.dtype.is_float or graph.origin(index) != index:
            continue
        for source, form, own, factor in _activations_at(graph, index):
            for name, gate in _GATES.items():
                run = partial(_scaled_form, factor, form, gate)
                changed = {
                    index: node._replace(name="tanh", kind="elementwise", run=run, args=(source,))
                }
                if name != own:
                    is_usual = {name, own} == {"GELU by erf", "GELU by tanh"}
                    yield Edit(
                        "wrong-function",
                        f"it used {name} for {own}",
                        index,
                        changed,
                        is_usual=is_usual,
                    )
            if form is _FORMS[0] and factor == 1:
                changed = {index: node._replace(run=np.asarray, args=(source,))}
                yield Edit("step-skipped", f"it left out {own}", index, changed)
                changed = {index: node._replace(run=_sigmoid, args=(source,))}
                yield Edit("wrong-function", f"it used sigmoid for {own}", index, changed)
            break


def _scaled_form(factor: float, form: _Function, gate: _Function, x: HostArray) -> Any:
    return factor * form(gate, x)


def _activations_at(graph: Graph, index: int) -> Iterator[tuple[int, _Function, str, float]]:
    """Each earlier node of which this one is a known function, up to a factor."""
    shape, waiting = graph.values[index].shape, list(graph.nodes[index].args)
    sources: list[int] = []
    while waiting and len(sources) < 32:
        each = waiting.pop(0)
        if (
            graph.values[each].shape == shape
            and graph.nodes[each].dtype.is_float
            and each not in sources
        ):
            sources.append(each)
            waiting += graph.nodes[each].args if graph.nodes[each].kind != "product" else ()
    at = np.linspace(0, graph.values[index].size - 1, 48).astype(int)
    at[0] = graph.values[index].argmax()  # In a trained layer, few may be above zero.
    own = graph.values[index].flat[at]
    for source in sources:
        x = graph.values[source].flat[at]
        if x.min() >= 0 or x.max() <= 0:  # On one side of zero, too much looks like ReLU.
            continue
        for form in _FORMS:
            for name, gate in _GATES.items():
                known = form(gate, x)
                factor = float(np.round(known @ own / (known @ known), 6))
                if factor and np.abs(own - factor * known).max() < 1e-6 * np.abs(own).max():
                    yield source, form, name, factor


def other_functions(graph: Graph) -> Iterator[Edit]:
    for index, node in graph.steps("elementwise", "move"):
        for name in next((each for each in _LOOK_ALIKES if node.name in each), ()):
            if name != node.name and index not in graph.positions:
                changed = graph.replaced(index, partial(_instead, _FUNCTIONS[name]))
                yield Edit(
                    "wrong-function", f"it used {name} for {graph.step_name(index)}", index, changed
                )
        if node.name == "max" and node.axes and node.is_float:
            changed = graph.operand(index, 0, np.abs)
            yield Edit(
                "wrong-function", "it took the largest magnitude for the maximum", index, changed
            )
        if node.name in ("sin", "conj_physical", "polar"):
            changed = graph.result(index, np.negative if node.name == "sin" else np.conj)
            yield Edit("wrong-function", "it turned by the opposite angle", index, changed)
    for index, node in graph.steps("cast"):
        if node.dtype.kind == "int" and graph.nodes[node.args[0]].is_float:
            changed = graph.operand(index, 0, np.rint)
            yield Edit(
                "wrong-function",
                "it rounded to the nearest integer, where the cast cuts toward zero",
                index,
                changed,
            )


def _instead(function: _Function, own: _Function, *given: HostArray) -> Any:
    return function(*given)


def skipped_steps(graph: Graph) -> Iterator[Edit]:
    for index, node in graph.steps("elementwise", "move"):
        if (node.kind == "move" and node.name not in _CHOOSING) or node.name in COMPARISONS:
            continue
        for at, arg in enumerate(node.args):
            if (
                graph.nodes[graph.origin(arg)].kind == "number"
                or graph.values[arg].dtype == bool
                or arg in graph.masks
            ):
                continue
            others = [each for each in node.args if each != arg]
            what = graph.step_name(index)
            if node.name == "div" and at == 1 and others and graph.describe(others[0]) == "1":
                what = "the reciprocal"
            elif len(node.args) == 2 and others:
                word = {"mul": "by", "div": "by", "add": "of", "sub": "of"}.get(node.name, "with")
                what += f" {word} {graph.describe(others[0])}"
            cause, evidence = _skipping(graph, index, others, f"it left out {what}")
            is_usual = graph.values[arg].shape == node.shape and not _subtracts_maximum(graph, node)
            yield Edit(
                cause,
                evidence,
                index,
                graph.replaced(index, partial(_passed_on, at)),
                is_usual=is_usual and node.name not in TO_INTEGERS,
            )
    yield from _skipped_calls(graph)
    for index in graph.inputs:
        if graph.nodes[index].is_float and len(graph.nodes[index].shape) == 1:
            changed = graph.result(index, np.zeros_like)
            yield Edit(
                "step-skipped",
                f"it left out {graph.describe(index)}",
                graph.line_of(index),
                changed,
            )


def _skipping(graph: Graph, index: int, others: list[int], evidence: str) -> tuple[str, str]:
    """What it means to leave a step out depends on what the step is for."""
    if masks := graph.masks.intersection(others):
        if any(map(partial(ignores_a_label, graph), masks)):
            return "wrong-count", "it counted the elements that are to be ignored"
        return "mask-misplaced", "it ignored the mask"
    if index in graph.positions:
        return "index-shifted", evidence
    return "wrong-count" if any(map(partial(is_count, graph), others)) else "step-skipped", evidence


def ignores_a_label(graph: Graph, mask: int) -> bool:
    """Whether the mask tests integers against a number such as -100."""
    tests = (
        graph.nodes[i]
        for i in graph.program.ancestors([mask])
        if graph.nodes[i].name in ("eq", "ne")
    )
    return any(
        graph.nodes[i].kind == "number" and graph.values[i] < 0 for test in tests for i in test.args
    )


def is_count(graph: Graph, index: int) -> bool:
    """Whether it is a number of terms, by which a sum is divided."""
    node, value = graph.nodes[origin := graph.origin(index)], graph.values[graph.origin(index)]
    if node.kind == "sum":
        return graph.origin(node.args[0]) in graph.masks
    for user in (graph.nodes[each] for each in graph.uses(origin) if node.kind == "number"):
        total = graph.nodes[graph.origin(user.args[0])]
        if user.name == "div" and total.kind == "sum" and total.axes:
            shape = graph.values[total.args[0]].shape
            sizes = [shape[axis] for axis in total.axes]
            return value.item() in (math.prod(sizes), math.prod(sizes) - 1, *sizes)
    return False


def _subtracts_maximum(graph: Graph, node: Node) -> bool:
    """That changes no value, so no input shows it."""
    return any(
        graph.nodes[i].name == "max"
        for arg in node.args[1:]
        for i in graph.program.ancestors([arg])[-4:]
    )


def _passed_on(at: int, own: _Function, *given: HostArray) -> HostArray:
    return np.broadcast_to(given[at], np.broadcast_shapes(*(each.shape for each in given)))


def _skipped_calls(graph: Graph) -> Iterator[Edit]:
    """A fused call, or a whole line, that gives back one of its operands."""
    groups: dict[tuple[str, Hashable], list[int]] = {}
    for index in graph.live:
        source, function, site, _ = graph.nodes[index].caller
        if graph.nodes[index].args:
            groups.setdefault((function, site[0]), []).append(index)  # type: ignore[index]
            groups.setdefault(("this line", source), []).append(index)
    for (what, _), members in groups.items():
        last = graph.nodes[members[-1]]
        given = {arg for each in members for arg in graph.nodes[each].args} - set(members)
        if sum(graph.nodes[each].kind not in ("move", "cast") for each in members) > 1:
            for arg in sorted(given):
                if graph.values[arg].shape == last.shape and graph.nodes[arg].is_float:
                    changed = {members[-1]: last._replace(run=np.asarray, args=(arg,), kind="cast")}
                    yield Edit("step-skipped", f"it left out {what}", members[-1], changed)


def repeated_steps(graph: Graph) -> Iterator[Edit]:
    for index, node in graph.named("add", "sub", "mul", "div"):
        for at, arg in enumerate(node.args):
            if (
                graph.nodes[graph.origin(arg)].kind == "input"
                and graph.values[node.args[1 - at]].shape == node.shape
            ):
                changed = graph.replaced(index, partial(_twice, 1 - at))
                yield Edit(
                    "applied-twice", f"it applied {graph.describe(arg)} twice", index, changed
                )


def _twice(at: int, own: _Function, *given: HostArray) -> Any:
    return own(*given[:at], own(*given), *given[at + 1 :])
