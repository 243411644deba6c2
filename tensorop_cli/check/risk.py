"""What would go wrong if a tensor's last axis were normalised in half precision."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.model import EXTREMES, Gather, Measuring, Model, safe_scale
from tensorop_cli.check.results import Risk, Risks
from tensorop_cli.check.rows import Arrays, Rows, index_of
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic, row_sum
from tensorop_cli.check.sweep import over_rows
from tensorop_cli.core.dtypes import DType
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Tile
from tensorop_cli.tensors.tensor import HostArray, Tensor

LOST_SHARE = 0.1
"""An error of this share of a row's spread, or of its variance, counts as losing it."""

IDS = (
    *("value-overflow", "square-overflow", "sum-overflow", "value-underflow", "square-underflow"),
    *("variance-lost", "variance-cancels"),
)


class _Moments(NamedTuple):
    width: int
    low: HostArray
    high: HostArray
    mean: HostArray
    spread: HostArray


class _MomentsModel(Model):
    def measure(self, width: int, operands: Collection[str]) -> Measuring[_Moments]:
        low, high = yield EXTREMES
        scale = safe_scale(low, high)
        (mean,) = yield Gather(lambda tile: (row_sum(tile["x"] * scale) / width,))

        def about_the_mean(tile: Arrays) -> tuple[HostArray, HostArray]:
            deviations = tile["x"] * scale - mean
            return row_sum(deviations) / width, row_sum(np.square(deviations)) / width

        offset, squares = yield Gather(about_the_mean)
        spread = np.sqrt(np.maximum(squares - offset**2, 0))
        return _Moments(width, low, high, (mean + offset) / scale, spread / scale)


def assess(tensor: Tensor, dtype: DType, runtime: Runtime) -> Risks:
    layout = tensor.layout
    if not layout.dtype.is_float or layout.size == 0:
        return Risks(dtype)
    rows, found, unusable = Rows.lines(layout.shape), dict[str, Risk](), 0

    def examine(tile: Tile[None], arrays: Arrays, m: _Moments) -> tuple[int, list[Risk]]:
        if not rows.starts_in(tile.box):
            return 0, []
        finite, risks = np.isfinite(m.low) & np.isfinite(m.high), []
        for name, figures, limit in _figures(m, dtype, layout.dtype == dtype):
            over = (finite & (figures > limit)).ravel()
            # A vector is nearly always a weight, whose mean is meant to outweigh its spread.
            if over.any() and (name != "variance-cancels" or len(layout.shape) > 1):
                worst = int(np.where(over, figures.ravel(), -np.inf).argmax())
                row = index_of(int(rows.numbers_in(tile.box)[worst]), layout.shape[:-1])
                risks.append(Risk(name, int(over.sum()), float(figures.flat[worst]), limit, row))
        return int((~finite).sum()), risks

    def collect(of_tile: tuple[int, list[Risk]]) -> None:
        nonlocal unusable
        unusable += of_tile[0]
        for risk in of_tile[1]:
            known = found.get(risk.id, risk._replace(rows=0))
            worse = risk if risk.value > known.value else known
            found[risk.id] = worse._replace(rows=known.rows + risk.rows)

    x, model = in_shape(tensor, rows.domain, runtime), _MomentsModel(arithmetic=Arithmetic(dtype))
    over_rows(Subject(rows, {"x": x}, model, layout.shape, dtype), runtime, examine, collect)
    risks = tuple(
        each._replace(value=abs(each.value), limit=abs(each.limit))
        for each in filter(None, map(found.get, IDS))
    )
    return Risks(dtype, rows.count, unusable, bool(risks), risks)


def _figures(m: _Moments, dtype: DType, already: bool) -> Iterator[tuple[str, HostArray, float]]:
    """A row counts only under the first overflow or underflow, and the first loss, it runs into.

    Where it is the smaller figure that is worse, the figure and its limit are negated.
    """
    largest, roundoff = dtype.bits.largest, dtype.bits.roundoff
    peak = np.maximum(m.high, -m.low)
    yield "value-overflow", peak, largest
    yield "square-overflow", np.where(peak > largest, 0, peak), largest**0.5
    squares = m.width * (m.spread**2 + m.mean**2)
    yield "sum-overflow", np.where(peak > largest**0.5, 0, squares), largest
    # Below this size, half a step of the subnormal values is the share that counts as lost.
    least = dtype.bits.smallest / 2 / LOST_SHARE
    size = np.where(peak > 0, np.hypot(m.mean, m.spread), np.inf)
    vanishing = 0.0 if already else least
    yield "value-underflow", -size, -vanishing
    yield "square-underflow", np.where(size < vanishing, -np.inf, -size), -(least**0.5)
    # A constant row has no variance to lose.
    condition = np.where(m.high > m.low, np.abs(m.mean) / m.spread, 0)
    lost = np.inf if already else LOST_SHARE / roundoff
    yield "variance-lost", condition, lost
    yield (
        "variance-cancels",
        np.where(condition > lost, 0, condition),
        (LOST_SHARE / roundoff) ** 0.5,
    )
