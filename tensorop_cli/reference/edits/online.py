"""Online softmax that loses track of the maximum."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from tensorop_cli.reference.edits.graph import BLOCKS, Edit, Graph, Nodes
from tensorop_cli.tensors.tensor import HostArray


def behind_in_blocks(logits: HostArray, axis: int, size: int, runs: bool = True) -> HostArray:
    """How far below the row's maximum is that of each logit's block, or of the blocks so far."""
    width = logits.shape[axis]
    maxima = np.maximum.reduceat(logits, np.arange(0, width, size), axis)
    maxima = np.maximum.accumulate(maxima, axis) if runs else maxima
    return _gaps(maxima.max(axis, keepdims=True), maxima).take(np.arange(width) // size, axis)


def _behind_in_lanes(logits: HostArray, axis: int, lanes: int, runs: bool = True) -> HostArray:
    """A lane takes every so many logits. Lanes that keep a running maximum are merged rightly."""
    rows, width = np.moveaxis(logits, axis, -1), logits.shape[axis]
    padded = np.full((*rows.shape[:-1], width + -width % lanes), -np.inf)
    padded[..., :width] = rows
    so_far = np.maximum.accumulate(padded.reshape(*rows.shape[:-1], -1, lanes), -2)
    own = so_far[..., -1:, :]
    gaps = _gaps(own, so_far) if runs else _gaps(own.max(-1, keepdims=True), own)
    gaps = np.broadcast_to(gaps, so_far.shape).reshape(padded.shape)
    return np.moveaxis(gaps[..., :width], -1, axis)


def _gaps(right: HostArray, used: HostArray) -> HostArray:
    return np.where(np.isfinite(used), right - used, 0)


_SUM, _TERMS, _BOTH = "the sum", "the terms", "the terms and their sum"
_FORMS = (
    (behind_in_blocks, "each block of {:,} had not been rescaled as the maximum rose", True),
    (partial(behind_in_blocks, runs=False), "each block of {:,} had kept its own maximum", True),
    (_behind_in_lanes, "each of {:,} lanes had not been rescaled as its maximum rose", False),
    (partial(_behind_in_lanes, runs=False), "each of {:,} lanes had kept its own maximum", False),
)
"""With whether the stored terms may be stale too."""


def stale_maxima(graph: Graph, sizes: Iterable[int] = BLOCKS) -> Iterator[Edit]:
    """`sizes` are those of a block, and numbers of lanes."""
    for index, node in graph.named("max"):
        logits, later = graph.values[node.args[0]], graph.program.descendants([index])
        powers = (i for i, own in graph.named("exp", "exp2") if own.shape == logits.shape)
        pairs = ((i, use) for i in powers if i in later for use in graph.uses(i))
        pair = next((each for each in pairs if graph.nodes[each[1]].name == "sum"), None)
        if len(node.axes) != 1 or not node.is_float or pair is None:
            continue
        for size in (each for each in sizes if each < logits.shape[node.axes[0]]):
            for behind, words, has_terms in _FORMS:
                gaps = cache(partial(behind, logits, node.axes[0], size))
                for what in (_SUM, _TERMS, _BOTH) if has_terms else (_SUM,):
                    evidence = f"{what} of {words.format(size)}"
                    changed = _stale(graph, *pair, gaps, what)
                    yield Edit("stale-maximum", evidence, index, changed, {"block": size})


def _stale(graph: Graph, powers: int, total: int, gaps: Any, what: str) -> Nodes:
    exp = getattr(np, graph.nodes[powers].name)
    if what == _SUM:
        return graph.operand(total, 0, lambda terms: terms * exp(gaps()))
    both = graph.result(graph.nodes[powers].args[0], lambda exponents: exponents + gaps())
    return both | graph.fixed(total, graph.values[total]) if what == _TERMS else both
