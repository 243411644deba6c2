"""Faults of attention between its projections, which change several of its inputs together."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from tensorop_cli.check.results import Cause
from tensorop_cli.reference.edits.graph import Edit, Graph, Nodes
from tensorop_cli.reference.search import Search
from tensorop_cli.tensors.tensor import HostArray

_MOST_INPUTS = 4
_PAIRS = "neighbours", "the halves"
_FIXES = {
    "wrong-pairing": "pair them as the reference does, or convert the weights to the port's order",
    "step-skipped": "rotate the queries and the keys by their positions",
}


def head_causes(search: Search) -> list[Cause]:
    graph = search.graph
    inputs = [at for at, node in graph.steps("input") if node.is_float]
    heads = [at for at in inputs if len(graph.nodes[at].shape) == 4]
    if not (heads[1:] and any(graph.steps("product"))):
        return []
    inputs = [at for at in inputs if at not in graph.masks and graph.values[at].size]
    if not (heads := [at for at in heads if at in inputs][:_MOST_INPUTS]):
        return []
    edits = (*_other_rotations(graph, heads, inputs), *_other_groups(graph, heads))
    return [
        Cause(
            each.edit.id,
            f"as if {each.edit.evidence}",
            _FIXES[each.edit.id],
            stage="addressing",
            source=graph.nodes[each.edit.at].caller.source,
        )
        for each in search.explaining(list(search.tried(edits)))
    ]


def _other_rotations(graph: Graph, heads: list[int], inputs: list[int]) -> Iterator[Edit]:
    """Reordering Q and K alike changes nothing but the pairs that a rotation sees."""
    products = graph.program.descendants(at for at, _ in graph.steps("product"))
    turns = [at for at, _ in graph.named("neg", "sub", "complex") if at not in products]
    if not turns:
        return
    width = graph.nodes[heads[0]].shape[-1]
    tables = [at for at in inputs if at not in heads and graph.nodes[at].shape[-1:] <= (width,)]
    turned = {graph.nodes[at].shape[-1] for at in tables if graph.nodes[at].shape} | {width}
    for pair in combinations((at for at in heads if graph.nodes[at].shape[-1] == width), 2):
        for size in sorted(each for each in turned if each % 2 == 0):
            for outer, (own, right) in ((size // 2, _PAIRS), (2, _PAIRS[::-1])):
                order = np.r_[_regrouped(size, outer), size:width]
                evidence = f"its rotary embedding paired {own}, where the reference's pairs {right}"
                changed = graph.results(pair, partial(np.take, indices=order, axis=-1))
                yield Edit("wrong-pairing", evidence, turns[0], changed)
                # It may go on using the tables that were laid out for the other pairs.
                alike = [at for at in tables if graph.nodes[at].shape[-1:] == (size,)]
                also = graph.results(alike, partial(np.take, indices=order[:size], axis=-1))
                yield Edit("wrong-pairing", evidence, turns[0], changed | also)
    if len(tables) == 2:
        unturned: Nodes = {}
        for at in tables:
            is_cosine = graph.values[at].mean() > sum(graph.values[e].mean() for e in tables) / 2
            unturned |= graph.fixed(at, np.full_like(graph.values[at], is_cosine))
        yield Edit("step-skipped", "it left out the rotary embedding", turns[0], unturned)


def _other_groups(graph: Graph, heads: list[int]) -> Iterator[Edit]:
    """Giving query heads other keys is reordering them, and then the result's heads."""
    query = max(heads, key=lambda at: graph.values[at].size)
    shape, result = graph.nodes[query].shape, graph.nodes[graph.output].shape
    others = (graph.nodes[at].shape for at in heads)
    for axis, shared in sorted({(a, s[a]) for s in others for a in (1, 2) if 1 < s[a] < shape[a]}):
        count, each = shape[axis], shape[axis] // shared
        if count % shared or not result or result[-1] % count:
            continue
        spreading = (at for at, node in graph.steps("move") if node.name in ("expand", "repeat"))
        at = next(
            (at for at in spreading if len(graph.nodes[at].shape) == 5), graph.origin(graph.output)
        )
        for outer, words in (
            (each, f"i % {shared}, not i // {each}"),
            (shared, f"i // {each}, not i % {shared}"),
        ):
            order = _regrouped(count, outer)
            changed = graph.result(query, partial(np.take, indices=order, axis=axis))
            changed |= graph.result(graph.output, partial(_in_heads, np.argsort(order)))
            evidence = f"query head i read the keys and values of head {words}"
            yield Edit("wrong-pairing", evidence, at, changed)


def _regrouped(size: int, outer: int) -> HostArray:
    return np.arange(size).reshape(outer, -1).T.ravel()


def _in_heads(order: HostArray, values: HostArray) -> HostArray:
    return values.reshape(*values.shape[:-1], order.size, -1).take(order, -2).reshape(values.shape)
