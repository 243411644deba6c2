"""The steps that lead to one of the port's tensors from its earlier ones, as a program."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorop_cli.auditing.live.hooks import values_of
from tensorop_cli.auditing.live.tape import Recording, Site
from tensorop_cli.core.dtypes import DType, coarser
from tensorop_cli.reference.program import Node, Program
from tensorop_cli.tensors.tensor import HostArray

OUTPUT = "y"
_LARGE_WEIGHT = 1 << 22
_MOST_WEIGHTS_KEPT = 1 << 25
_TURNS = {"t", "permute", "transpose", "alias", "detach", "clone"}
_RESHAPES: dict[str, Callable[..., Any]] = {"view": np.reshape, "expand": np.broadcast_to}

WeightOf = Callable[[str], Any]
"""From its name in the reference, a weight as a PyTorch tensor."""


class Segment(NamedTuple):
    nodes: list[Node]
    """The last is the output."""
    given: dict[int, Site]
    weights: dict[int, str]
    unknown: str | None
    """Why it cannot be computed."""

    @property
    def program(self) -> Program:
        return Program(self.nodes, {OUTPUT: len(self.nodes) - 1})

    @property
    def matrices(self) -> list[str]:
        return [name for at, name in self.weights.items() if len(self.nodes[at].shape) > 1]

    def zeroed(self, ignored: HostArray) -> "Segment":
        """With a last step that gives zeros where the output does not count."""
        last = self.nodes[-1]
        caller = last.caller._replace(site="ignored")
        run, args = partial(np.where, ignored, 0), (len(self.nodes) - 1,)
        step = Node("zeroed", "move", run, args, last.shape, last.dtype, caller)
        return self._replace(nodes=[*self.nodes, step])

    def changed(self, nodes: dict[int, Node]) -> "Segment":
        return self._replace(nodes=[nodes.get(at, node) for at, node in enumerate(self.nodes)])


def segment_of(recording: Recording, site: Site) -> Segment:
    def read(user: int) -> tuple[int, ...]:
        pairs = ((arg, recording.replaced.get(arg, user)) for arg in recording.nodes[user].args)
        return tuple(given if given < user else arg for arg, given in pairs)

    args, waiting = dict[int, tuple[int, ...]](), [site.node]
    while waiting:
        if (index := waiting.pop()) not in args:
            args[index] = read(index)
            waiting += args[index]
    places = {index: at for at, index in enumerate(sorted(args))}
    return Segment(
        [recording.nodes[i]._replace(args=tuple(places[a] for a in args[i])) for i in places],
        {at: recording.given[i] for i, at in places.items() if i in recording.given},
        {at: recording.weights[i] for i, at in places.items() if i in recording.weights},
        next((recording.unknown[i] for i in places if i in recording.unknown), None),
    )


def in_half(segment: Segment, half: DType) -> Segment:
    """Each step on activations may round, and so may its operands. Tables of positions may not."""
    nodes, program = segment.nodes, segment.program
    starts = [at for at in segment.given if nodes[at].is_float]
    starts += [at for at in segment.weights if len(nodes[at].shape) > 1]
    steps = program.descendants(starts)
    waiting = [arg for at in steps for arg in nodes[at].args]
    while waiting:
        if (at := waiting.pop()) not in steps:
            steps.add(at)
            waiting += nodes[at].args if nodes[at].kind in ("move", "cast") else ()
    return segment.changed(
        {
            at: nodes[at]._replace(dtype=coarser(nodes[at].dtype, half) or half)
            for at in steps
            if nodes[at].dtype.is_float and nodes[at].kind != "input"
        }
    )


def blocks_of(
    segment: Segment, weight_of: WeightOf, rounded_to: DType | None
) -> Iterator[tuple[Segment, Any]]:
    """With its weights filled in, and the index of the output's part that each block gives.

    A large weight is never widened whole: a lookup reads its rows, and a product a few columns.
    """
    nodes, changed, weight_of = segment.nodes, dict[int, Node](), cache(weight_of)
    keeps = sum(prod(nodes[at].shape) for at in segment.weights) <= _MOST_WEIGHTS_KEPT

    def reading(node: Node, name: str, index: Any = ...) -> Node:
        run = partial(_weight, weight_of, name, rounded_to, index)
        dtype = coarser(node.dtype, *filter(None, [rounded_to])) or node.dtype
        return node._replace(run=cache(run) if keeps else run, dtype=dtype)

    large = [at for at in segment.weights if prod(nodes[at].shape) > _LARGE_WEIGHT]
    for at, node in enumerate(nodes):
        if at in segment.weights:
            changed[at] = reading(node, segment.weights[at])
        elif node.name == "embedding" and node.args[0] in large:
            name = segment.weights[node.args[0]]
            run = partial(_weight, weight_of, name, rounded_to)
            changed[at] = node._replace(run=run, args=node.args[1:], kind="move")
    segment = segment.changed(changed)
    used = set(segment.program.ancestors([len(nodes) - 1]))
    large = [at for at in large if at in used]
    if len(large) != 1 or not (split := _sharing_columns(segment, large[0])):
        yield segment, ...
        return
    size = nodes[-1].shape[-1]
    count = max(prod(nodes[large[0]].shape), 4 * prod(nodes[-1].shape)) * 2 // _LARGE_WEIGHT
    step, keeps = -(-size // count), True
    for start in range(0, size, step):
        part, changed = slice(start, min(start + step, size)), {}
        for at in split:
            node, axis = segment.nodes[at], nodes[at].shape.index(size)
            shape = (*node.shape[:axis], part.stop - start, *node.shape[axis + 1 :])
            if at in segment.weights:
                node = reading(node, segment.weights[at], (slice(None),) * axis + (part,))
            elif node.name in _RESHAPES:
                node = node._replace(run=partial(_RESHAPES[node.name], shape=shape))
            changed[at] = node._replace(shape=shape)
        yield segment.changed(changed), (..., part)


def by_heads(segment: Segment) -> Segment:
    """An input that is only ever reshaped comes in that shape, so a cause can name its axes."""
    nodes, changed = segment.nodes, {}
    uses = Counter(arg for node in nodes for arg in node.args)
    for at, node in enumerate(nodes):
        if node.name == "view" and node.args[0] in segment.given and uses[node.args[0]] == 1:
            own = nodes[node.args[0]]
            if len(node.shape) > len(own.shape):
                changed[at] = own.giving(own.run().reshape(node.shape))._replace(shape=node.shape)
    return segment.changed(changed)


def _sharing_columns(segment: Segment, weight: int) -> list[int]:
    """The nodes that have the output's last axis, if they keep its columns apart."""
    nodes = segment.nodes
    if not nodes[-1].shape or (size := nodes[-1].shape[-1]) not in nodes[weight].shape:
        return []
    split = [at for at, node in enumerate(nodes) if size in node.shape]
    for at in split:
        node = nodes[at]
        is_apart = at in segment.weights or node.name in _TURNS
        is_apart |= node.shape[-1] == size and (
            node.kind in ("elementwise", "cast") or node.name in ("mm", *_RESHAPES)
        )
        if not is_apart or node.shape.count(size) > 1 or not (node.args or at in segment.weights):
            return []
    readers = {at for at, node in enumerate(nodes) if not set(node.args).isdisjoint(split)}
    return split if readers <= set(split) else []


def _weight(weight_of: WeightOf, name: str, rounded_to: DType | None, index: Any) -> HostArray:
    part = weight_of(name).detach()[torch.tensor(index) if isinstance(index, np.ndarray) else index]
    return values_of(part.to(getattr(torch, rounded_to.name)) if rounded_to else part)
