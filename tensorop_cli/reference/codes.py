"""Outputs that take only separate values: codes, indices, booleans, and values that only move."""

import numpy as np

from tensorop_cli.reference.noise import PUSH, Noise
from tensorop_cli.reference.program import Program
from tensorop_cli.reference.rounding import parts
from tensorop_cli.tensors.tensor import HostArray

_LEAST_BIAS = 2.0**-10
"""Exact ties, which are common in half precision, may all go one way."""


class CodeRuns:
    """Where noisy runs differ from the right value, a kernel may differ as they do."""

    def __init__(self, program: Program, noise: Noise, name: str, got: HostArray) -> None:
        self._program, self._noise, self._output = program, noise, program.outputs[name]
        self._got, self._want = parts(got), parts(noise.want[name])
        self._right = np.nan_to_num(self._want.astype(float), posinf=0, neginf=0)
        is_nan = (self._got != self._got) & (self._want != self._want)
        self.differing = np.flatnonzero((self._got != self._want) & ~is_nan)
        self._low = self._high = self._want[self.differing]
        self._is_seen = np.zeros(self.differing.size, bool)
        self._factors: list[float] = []
        self._is_ordered = not noise.orders.keys().isdisjoint(program.ancestors([self._output]))

    def add(self, output: HostArray) -> None:
        own = parts(output)[self.differing]
        self._low, self._high = np.minimum(self._low, own), np.maximum(self._high, own)
        self._is_seen |= own == self._got[self.differing]
        self._factors.append(self._factor(parts(output) - self._right) / PUSH)

    def wrong(self) -> HostArray:
        """Their positions. A code between two that runs gave is right too, but no such index is."""
        if (
            order := self._program.origin(self._output)
        ) in self._noise.orders and self.differing.size:
            return self._untied(order)
        own = self._got[self.differing]
        is_between = (self._low <= own) & (own <= self._high)
        return self.differing[~(self._is_seen if self._is_ordered else is_between)]

    def bias(self) -> float | None:
        """The factor that the codes share, if near ties cannot have left it."""
        if self._is_ordered or self._want.dtype == bool or not self._factors:
            return None
        errors = np.nan_to_num(self._got - self._right, posinf=0, neginf=0)
        by_chance = np.linalg.norm(errors * self._right) / max(self._right @ self._right, 1e-300)
        shared = np.sqrt(np.mean(np.square(self._factors)))
        found = self._factor(errors)
        return found if abs(found) > 7 * shared + 5 * by_chance + _LEAST_BIAS else None

    def _factor(self, errors: HostArray) -> float:
        errors = np.nan_to_num(errors, posinf=0, neginf=0)
        return float(errors @ self._right / max(self._right @ self._right, 1e-300))

    def _untied(self, order: int) -> HostArray:
        """Indices that are chosen twice, or whose values are not tied with the right ones'."""
        node, (values, slack) = self._program.nodes[order], self._noise.orders[order]
        # Each element of the output is followed back to its place in the step's result.
        casts = {
            i: n._replace(run=np.asarray)
            for i, n in enumerate(self._program.nodes)
            if n.kind == "cast"
        }
        moves = self._program.edited(casts)._replace(outputs={"": self._output})
        (places,) = moves.run(
            {order: np.arange(np.prod(node.shape, dtype=int)).reshape(node.shape)}
        ).values()
        axis = node.axes[0] if len(node.axes) == 1 else None
        if axis is None:
            lines, rows = (values.reshape(1, -1), slack.reshape(1, -1)), np.zeros(places.size, int)
        else:
            shape = (*values.shape[:axis], -1, *values.shape[axis + 1 :])
            numbers = np.arange(values.size // values.shape[axis]).reshape(shape)
            rows = np.broadcast_to(numbers, np.empty(node.shape, bool).reshape(shape).shape).flat[
                places.ravel()
            ]
            lines = tuple(
                np.moveaxis(each, axis, -1).reshape(-1, values.shape[axis])
                for each in (values, slack)
            )  # type: ignore[assignment]
        (values, slack), width = lines, lines[0].shape[1]
        got, want = np.clip(self._got, 0, width - 1).astype(int), self._want.astype(int)
        own, right = values[rows, got], values[rows, want]
        is_tied = (own == right) | (
            np.abs(own - right * 1.0) <= (slack[rows, got] + slack[rows, want]) / 3
        )
        # Two elements of the output may be copies of one, so each place counts once.
        _, first, copies = np.unique(places, return_index=True, return_inverse=True)
        _, which, counts = np.unique(
            (rows * width + got)[first], return_inverse=True, return_counts=True
        )
        is_right = is_tied & (got == self._got) & (counts[which][copies.ravel()] == 1)
        return self.differing[~is_right[self.differing]]
