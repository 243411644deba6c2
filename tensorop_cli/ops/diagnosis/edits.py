"""Edits that need a formula's names, or rows of a known kind. The rest are in reference/edits."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, combinations
from typing import Any

import numpy as np

from tensorop_cli.check.diagnosis.half_sums import HALF_ACCUMULATION, half_sum, lane_counts
from tensorop_cli.core.dtypes import FLOAT16
from tensorop_cli.core.text import plural
from tensorop_cli.ops.diagnosis.graph import NamedGraph
from tensorop_cli.reference.edits import arithmetic, precision
from tensorop_cli.reference.edits.graph import Edit, Nodes
from tensorop_cli.tensors.tensor import HostArray


def mistaken_factors(graph: NamedGraph) -> Iterator[Edit]:
    """In a gradient, some uses of a value take another, or the value times one more factor."""
    for index, name in graph.names.items():
        users = [each for each in graph.users[index] if graph.stage(each) == "gradient"]
        groups = chain.from_iterable(combinations(users, n + 1) for n in range(len(users)))
        for group in groups:
            lines = list(dict.fromkeys(map(graph.line, group)))
            places = " and ".join(f"`{expression}`" for _, expression in lines[1:])
            for other, value in _stand_ins(graph, index):
                changed: Nodes = {}
                for user in group:
                    changed |= graph.replaced(user, partial(_with, graph, user, index, value))
                sums = [text for result, text in lines if result.endswith("_sum")]
                term = ", ".join(sums) or name
                if graph.nodes[graph.output].kind == "sum":
                    term = re.sub(rf"\b{name}\b", other, lines[0][1][len("sum(") : -1])
                evidence = f"it took {other} for {name}" + f" in {places}, and" * bool(places)
                yield Edit("gradient-term", evidence, group[0], changed, {"term": term})


def _stand_ins(graph: NamedGraph, index: int) -> Iterator[tuple[str, Callable[[], HostArray]]]:
    values, shape = graph.named_values, graph.nodes[index].shape
    later = graph.program.descendants([index]) - {index}
    names = {i: n for i, n in graph.names.items() if i not in later and n != "terms"}
    earlier = graph.program.ancestors([index])
    for each, name in names.items():
        if each != index and values[each].shape == shape:
            yield name, partial(np.asarray, values[each])
    for each, name in names.items():
        for factor, other in names.items() if each in earlier else ():
            is_usual = each == index or other in ("rstd", "weight")
            if (
                is_usual
                and values[each].shape == shape
                and values[factor].size <= values[each].size
            ):
                yield f"{name} * {other}", partial(np.multiply, values[each], values[factor])


def _with(
    graph: NamedGraph,
    user: int,
    index: int,
    value: Callable[[], HostArray],
    own: Callable[..., Any],
    *given: HostArray,
) -> Any:
    operands = zip(graph.nodes[user].args, given, strict=True)
    return own(*(value() if arg == index else each for arg, each in operands))


def moved_steps(graph: NamedGraph) -> Iterator[Edit]:
    """A factor that comes after all else, and two sums that trade places."""
    for index, node in graph.named("mul"):
        factor = graph.origin(node.args[1])
        if graph.nodes[factor].kind == "input" and index != graph.output:
            changed = graph.replaced(index, lambda own, value, _: value)
            changed |= graph.result(graph.output, partial(np.multiply, graph.values[factor]))
            evidence = f"it multiplied the result by {graph.describe(factor)}, and not the value"
            yield Edit("steps-reordered", evidence, index, changed)
    sums = [i for i, _ in graph.steps("sum") if graph.stage(i) == "gradient"]
    for a, b in combinations(sums, 2):
        changed = graph.fixed(a, graph.values[b]) | graph.fixed(b, graph.values[a])
        yield Edit("operands-swapped", f"it swapped `{graph.line(b)[1]}` with the sum", a, changed)


def left_out_of_sums(graph: NamedGraph) -> Iterator[Edit]:
    """A kernel reads each row twice, and a step is missing from one of the two loops."""
    sums = [index for index, _ in graph.steps("sum")]
    for edit in arithmetic.skipped_steps(graph):
        later = graph.program.descendants(edit.nodes)
        if edit.id == "step-skipped" and (chosen := [each for each in sums if each in later]):
            changed: Nodes = {}
            for each in chosen:
                changed[each] = graph.nodes[each]._replace(
                    run=partial(graph.value_under, edit.nodes, each), args=()
                )
            yield edit._replace(evidence=f"{edit.evidence}, for the sums only,", nodes=changed)


def other_reductions(graph: NamedGraph) -> Iterator[Edit]:
    """A sum that was never taken, or never divided, or whose 1 / n was taken in integers."""
    sums = [index for index, _ in graph.steps("sum") if index != graph.output]
    for index in sums:
        changed = graph.replaced(index, lambda own, terms: terms)
        yield Edit("step-skipped", "each element took its own term for the sum", index, changed)
    counts = [index for index, _ in graph.steps("number") if arithmetic.is_count(graph, index)]
    for group in [[each] for each in counts] + [counts] * (len(counts) > 1):
        changed = graph.results(group, partial(np.full_like, fill_value=np.inf, dtype=float))
        evidence = "it multiplied by 1 / n in integers, which is 0,"
        yield Edit("wrong-count", evidence, graph.uses(group[0])[0], changed, {"count": 0})
    if counts[1:]:
        changed = graph.results(counts, np.ones_like)
        yield Edit("wrong-count", "it divided no sum by n, starting", counts[0], changed)


def other_guards(graph: NamedGraph) -> Iterator[Edit]:
    """A magnitude for a square, and a floor for a small number that is added."""
    for index, node in graph.named("mul", "add"):
        first, second = map(graph.origin, node.args)
        if node.name == "mul" and first == second:
            changed = graph.replaced(index, lambda own, value, _: np.abs(value))
            yield Edit("wrong-function", "it took the magnitude for the square", index, changed)
        elif node.name == "add" and graph.nodes[second].kind == "number":
            changed = graph.replaced(index, lambda own, *given: np.maximum(*given))
            yield Edit("wrong-function", "it took the maximum for the addition", index, changed)


def half_sums_in_lanes(graph: NamedGraph) -> Iterator[Edit]:
    """Half-precision sums behind dx, where regression cannot recover them, in each order."""
    sums = [index for index, _ in graph.steps("sum")]
    if graph.stage(graph.output) != "gradient" or graph.output in sums:
        return
    # The first sums that a kernel takes are the statistics, unless it is given them.
    chosen = [each for each in sums if graph.stage(each) == graph.stage(sums[0])]
    for dtype in graph.halves if sums else ():
        for lanes in lane_counts(graph.nodes[graph.output].shape[1]):
            changed: Nodes = {}
            for each in chosen:
                changed |= graph.replaced(each, partial(_half_sum, dtype, lanes))
            evidence = f"it kept its sums in {dtype}, in {plural(lanes, 'accumulator')}, starting"
            yield Edit(HALF_ACCUMULATION, evidence, chosen[0], changed)


def _half_sum(dtype: Any, lanes: int, own: Callable[..., Any], terms: HostArray) -> HostArray:
    return half_sum(terms, dtype, lanes)


def overflows(graph: NamedGraph) -> Iterator[Edit]:
    """A step that is infinite in float16, and then masked values that give NaN."""
    for index, _ in graph.steps("elementwise"):
        values = np.abs(graph.values[index])
        if ((values > FLOAT16.bits.largest) & np.isfinite(values)).any():
            evidence = f"{graph.describe(index)} overflowed float16"
            yield Edit("half-overflow", evidence, index, graph.result(index, FLOAT16.rounded))
    # An op's only exp is of logits less their maximum, which cannot overflow.
    yield from (each for each in precision.overflows(graph) if graph.nodes[each.at].name != "exp")


def spread_along_columns(graph: NamedGraph) -> Iterator[Edit]:
    """Without keepdims, row i's result goes to column i. The graph starts at a block of rows."""
    reductions = [i for i, node in graph.named("sum", "max", "min") if node.axes]
    width, sites = graph.nodes[graph.output].shape[1], [[each] for each in reductions]
    sums = [each for each in reductions if graph.stage(each) == "gradient"]
    for group in dict.fromkeys(map(tuple, [*sites, sums, reductions])):
        if group:
            what = graph.step_name(group[0]) + " and those after it" * (len(group) > 1)
            evidence = f"{what} of each row went to the column of that number"
            evidence += f", in blocks of {width:,} rows" * (
                graph.nodes[graph.output].shape[0] > width
            )
            yield Edit(
                "wrong-axis", evidence, group[0], graph.results(group, partial(_spread, width))
            )


def _spread(width: int, of_rows: HostArray) -> HostArray:
    sources = np.arange(len(of_rows))[:, None] // width * width + np.arange(width)
    return of_rows.take(sources, mode="clip")
