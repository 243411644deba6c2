"""Outputs to which several pieces add, such as dk or a mean: their errors add up too."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.ops.formulas.check.recording import for_noise, noise
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.narrowing import Narrowing
from tensorop_cli.reference.noise import Noise
from tensorop_cli.reference.program import Program
from tensorop_cli.tensors.tensor import HostArray

_RUNS_IN_ALL, _LEAST_RUNS, _MOST_RUNS = 32, 4, 16
_MOST_TERMS = 1 << 16


class Share(NamedTuple):
    """Of one piece, or of several together."""

    value: HostArray
    variance: HostArray
    """Of a sound kernel's errors."""
    squares: HostArray
    """The sum of the squares of the pieces' values."""
    shared: float
    """The largest relative error that all of one piece's values may have in common."""

    def plus(self, other: "Share") -> "Share":
        value, variance, squares = map(np.add, self[:3], other[:3])
        return Share(value, variance, squares, max(self.shared, other.shared))


def shares_of(
    program: Program, names: Iterable[str], precision: Narrowing, pieces: int
) -> dict[str, Share]:
    """The more pieces that add to a value, the fewer runs each needs."""
    program = program._replace(outputs={name: program.outputs[name] for name in names})
    runs = min(max(_RUNS_IN_ALL // pieces, _LEAST_RUNS), _MOST_RUNS)
    with Noise(program, precision) as noisy:
        want = noisy.want
        variances = {name: np.zeros(each.shape) for name, each in want.items()}
        shared = dict.fromkeys(want, 0.0)
        for name, values in (pair for _ in range(runs) for pair in noisy.run().items()):
            error = np.nan_to_num(values - want[name], posinf=0, neginf=0)
            variances[name] += error**2 / runs
            if error.size > 1 and 0 < (weight := np.vdot(want[name], want[name])) < np.inf:
                shared[name] += float(np.vdot(error, want[name]) / weight) ** 2 / runs
    return {
        name: Share(each, variances[name], np.asarray(each**2), shared[name] ** 0.5)
        for name, each in want.items()
    }


def total_call(name: str, total: Share, terms: int, precision: Narrowing) -> ReferenceCall:
    """A reference for the total, with the noise of the pieces and of adding so many terms."""
    variance = total.variance
    if variance.ndim > 1 and variance.any():
        # From few runs a variance may come out small by chance. That of its row and column cannot.
        rows = variance.reshape(prod(variance.shape[:-1]), -1)
        usual = rows.mean(1, keepdims=True) * rows.mean(0) / rows.mean()
        variance = np.maximum(variance, usual.reshape(variance.shape))
    adding = (min(terms, _MOST_TERMS) / 6 + 1) * precision.roundoff**2
    spread = np.sqrt(variance + adding * (total.value**2 + total.squares))
    arrays = {
        "total": total.value,
        "spread": for_noise(spread),
        "shared": for_noise(np.array(total.shared)),
    }
    return ReferenceCall(_total, (name,), {n: np.asarray(a) for n, a in arrays.items()}, "numpy")


def _total(name: str, total: Any, spread: Any, shared: Any) -> Mapping[str, Any]:
    return {name: total * (1 + noise(shared)) + noise(spread)}
