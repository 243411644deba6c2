"""A summary of a tensor's values, in two passes on the engine."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensorop_cli.check.lazy import Lazy, Recorder
from tensorop_cli.check.results import Histogram, Statistics
from tensorop_cli.check.sums import row_sum
from tensorop_cli.check.sweep import LAZY_TILE_ELEMENTS, compiled_build
from tensorop_cli.core.dtypes import FLOAT32, FLOAT64
from tensorop_cli.core.progress import part_of
from tensorop_cli.core.views import permuted
from tensorop_cli.engine.run_work import run_work
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Operand, Pass, Tile, Work
from tensorop_cli.tensors.tensor import HostArray, Tensor

BINS = 16
# Float64 copies of this size stay in cache, and in memory that the allocator keeps.
_TILE_ELEMENTS = 1 << 15
_ZERO_OR_MORE = np.array([0, np.inf])
# Each bin holds its lower edge, and the last its upper edge too.
_BIN_ENDS = np.append(np.nextafter(np.arange(1.0, BINS), 0), np.inf)
_Found = TypeVar("_Found")


def summarise(tensor: Tensor, runtime: Runtime) -> Statistics:
    size = tensor.layout.size
    # No figure depends on the order of the elements, so take them as they are stored.
    strides = tensor.layout.strides
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    tensor, progress = tensor.view(permuted(tensor.layout, order)), runtime.progress

    counts, extremes = np.zeros(3, np.int64), list[float]()

    def count(found: tuple[list[int], list[float]]) -> None:
        counts[:] += found[0]
        both = extremes + found[1]
        extremes[:] = both and [min(both), max(both)]

    runtime.progress = part_of(progress, 0, size, 2 * size)
    _over_parts(tensor, runtime, _counts_and_extremes, count)
    nan, inf, zero = counts.tolist()
    known = Statistics(size, nan, inf, zero)
    if not extremes:
        return known
    runtime.progress = part_of(progress, size, size, 2 * size)
    return _with_spread(known._replace(min=extremes[0], max=extremes[1]), tensor, runtime)


def _counts_and_extremes(part: HostArray) -> tuple[list[int], list[float]]:
    if isinstance(part, Lazy):
        low, high = part.min(axis=1, keepdims=True), part.max(axis=1, keepdims=True)
        # The histogram takes no NaN.
        if math.isfinite(low.item()) and math.isfinite(high.item()):
            zeros = int(abs(part).counted(_ZERO_OR_MORE)[0])
            return [0, 0, zeros], [low.item(), high.item()]
    finite = _finite(part := np.asarray(part))
    nan = np.count_nonzero(np.isnan(part)) if finite.size < part.size else 0
    counts = [nan, part.size - finite.size - nan, np.count_nonzero(part == 0)]
    return list(map(int, counts)), [finite.min().item(), finite.max().item()] if finite.size else []


def _with_spread(known: Statistics, tensor: Tensor, runtime: Runtime) -> Statistics:
    assert known.min is not None and known.max is not None
    # Scaled by a power of two, which is exact, no square overflows or vanishes.
    exponent = math.frexp(max(-known.min, known.max))[1]
    low, high = math.ldexp(known.min, -exponent), math.ldexp(known.max, -exponent)
    if low == high:
        whole = Histogram([known.min, known.max], [known.elements - known.nan - known.inf])
        return known._replace(mean=float(known.min), std=0.0, histogram=whole)
    counts = np.zeros(BINS, np.int64)
    seen, total, above, squares = 0, 0.0, 0.0, 0.0

    def measure(part: HostArray) -> tuple[HostArray, float, float, float]:
        values = _finite(part) if known.nan or known.inf else part
        values = np.ldexp(values.astype(np.float64, copy=False), -exponent)
        size = max(1, values.size)
        # The spread is taken of distances from the minimum, which a large mean cannot blur.
        distances = values - low
        own_total, total_distance = row_sum(values), row_sum(distances)
        bins = _binned(distances * BINS / (high - low))
        centre = total_distance.item() / size
        return bins, own_total.item(), centre, row_sum(np.square(distances - centre)).item()

    def merge(found: tuple[HostArray, float, float, float]) -> None:
        nonlocal seen, total, above, squares
        bins, own_total, centre, own_squares = found
        if count := int(bins.sum()):
            counts[:] += bins
            total += own_total
            squares += own_squares + (centre - above) ** 2 * seen * count / (seen + count)
            seen += count
            above += (centre - above) * count / seen

    _over_parts(tensor, runtime, measure, merge)
    edges = np.ldexp(np.linspace(low, high, BINS + 1), exponent)
    return known._replace(
        mean=math.ldexp(min(max(total / seen, low), high), exponent),
        std=math.ldexp(min(math.sqrt(squares / seen), (high - low) / 2), exponent),
        histogram=Histogram(edges.tolist(), counts.tolist()),
    )


def _over_parts(
    tensor: Tensor,
    runtime: Runtime,
    examine: Callable[[HostArray], _Found],
    collect: Callable[[_Found], None],
) -> None:
    """Each part is one row of real numbers."""
    dtype, shape = tensor.layout.dtype, tensor.layout.shape or (1,)
    build = compiled_build([tensor], runtime)

    def run(tile: Tile[None]) -> _Found:
        part = tile.arrays["x"].reshape(1, -1)
        return examine(Recorder(build).array(part, dtype) if build else _as_real(part))

    x = Operand(shape, FLOAT32 if dtype.is_float and dtype.itemsize < 4 and not build else dtype)
    step = Pass(("x",), (), run, collect=collect)
    elements = LAZY_TILE_ELEMENTS if build else _TILE_ELEMENTS
    work = Work(shape, (), {"x": x}, {}, step, compiled=False, tile_elements=elements)
    run_work(work, {"x": tensor}, {}, runtime)


def _binned(places: HostArray) -> HostArray:
    """They run from 0 to BINS."""
    if isinstance(places, Lazy):
        return places.counted(_BIN_ENDS)
    return np.bincount(np.minimum(places.ravel().astype(np.intp), BINS - 1), minlength=BINS)


def _as_real(part: HostArray) -> HostArray:
    if part.dtype.kind == "c":
        return np.abs(part.astype(np.complex128))
    return part.astype(np.uint8) if part.dtype.kind == "b" else part


def _finite(part: HostArray) -> HostArray:
    finite = np.isfinite(part)
    kept = part if finite.all() else part[finite][None]
    return (
        part.recorder.array(kept, FLOAT64) if isinstance(part, Lazy) and kept is not part else kept
    )
