"""A summary of a tensor's values, read a tile at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16
from tensorop_cli.core.layout import Box
from tensorop_cli.core.views import permuted
from tensorop_cli.store.tensor import HostArray, Tensor

BINS = 16

_TILE_ELEMENTS = 1 << 17
# Float64 copies of this size stay in cache, and in memory that the allocator keeps.
_PART_ELEMENTS = 1 << 14
_WORKING_BYTES_PER_ELEMENT = 64


class Histogram(NamedTuple):
    """Equal bins from the minimum to the maximum. The last holds its upper edge too."""

    edges: list[float]
    counts: list[int]


class Statistics(NamedTuple):
    """The counts cover every element. The rest cover the finite ones, and are None without any.

    `std` is the biased standard deviation. Complex values are taken by their magnitudes.
    """

    elements: int
    nan: int
    inf: int
    zero: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None


def summarise(
    tensor: Tensor, memory: int, advance: Callable[[float], None] = lambda share: None
) -> Statistics:
    """Reads the values twice. `advance` hears what share of the work each tile was."""
    size = tensor.layout.size
    if size == 0:
        return Statistics(0, 0, 0, 0)
    tensor.storage.fetch()
    # No figure depends on the order of the elements, so take them as they are stored.
    strides = tensor.layout.strides
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    tensor = tensor.view(permuted(tensor.layout, order))
    limit = max(1, min(_TILE_ELEMENTS, memory // _WORKING_BYTES_PER_ELEMENT))
    step = min(limit, _PART_ELEMENTS)

    def parts() -> Iterator[HostArray]:
        for box in _boxes(tensor, limit):
            tile = tensor.tile(box).load().reshape(-1)
            for start in range(0, tile.size, step):
                yield _as_real(tile[start : start + step], tensor.layout.dtype == BFLOAT16)
            advance(tile.size / size / 2)

    # Casting a signalling NaN warns, and so may a magnitude that overflows.
    with np.errstate(all="ignore"):
        first = _count(parts(), size)
        return first if first.min is None else _measure(parts(), first)


def _count(parts: Iterator[HostArray], size: int) -> Statistics:
    nan = inf = zero = 0
    low, high = math.inf, -math.inf
    for part in parts:
        zero += int(np.count_nonzero(part == 0))
        finite = _finite(part)
        if finite.size < part.size:
            nan += (found := int(np.count_nonzero(np.isnan(part))))
            inf += part.size - finite.size - found
        if finite.size:
            low, high = min(low, finite.min().item()), max(high, finite.max().item())
    counts = Statistics(size, nan, inf, zero)
    return counts._replace(min=low, max=high) if low <= high else counts


def _measure(parts: Iterator[HostArray], known: Statistics) -> Statistics:
    assert known.min is not None and known.max is not None
    # Scaled by a power of two, which is exact, no square overflows or vanishes.
    exponent = math.frexp(max(-known.min, known.max))[1]
    low, high = math.ldexp(known.min, -exponent), math.ldexp(known.max, -exponent)
    if low == high:
        whole = Histogram([known.min, known.max], [known.elements - known.nan - known.inf])
        return known._replace(mean=float(known.min), std=0.0, histogram=whole)
    counts = np.zeros(BINS + 1, np.int64)
    seen, total, above, squares = 0, 0.0, 0.0, 0.0
    for part in parts:
        values = np.ldexp(_finite(part), -exponent, dtype=np.float64)
        if count := values.size:
            total += float(values.sum())
            # The spread is taken of distances from the minimum, which a large mean cannot blur.
            values -= low
            counts += np.bincount((values * BINS / (high - low)).astype(np.intp), None, BINS + 1)
            shift = (centre := float(values.mean())) - above
            values -= centre
            squares += float(np.square(values).sum()) + shift**2 * seen * count / (seen + count)
            seen += count
            above += shift * count / seen
    counts[-2] += counts[-1]
    edges = np.ldexp(np.linspace(low, high, BINS + 1), exponent)
    return known._replace(
        mean=math.ldexp(min(max(total / seen, low), high), exponent),
        std=math.ldexp(min(math.sqrt(squares / seen), (high - low) / 2), exponent),
        histogram=Histogram(edges.tolist(), counts[:-1].tolist()),
    )


def _boxes(tensor: Tensor, limit: int) -> Iterator[Box]:
    """Tiles of about `limit` elements, or of one chunk where that is larger."""
    shape = tensor.layout.shape
    tile = list(tensor.storage.grain(tensor.layout) or (1,) * len(shape))
    for axis in reversed(range(len(shape))):
        tile[axis] = min(shape[axis], tile[axis] * max(1, limit // math.prod(tile)))
    axes = list(zip(shape, tile, strict=True))
    for corner in product(*(range(0, size, step) for size, step in axes)):
        pairs = zip(corner, axes, strict=True)
        yield tuple((start, min(step, size - start)) for start, (size, step) in pairs)


def _as_real(part: HostArray, is_bfloat16: bool) -> HostArray:
    if is_bfloat16:
        return (part.astype(np.uint32) << 16).view(np.float32)
    if part.dtype.kind == "c":
        return np.abs(part.astype(np.complex128))
    # NumPy computes in float16 an element at a time.
    wider = {"float16": np.float32, "bool": np.uint8}.get(part.dtype.name)
    return part.astype(wider) if wider else part


def _finite(part: HostArray) -> HostArray:
    finite = np.isfinite(part)
    return part if finite.all() else part[finite]
