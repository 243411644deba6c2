"""The errors that sums and products of matrices leave, in any order."""

from math import prod
from typing import Any

import numpy as np

from tensorop_cli.core.layout import Shape
from tensorop_cli.reference.program import Node
from tensorop_cli.tensors.tensor import HostArray

MOST_TERMS = 1 << 16
"""That a sound kernel adds to one accumulator."""
_LEAST_TERMS_TO_DRIFT = 128


def term_count(node: Node, operands: list[HostArray]) -> Any:
    """How many terms each element of a sum or a product has."""
    if node.axes:
        return prod(
            operands[0].shape[axis] for axis in node.axes[: 1 if node.kind == "product" else None]
        )
    return np.abs(node.run(*(np.ones_like(a) if a.dtype.kind in "fc" else a for a in operands)))


def spread_of_sum(
    node: Node,
    count: Any,
    roundoff: float,
    shared: float,
    operands: list[HostArray],
    total: HostArray,
) -> HostArray:
    """Each addition errs by up to a rounding of the running total. Those errors add in quadrature,
    unless they go one way: where the terms are all alike, or too small to move the total."""
    squares = np.abs(node.run(*(_squared(each) for each in operands)))
    count = np.minimum(count, MOST_TERMS) if np.shape(count) in ((), total.shape) else 1
    totals = _squared(total).real
    variance = totals * ((count / 9 + 1) * roundoff**2)
    variance += squares * ((count / 6 + 1) * roundoff**2 + shared**2)
    if node.kind == "sum" and node.axes and count >= _LEAST_TERMS_TO_DRIFT and roundoff > 1e-10:
        variance += (_drift(operands[0], node.axes).reshape(total.shape) / 1.5) ** 2
    elif (alike := totals > 0.99 * count * squares).any():
        variance += alike * totals * (count * roundoff / 8) ** 2
    spread = np.sqrt(variance)
    return np.asarray(spread if np.isfinite(spread.sum()) else np.nan_to_num(spread, posinf=0))


def _drift(terms: HostArray, axes: tuple[int, ...]) -> HostArray:
    """The error of a float32 sum from left to right, which is the worst usual order."""
    rows = np.moveaxis(terms.real, axes, range(-len(axes), 0))
    rows = rows.reshape(-1, prod(rows.shape[-len(axes) :]))
    accumulators = -(-rows.shape[1] // MOST_TERMS)
    single = rows[:, ::accumulators].astype(np.float32)
    exact = single.sum(axis=1, dtype=np.float64)
    error: HostArray = np.cumsum(single, axis=1, out=single)[:, -1] - exact
    return error * accumulators


def _squared(values: HostArray) -> HostArray:
    if values.dtype.kind not in "fc":
        return values
    return np.asarray(values * (values.conj() if values.dtype.kind == "c" else values))


def term_sizes(node: Node, operands: list[HostArray]) -> HostArray:
    """The root of the sum of the squares of each element's terms."""
    return np.nan_to_num(np.sqrt(np.abs(node.run(*map(_squared, operands)))), posinf=0)


def folded_spread(
    product: Node, operands: list[HostArray], weights: HostArray, axes: Shape
) -> HostArray:
    """Of sum(weights * product), in roundings, if the weights go into an operand first.

    Flash attention takes sum(p * (dy @ v.T)) as sum(dy * y), from a y that was rounded. So the
    error goes with the size of the product's terms, and not with what is left of them.
    """
    squares = term_sizes(product, operands).reshape(weights.shape) ** 2
    variance = np.sum(squares * weights, axes) * np.sum(weights, axes)
    return np.nan_to_num(np.sqrt(variance), posinf=0) / 2
