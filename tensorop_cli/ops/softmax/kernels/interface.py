"""What a softmax kernel does, and how the sums of a row's parts merge, in NumPy or CuPy alike."""

import math
from typing import NamedTuple, Protocol

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.scaled import Scaled, pairwise_sum

COMPILED_SCALES = (2.0**-12, 2.0**12)
"""Within these, a product with the scale loses nothing that a narrow result could hold."""


class Form(NamedTuple):
    axis: int
    scale: float
    log: bool


class ExpSums(NamedTuple):
    """For each row, in C order: `1 + rest = sum(exp(abs(scale) * (x - top)))`.

    x is taken times the sign of the scale, and `top` is its maximum. Leaving the maximum's own 1
    out keeps the logarithm accurate near 0. Of -inf alone, the rest is -1.
    """

    top: Array
    rest: Array


class SoftmaxKernel(Protocol):
    """Tiles may be strided. A result is in `out`, or in an array that is returned in its place.

    Sums are taken of the tile itself unless they are given.
    """

    def exp_sums(self, form: Form, x: Array) -> ExpSums: ...

    def forward(self, form: Form, x: Array, out: Array, sums: ExpSums | None = None) -> Array: ...

    def gradient_sums(self, form: Form, y: Array, dy: Array) -> Scaled:
        """Of `dy * y`, or for logsoftmax of dy. The exponent is None unless it may be needed."""

    def backward(
        self, form: Form, y: Array, dy: Array, out: Array, sums: Scaled | None = None
    ) -> Array: ...


def distances(x: Array, top: Array, scale: float) -> Array:
    """`scale * (x - top)`, where the difference alone might overflow."""
    xp, apart = namespace(x), x - top
    if scale >= 1:
        return scale * apart
    return xp.where(xp.isinf(apart), scale * (x / 2 - top / 2) * 2, scale * apart)


def merged_sums(tops: Array, rests: Array | float, scale: float) -> ExpSums:
    """Of the parts along the last axis. One element is a part whose rest is 0."""
    xp, top = namespace(tops), tops.max(axis=-1, keepdims=True)
    apart = distances(tops, xp.where(top == -math.inf, 0.0, top), scale)
    is_top = apart == 0
    others = pairwise_sum(xp.where(is_top, rests, (1 + rests) * xp.exp(apart)))
    return ExpSums(top.reshape(-1), (others + (is_top.sum(axis=-1) - 1)).reshape(-1))
