"""Masks and positions that are shifted, turned round or ignored."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensorop_cli.core.text import plural
from tensorop_cli.reference.edits.arithmetic import ignores_a_label
from tensorop_cli.reference.edits.graph import MASKED, Edit, Graph, Nodes, shifted
from tensorop_cli.reference.program import COMPARISONS
from tensorop_cli.tensors.tensor import HostArray

_MISPLACED = "mask-misplaced"
_FINITE_FILLS = (0.0, -1e4, -5e4, -65504.0, -1e3, -100.0, -1e6, -1e9)


def misplaced_masks(graph: Graph) -> Iterator[Edit]:
    for index, node in graph.named(*COMPARISONS):
        if index not in graph.masks:
            continue
        for constant in (True, False):
            changed = graph.result(index, partial(np.full_like, fill_value=constant))
            yield Edit(_MISPLACED, "it ignored this test of the mask", index, changed)
        rows, columns = (1, 1, *node.shape)[-2:]
        limits = [int(graph.values[i]) for i in node.args if graph.nodes[i].kind == "number"]
        shifts = [1, -1, columns - rows, rows - columns, 2, -2]
        shifts += [
            sign * each for limit in limits for each in (limit, limit // 2) for sign in (1, -1)
        ]
        for by in dict.fromkeys(filter(None, shifts)):
            changed = graph.operand(index, 0, partial(np.add, by))
            count = plural(abs(by), f"{_more_or_fewer(graph, changed)} element")
            evidence = f"the mask let each row see {count}"
            if abs(by) == abs(columns - rows) > 1:
                evidence += ", being aligned with the other corner"
            yield Edit(_MISPLACED, evidence, index, changed, {"shift": abs(by)})
        if rows > 1 < columns:
            for corner in {0, columns - rows}:
                changed = graph.result(index, partial(_mirrored, corner))
                yield Edit(
                    _MISPLACED, "the mask lay on the other side of the diagonal", index, changed
                )
    for index, node in graph.steps():
        is_applied = any(user not in graph.masks for user in graph.users[index])
        if index in graph.masks and is_applied and node.shape and not ignores_a_label(graph, index):
            yield from _turned(graph, index)
        if node.kind == "number" and node.is_float and graph.values[index].real <= MASKED:
            for fill in _FINITE_FILLS:
                evidence = f"masked values became {fill:g}, not {graph.describe(index)}"
                yield Edit(
                    _MISPLACED,
                    evidence,
                    index,
                    graph.fixed(index, np.asarray(fill)),
                    {"estimate": fill},
                )


def _more_or_fewer(graph: Graph, changed: Nodes) -> str:
    """By what is hidden once the changed mask is applied, since true may keep or hide."""
    later = graph.program.descendants(changed).intersection(graph.live)
    data = graph.program.descendants(i for i in graph.inputs if graph.nodes[i].is_float)
    applied = min((i for i in later & data if graph.nodes[i].is_float), default=graph.output)
    known = {i: graph.values[i] for i in graph.live if i not in later}
    (after,) = graph.program.edited(changed)._replace(outputs={"": applied}).run(known).values()
    now, before = (np.sum((v == 0) | (v.real <= MASKED)) for v in (after, graph.values[applied]))
    if applied in graph.masks:  # It is yet to be added, so its zeros keep.
        now, before = (np.sum(each <= MASKED) for each in (after, graph.values[applied]))
    return "more" if now < before else "fewer"


def _mirrored(corner: int, mask: HostArray) -> HostArray:
    """Of a mask that is constant along each diagonal."""
    rows, columns = mask.shape[-2:]
    offsets = 2 * corner - (np.arange(columns) - np.arange(rows)[:, None])
    offsets = np.clip(offsets, 1 - rows, columns - 1)
    return mask[..., np.maximum(-offsets, 0), np.maximum(offsets, 0)]


def _turned(graph: Graph, index: int) -> Iterator[Edit]:
    """Changes to a finished mask, wherever it came from."""
    at, value = graph.line_of(graph.origin(index)), graph.values[index]
    if value.dtype == bool:
        yield Edit(_MISPLACED, "the mask was inverted", at, graph.result(index, np.logical_not))
    rows, columns = (1, *value.shape)[-2:]
    if rows == columns:
        yield Edit(
            _MISPLACED, "the mask was transposed", at, graph.result(index, np.matrix_transpose)
        )
    for by in dict.fromkeys(filter(None, (1, -1, *[columns - rows, rows - columns] * (rows > 1)))):
        evidence = f"the mask lay {abs(by):,} further to the {'left' if by > 0 else 'right'}"
        yield Edit(
            _MISPLACED,
            evidence,
            at,
            graph.result(index, partial(shifted, axis=-1, by=by)),
            {"shift": abs(by)},
        )


def shifted_positions(graph: Graph) -> Iterator[Edit]:
    for index, node in graph.steps():
        value = graph.values[index]
        if index not in graph.positions or graph.origin(index) != index or not value.size:
            continue
        # Those that only make a mask are tried as that mask's edge.
        if all(user in graph.masks for user in graph.uses(index)) and node.kind != "input":
            continue
        name = graph.describe(index) if node.kind == "input" else "the positions"
        cause = (
            _MISPLACED
            if all(user in graph.masks for user in graph.uses(index))
            else "index-shifted"
        )
        changes: dict[str, Any] = {
            "were 1 too large": lambda v: np.where(v < 0, v, v + 1),
            "were 1 too small": lambda v: np.where(v <= 0, v, v - 1),
            "began at -1": lambda v: v - 1,
            "were all 0": np.zeros_like,
        }
        if value.ndim:
            changes["began at 0"] = lambda v: v - v[..., :1]
            changes["were 0, 1, 2 and so on"] = lambda v: np.zeros_like(v) + np.arange(v.shape[-1])
            changes["were counted on from one row to the next"] = lambda v: np.arange(
                v.size, dtype=v.dtype
            ).reshape(v.shape)
        for words, change in changes.items():
            yield Edit(cause, f"{name} {words}", graph.line_of(index), graph.result(index, change))
    yield from _shifted_slices(graph)


def _shifted_slices(graph: Graph) -> Iterator[Edit]:
    """All the slices that take one range, as those of a table of sines and one of cosines do."""
    alike: dict[tuple[int, int, int], list[tuple[int, int]]] = {}
    for index, node in graph.steps("move"):
        part, whole = graph.values[index], graph.values[node.args[0]] if node.args else None
        if whole is None or part.strides != whole.strides or not np.may_share_memory(part, whole):
            continue
        cut = [axis for axis in range(part.ndim) if part.shape[axis] != whole.shape[axis]]
        if len(cut) == 1 and whole.strides[axis := cut[0]]:
            start = (part.ctypes.data - whole.ctypes.data) // whole.strides[axis]
            alike.setdefault((start, part.shape[axis], whole.shape[axis]), []).append((index, axis))
    for (start, length, size), slices in alike.items():
        for other in dict.fromkeys((0, start + 1, start - 1, size - length)):
            if other != start and 0 <= other <= size - length:
                changed: Nodes = {}
                for index, axis in slices:
                    changed |= graph.replaced(index, partial(_sliced, axis, other, length))
                evidence = (
                    f"it read {graph.describe(slices[0][0])} from index {other:,}, not {start:,}"
                )
                yield Edit("index-shifted", evidence, slices[0][0], changed)


def _sliced(axis: int, start: int, length: int, own: Any, whole: HostArray) -> HostArray:
    return whole.take(np.arange(start, start + length), axis)
