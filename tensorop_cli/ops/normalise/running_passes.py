"""Batchnorm with running statistics, which it either updates or uses in place of its own."""

import math
from typing import NamedTuple

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.scaled import scaled
from tensorop_cli.engine.work import Arrays, Operand, Pass, Work
from tensorop_cli.ops.normalise.kernels.interface import (
    Frame,
    Moments,
    StatisticsOut,
)
from tensorop_cli.ops.normalise.kernels.partials import merge_moments
from tensorop_cli.ops.normalise.passes import Backward, Forward, NormaliseTile

_RUNNING = ("running_mean", "running_var")


class _Gathered(NamedTuple):
    """What the statistics of some channels come from. Frozen ones need no moments."""

    mean: Array
    variance: Array
    moments: Moments | None


def _merged(a: _Gathered, b: _Gathered) -> _Gathered:
    return a._replace(moments=a.moments and b.moments and merge_moments(a.moments, b.moments))


def _running_frame(mean: Array, variance: Array, eps: float) -> Frame:
    xp = namespace(mean)
    return Frame(mean, xp.zeros_like(mean), 1 / xp.sqrt(variance + eps))


class RunningForward(Forward):
    def work(self) -> Work:
        inputs = self._inputs(self._tile_dtype())
        statistic = Operand(inputs["running_mean"].shape, FLOAT64, when_empty=math.nan)
        outputs = dict.fromkeys(self.recipe.outputs, statistic) | {"y": inputs["x"]}
        reads = tuple(inputs)
        fused = Pass(reads, tuple(outputs), self._whole_channels)
        if self.recipe.frozen:
            once = Pass(reads, ("y",), self._part_of_channels, _merged, self._statistics)
            return self._work(inputs, outputs, fused, once)
        gather = Pass(("x", *_RUNNING), (), self._gather, _merged, self._statistics)
        return self._work(inputs, outputs, fused, gather, Pass(reads, ("y",), self._normalise))

    def _gather(self, tile: NormaliseTile) -> _Gathered:
        mean, variance = (self._per_unit(tile.arrays, name) for name in _RUNNING)
        return _Gathered(mean, variance, None if self.recipe.frozen else self._measure(tile))

    def _statistics(self, gathered: _Gathered) -> tuple[Frame, Arrays]:
        (mean, variance, moments), update = gathered, self.recipe.update
        if moments is None or update is None:
            frame = _running_frame(mean, variance, self.how.eps)
            return frame, {"mean": mean, "rstd": frame.gain}
        frame, found = self._conclude(moments)
        share = moments.m2 * (update.taken / (moments.elements - update.unbiased))
        return frame, found | {
            "running_mean": update.kept * mean + update.taken * found["mean"],
            "running_var": update.kept * variance + scaled(share, moments.exponent, 2),
        }

    def _whole_channels(self, tile: NormaliseTile) -> None:
        frame, found = self._statistics(self._gather(tile))
        self._normalise(tile._replace(known=(frame,)))
        tile.arrays.update(found)

    def _part_of_channels(self, tile: NormaliseTile) -> _Gathered:
        gathered = self._gather(tile)
        self._normalise(tile._replace(known=(self._statistics(gathered)[0],)))
        return gathered


class FrozenBackward(Backward):
    """The statistics are constants, so `dx = dy * weight * rstd`, and any tile will do."""

    def work(self) -> Work:
        inputs, gradients = self._inputs(self._tile_dtype()), self._gradients()
        once = Pass(tuple(inputs), ("dx", *gradients), self._backward)
        return self._work(inputs, {"dx": inputs["x"]} | gradients, once, once)

    def _backward(self, tile: NormaliseTile) -> None:
        arrays = tile.arrays
        mean, variance = (self._per_unit(arrays, name) for name in _RUNNING)
        frame = self._frame(arrays, ()) or _running_frame(mean, variance, self.how.eps)
        if "dweight" in arrays:
            self._sum(tile._replace(known=(frame,)))
        tile.kernel.normalise(
            self.how,
            self._five_axes(arrays["dy"]),
            self._weight(arrays),
            None,
            frame._replace(shift=namespace(frame.shift).zeros_like(frame.shift)),
            self._five_axes(arrays["dx"]),
            StatisticsOut(),
        )
