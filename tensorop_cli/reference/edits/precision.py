"""Values that are held in too narrow a dtype, and values that overflow one."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tensorop_cli.reference.edits.graph import BLOCKS, MASKED, Edit, Graph, Nodes
from tensorop_cli.reference.edits.sums import summed_axis
from tensorop_cli.reference.params import TF32
from tensorop_cli.reference.program import Node
from tensorop_cli.reference.rounding import holds
from tensorop_cli.tensors.tensor import HostArray

_EARLY = "rounded-early"
_MOST_ADDITIONS = 1 << 13
_MOST_ELEMENTS_ADDED = 1 << 25


def _rounded(dtype: DType, values: HostArray) -> HostArray:
    if values.dtype.kind in "cb":
        return values
    floats = values.astype(np.float64).reshape(-1)
    if dtype == TF32:
        return _cut(dtype, floats * (1 + 2.0**-30), nearest=True).reshape(values.shape)
    return np.asarray(dtype.rounded(floats).reshape(values.shape).astype(values.dtype))


def _cut(dtype: DType, values: HostArray, nearest: bool = False) -> HostArray:
    fraction, exponent = np.frexp(values)
    whole = (np.rint if nearest else np.trunc)(np.ldexp(fraction, dtype.bits.digits))
    return np.asarray(np.ldexp(whole, exponent - dtype.bits.digits))


def half_sums(graph: Graph) -> Iterator[Edit]:
    """The total is rounded after each block of terms."""
    for index, node in graph.steps("sum", "product"):
        size = summed_axis(graph, node)[1]
        for dtype in graph.halves if node.axes and node.is_float else ():
            for block in (*BLOCKS, 1, 2):
                count = size // block
                if (
                    1 < count <= _MOST_ADDITIONS
                    and count * graph.values[index].size <= _MOST_ELEMENTS_ADDED
                ):
                    changed = graph.replaced(index, partial(_added_in, dtype, block, node))
                    evidence = (
                        f"{graph.step_name(index)} kept its total in {dtype}, over {size:,} terms"
                    )
                    yield Edit(
                        "half-accumulation",
                        evidence,
                        index,
                        changed,
                        rounds=True,
                        is_usual=block == 16,
                    )


def _added_in(
    dtype: DType, block: int, node: Node, own: Callable[..., Any], *given: HostArray
) -> Any:
    axes = node.axes if node.kind == "product" else node.axes[-1:]
    total = np.zeros(())
    for start in range(0, given[0].shape[axes[0]], block):
        cut = (
            each[(slice(None),) * axis + (slice(start, start + block),)]
            for each, axis in zip(given, axes, strict=True)
        )
        total = _rounded(dtype, np.asarray(total + own(*cut)))
    return total


def early_roundings(graph: Graph) -> Iterator[Edit]:
    """Of one value, of all that lead to one, and of the operands of the products."""
    inexact = [
        index
        for index, node in graph.steps()
        if graph.origin(index) == index
        and (node.is_float or index in graph.positions)
        and node.kind != "move"
    ]
    for dtype in dict.fromkeys((*graph.halves, BFLOAT16, FLOAT16)):
        lossy = [index for index in inexact if not holds(dtype, graph.values[index] * 1.0)]
        to_dtype = partial(_rounded, dtype)
        for index in lossy:
            value, node, at = graph.values[index], graph.nodes[index], graph.line_of(index)
            overflows = np.abs(value).max(initial=0, where=value.real > MASKED) > dtype.bits.largest
            cause, what = "half-overflow" if overflows else _EARLY, graph.describe(index)
            what = "the positions" if index in graph.positions and node.kind != "input" else what
            changed = graph.result(index, to_dtype)
            yield Edit(cause, f"it held {what} in {dtype}", at, changed, rounds=True)
            if node.kind == "elementwise" and not set(map(graph.origin, node.args)).isdisjoint(
                lossy
            ):
                changed = graph.replaced(index, partial(_wholly_in, dtype))
                yield Edit(
                    cause, f"it took {graph.step_name(index)} in {dtype}", at, changed, rounds=True
                )
        for index in lossy if dtype in graph.halves else ():
            earlier = sorted(set(graph.program.ancestors([index])).intersection(lossy))
            if earlier[1:]:
                evidence = f"it held {graph.describe(index)}, and each step before it, in {dtype}"
                yield Edit(
                    _EARLY,
                    evidence,
                    graph.line_of(index),
                    graph.results(earlier, to_dtype),
                    rounds=True,
                )
    yield from _narrow_operands(graph)
    for dtype in graph.halves:
        evidence = f"it cut the result to {dtype} toward zero, and did not round it"
        yield Edit(
            "wrong-function",
            evidence,
            graph.output,
            graph.result(graph.output, partial(_cut, dtype)),
            rounds=True,
        )


def _narrow_operands(graph: Graph) -> Iterator[Edit]:
    products = [(i, node) for i, node in graph.steps("product") if node.is_float]
    narrowings = [(each, partial(_rounded, each)) for each in (TF32, BFLOAT16, FLOAT16)]
    for dtype, narrowed in [*narrowings, (TF32, partial(_cut, TF32))] * bool(products):
        changed: Nodes = {}
        for index, _ in products:
            changed |= graph.replaced(index, partial(_on_each, narrowed))
        evidence = f"it rounded its products' operands to {dtype}, which a precision of"
        evidence += f" {dtype.short} would allow"
        yield Edit(_EARLY, evidence, products[0][0], changed, rounds=True)


def scaled_operands(graph: Graph) -> Iterator[Edit]:
    """The factor after a product is moved onto an operand, perhaps with log2(e), and rounded."""
    for index, node in graph.steps("product"):
        for user in graph.uses(index):
            numbers = [
                graph.values[i].item()
                for i in graph.nodes[user].args
                if graph.nodes[i].kind == "number"
            ]
            if not numbers or graph.nodes[user].name not in ("mul", "div"):
                continue
            factor = numbers[0] ** (1 if graph.nodes[user].name == "mul" else -1)
            for dtype in graph.halves:
                for scale in (
                    factor,
                    factor / log(2),
                    float(_rounded(dtype, np.asarray(float(factor)))),
                ):
                    for at, arg in enumerate(node.args[:2]):
                        exact = factor if scale != factor / log(2) else scale
                        changed = graph.operand(index, at, partial(_scaled_in, dtype, scale, exact))
                        evidence = f"it scaled {graph.describe(arg)} in {dtype}, before the product"
                        yield Edit(_EARLY, evidence, user, changed, rounds=True)


def _wholly_in(dtype: DType, own: Callable[..., Any], *given: HostArray) -> HostArray:
    return _rounded(dtype, np.asarray(_on_each(partial(_rounded, dtype), own, *given)))


def _on_each(change: Callable[[HostArray], Any], own: Callable[..., Any], *given: HostArray) -> Any:
    return own(*map(change, given))


def _scaled_in(dtype: DType, scale: float, undone: float, values: HostArray) -> HostArray:
    return _rounded(dtype, values * scale) / undone


def overflows(graph: Graph) -> Iterator[Edit]:
    """Each puts NaN where a common form of a step would give NaN or infinity."""
    limits = [(dtype, log(dtype.bits.largest)) for dtype in (FLOAT32, FLOAT16)]
    for index, _ in graph.named("tanh", "sigmoid", "exp", "log1p"):
        for dtype, limit in limits:
            for sides, share in (
                ((1,), 1),
                ((1,), 2),
                ((-1,), 1),
                ((-1,), 2),
                ((1, -1), 1),
                ((1, -1), 2),
            ):
                changed = graph.operand(index, 0, partial(_spoilt_past, limit / share, sides))
                past = " or ".join(f"{side * limit / share:.3g}" for side in sides)
                evidence = f"{graph.step_name(index)} used an exp that overflows {dtype}"
                evidence += f", for arguments past {past}"
                yield Edit("not-finite", evidence, index, changed)
    for index, node in graph.named("max"):
        if len(node.axes) != 1 or not node.is_float:
            continue
        logits, (axis,) = graph.values[node.args[0]], node.axes
        hidden = {"a row that is all masked": logits.max(axis) <= MASKED}
        for block in (each for each in (*BLOCKS, 1) if each < logits.shape[axis]):
            maxima = np.maximum.reduceat(logits, np.arange(0, logits.shape[axis], block), axis)
            hidden[f"a row whose first {block:,} values are masked"] = (
                maxima.take(0, axis) <= MASKED
            )
            hidden[f"a row with a block of {block:,} masked values"] = maxima.min(axis) <= MASKED
        for what, rows in hidden.items():
            changed = _spoilt_rows(graph, index, rows)
            yield Edit(
                "not-finite", f"it took -inf minus -inf, or 0 / 0, in {what}", index, changed
            )
        for dtype, limit in limits:
            rows = np.abs(logits.max(axis)) > limit
            evidence = f"it took exp without subtracting the maximum, which overflows {dtype}"
            yield Edit("max-not-subtracted", evidence, index, _spoilt_rows(graph, index, rows))
    for index, node in graph.steps("elementwise", "sum", "product"):
        if (
            node.dtype.is_float
            and np.abs(graph.values[index]).max(initial=0) > FLOAT16.bits.largest
        ):
            changed = graph.result(index, partial(_spoilt_past, FLOAT16.bits.largest, (1, -1)))
            yield Edit(
                "half-overflow", f"{graph.describe(index)} overflowed float16", index, changed
            )


def _spoilt_past(limit: float, sides: tuple[int, ...], values: HostArray) -> HostArray:
    is_past = np.any([side * values > limit for side in sides], axis=0) & (values > MASKED)
    return np.where(is_past, np.nan, values)


def _spoilt_rows(graph: Graph, index: int, rows: HostArray) -> Nodes:
    """And no later step hides the NaN, as the reference's guard for an empty row would."""
    changed = graph.result(
        index, lambda values: np.where(rows.reshape(values.shape), np.nan, values)
    )
    for each in graph.program.descendants([index]).intersection(graph.live) - {index}:
        if graph.nodes[each].name in ("where", "masked_fill", "clamp", "maximum"):
            changed |= graph.replaced(each, _keeping_nan)
    return changed


def _keeping_nan(own: Callable[..., Any], *given: HostArray) -> Any:
    return own(*given) + sum(np.where(np.isnan(each), np.nan, 0) for each in given)
