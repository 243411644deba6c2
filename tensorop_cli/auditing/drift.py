"""How far one tensor is from another, and how far it may be."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, coarser
from tensorop_cli.core.layout import Box, Shape, whole_box
from tensorop_cli.core.views import reshaped
from tensorop_cli.engine.plan import boxes, leading_tile
from tensorop_cli.tensors.tensor import HostArray, Tensor

_TILE = 1 << 15
_BINADES = 2200
_MOST_COLUMNS = 1 << 20
# With fewer rows, a column's drift is too much a matter of chance.
_FEWEST_ROWS = 4
# Rounding before a ReLU may turn a row into zeros, if it had fewer values than this.
_FEWEST_LOST = 8
# A row counts for at most 2^this typical ones.
_LARGEST_ROW = 4
# Rows are counted by their drift in these steps, so that memory does not grow with them.
_LEVELS = np.geomspace(1e-9, 1, 200)
# Long sums and libraries' exp and erf leave float32 several roundings off.
LEAST_ROUNDING = 2.0**-20
# Two tensors within this drift are taken for the same value, whatever their names.
NEAR = 0.5


class Drift(NamedTuple):
    """Relative L2 distances. Those of integers are the root of the share that differ."""

    plain: float
    balanced: float
    """With the largest rows scaled down, since one token can hold nearly all of a norm."""
    gain: float
    """The multiple of the reference that comes nearest."""
    size: float
    """The reference's root mean square, likewise balanced."""
    not_finite: int
    dtype: DType | None
    """The coarser of the two, by their values. None for integers."""
    most_rows: float = 0.0
    """What 9 rows in 10 stay within."""
    worst_row: float = 0.0
    """With a row counted as no smaller than a typical one."""
    row_share: float = 0.0
    """Integers have this in place of those two: the share of their values that one row holds."""
    only_in_reference: int = 0
    """Of the values that are `not_finite`, those where the port's is finite."""
    worst_column: float = 0.0
    """Along the last axis, with a value counted as no smaller than a typical one."""
    blank_rows: int = 0
    """Those that are all zeros in the port, and of a typical size in the reference."""

    @property
    def worst_part(self) -> float:
        return max(self.worst_row, self.worst_column)

    @property
    def rounding(self) -> float:
        if self.dtype is None:
            return 0.0
        underflow = min(self.dtype.bits.smallest / self.size, 1.0) if self.size else 0.0
        return max(self.dtype.bits.roundoff, underflow, LEAST_ROUNDING)


def allowance(explained: float) -> float:
    """The drift that sound code may give, from that of its inputs plus its own rounding.

    Trained layers multiply it by up to about 2. This allows 3 times at 8%, 4 times at 2% and
    28 times at 1e-6, where a wide margin hides no fault that matters.
    """
    return float(max(1.8 * explained**0.8, 2 * explained))


def aligned(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor] | None:
    """The two in one shape, if one only has axes of the other merged, or axes of size 1."""
    layouts = got.layout, want.layout
    if got.layout.size != want.layout.size or len({_kind(each.dtype) for each in layouts}) > 1:
        return None
    fewer, more = sorted(({1, *accumulate(each.shape, mul)} for each in layouts), key=len)
    shape = max((each.shape for each in layouts), key=lambda shape: len(shape) - shape.count(1))
    first, second = (reshaped(each, shape or (1,)) for each in layouts)
    if not (fewer <= more and first and second and first.size):
        return None
    return got.view(first), want.view(second)


def last_position(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor] | None:
    """Likewise, for a port that gives only the last position of each sequence."""
    shape = want.layout.shape
    if len(shape) != 3 or shape[1] < 2 or got.layout.shape[-1:] != shape[-1:]:
        return None
    return aligned(got, want.tile(((0, shape[0]), (shape[1] - 1, 1), (0, shape[2]))))


def drift_of(got: Tensor, want: Tensor, ignored: HostArray | None = None) -> Drift:
    """The two have one shape, as has `ignored`, which is True in the rows that do not count."""
    if _kind(want.layout.dtype) == "int":
        count = 0
        for box in _tiles(want.layout.shape):
            differs = got.tile(box).load() != want.tile(box).load()
            count += int((differs if ignored is None else differs & ~ignored[_slices(box)]).sum())
        share = math.sqrt(count / want.layout.size)
        row_share = want.layout.shape[-1] / want.layout.size
        return Drift(share, share, 1.0, 0.0, 0, None, row_share=row_share)
    # By the binade of each row's squared norm: rows, elements, and sums of products.
    sums, not_finite, only_in_reference = np.zeros((5, _BINADES)), 0, 0
    largest_errors, rows_within = np.zeros(_BINADES), np.zeros(len(_LEVELS) + 1)
    columns, blank = _Columns(want), np.zeros(_BINADES)
    for box in _tiles(want.layout.shape):
        values, wanted = _rows(got, box), _rows(want, box)
        if ignored is not None:
            counts = ~ignored[_slices(box)][..., 0].reshape(-1)
            if not counts.any():
                continue
            values, wanted = values[counts], wanted[counts]
        if not (np.abs(values).max() < 6e4 and np.abs(wanted).max() < 6e4):
            is_masked = _masked_in_both(values, got, wanted, want)
            lost = ~(np.isfinite(values) & np.isfinite(wanted))
            agree = is_masked | (values == wanted) | (np.isnan(values) & np.isnan(wanted))
            disputed = lost & ~agree
            not_finite += int(disputed.sum())
            only_in_reference += int((disputed & np.isfinite(values)).sum())
            values, wanted = (np.where(lost | is_masked, 0, each) for each in (values, wanted))
        errors = values - wanted
        norms = np.vecdot(wanted, wanted)
        binades = np.where(norms > 0, np.frexp(norms)[1] + _BINADES // 2, 0)
        widths = np.full(len(norms), errors.shape[1])
        squares = np.vecdot(errors, errors)
        terms = norms > 0, widths, norms, squares, np.vecdot(errors, wanted)
        np.maximum.at(largest_errors, binades, squares)
        levels = np.searchsorted(_LEVELS, np.sqrt(squares / np.maximum(norms, 1e-200)))
        rows_within += np.bincount(levels, minlength=len(rows_within))
        columns.add(box, errors, wanted, norms)
        is_blank = ~values.any(axis=1)
        is_dense = np.count_nonzero(wanted[is_blank], axis=1) >= _FEWEST_LOST
        blank += np.bincount(binades[is_blank][is_dense], minlength=_BINADES)
        sums += [np.bincount(binades, each, _BINADES) for each in terms]
    typical = np.searchsorted(np.cumsum(sums[0]), sums[0].sum() / 2)
    scales = 2.0 ** np.minimum(typical + _LARGEST_ROW - np.arange(_BINADES), 0)
    _, _, plain_norm, plain_error, _ = sums.sum(axis=1)
    _, elements, norm, error, product = sums @ scales
    distances = _root(plain_error, plain_norm), _root(error, norm)
    most = np.searchsorted(np.cumsum(rows_within), 0.9 * rows_within.sum())
    worst = np.ldexp(largest_errors, _BINADES // 2 - np.maximum(np.arange(_BINADES), typical)).max()
    return Drift(
        *((math.inf, math.inf) if not_finite else distances),
        float(1 + product / norm) if norm else 1.0,
        math.sqrt(norm / elements),
        not_finite,
        # Values that agree exactly, as those of a mask do, say nothing of the precision.
        coarser(*(held_dtype(each) if error else each.layout.dtype for each in (got, want))),
        float(_LEVELS[most]) if most < len(_LEVELS) and not not_finite else math.inf,
        math.sqrt(worst),
        only_in_reference=only_in_reference,
        worst_column=columns.worst(),
        blank_rows=int(blank[max(typical - _LARGEST_ROW, 0) :].sum()),
    )


class _Columns:
    """Each column's relative errors, averaged as roots so that a few rows count for little."""

    def __init__(self, tensor: Tensor) -> None:
        width, is_real = tensor.layout.shape[-1], tensor.layout.dtype.is_float
        counts = is_real and width <= min(_MOST_COLUMNS, tensor.layout.size // _FEWEST_ROWS)
        self._roots, self._rows = np.zeros((2, width * counts))

    def add(self, box: Box, errors: HostArray, wanted: HostArray, norms: HostArray) -> None:
        if self._rows.size and norms.any():
            least = np.sqrt(np.maximum(norms, np.median(norms[norms > 0])) / errors.shape[1])
            shares = np.abs(errors) / np.maximum(np.abs(wanted), least[:, None])
            self._roots[_slices(box)[-1]] += np.sqrt(shares, out=shares).sum(axis=0)
            self._rows[_slices(box)[-1]] += len(errors)

    def worst(self) -> float:
        return float((self._roots / np.maximum(self._rows, _FEWEST_ROWS)).max(initial=0) ** 2)


def held_dtype(tensor: Tensor) -> DType:
    """The half precision that a float32 tensor was widened from, or else its own dtype."""
    own = tensor.layout.dtype
    return next(iter(fitting_dtypes(tensor, [BFLOAT16, FLOAT16] * (own == FLOAT32))), own)


def fitting_dtypes(tensor: Tensor, dtypes: Sequence[DType]) -> Sequence[DType]:
    """Those of `dtypes` that hold every value of a float tensor."""
    if not (dtypes and tensor.layout.size):
        return []
    for rows in rows_of(tensor):
        finite = rows[np.isfinite(rows)]
        # Counting the digits in use is quick, and rules out most.
        used = int(np.bitwise_or.reduce(finite.view(np.uint64))) | 1 << 52
        digits = 54 - (used & -used).bit_length()
        dtypes = [each for each in dtypes if each.bits.digits >= digits]
        dtypes = [each for each in dtypes if np.array_equal(each.rounded(finite), finite)]
        if not dtypes:
            break
    return dtypes


def is_rectified(x: Tensor, y: Tensor) -> bool:
    """Whether y is x with zeros for its negative values."""
    if x.layout.shape != y.layout.shape or not (x.layout.dtype.is_float and x.layout.size):
        return False
    pairs = zip(rows_of(x), rows_of(y), strict=True)
    return all(np.array_equal(np.maximum(a, 0), b) for a, b in pairs)


def largest_of(tensor: Tensor) -> float:
    return max(float(np.abs(rows).max()) for rows in rows_of(tensor))


def rows_of(tensor: Tensor, ignored: HostArray | None = None) -> Iterator[HostArray]:
    """As float64, a few at a time, without those in which `ignored` is True."""
    for box in _tiles(tensor.layout.shape):
        rows = _rows(tensor, box)
        if ignored is not None:
            rows = rows[~ignored[_slices(box)][..., 0].reshape(-1)]
        if rows.size:
            yield rows


def _tiles(shape: Shape) -> Iterator[Box]:
    return boxes(whole_box(shape), leading_tile(shape, _TILE))


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in box)


def _rows(tensor: Tensor, box: Box) -> HostArray:
    values = np.atleast_1d(numbers(tensor.tile(box)))
    values = (
        values.view(np.float64) if values.dtype.kind == "c" else values.astype(float, copy=False)
    )
    return values.reshape(-1, values.shape[-1])


def _masked_in_both(values: HostArray, got: Tensor, wanted: HostArray, want: Tensor) -> HostArray:
    """Where one run has a mask for certain, and the other has one or may have."""
    in_got, in_want = _masked(values, got), _masked(wanted, want)
    return (in_got & in_want) | (in_got & _may_mask(wanted)) | (in_want & _may_mask(values))


def _masked(values: HostArray, tensor: Tensor) -> HostArray:
    """Masks use -inf, -1e9 or the dtype's lowest value for the same thing."""
    return values <= -min(0.99 * tensor.layout.dtype.bits.largest, 1e8)


def _may_mask(values: HostArray) -> HostArray:
    """Such as -1e4, which is a mask only where the other run has one. These all fit float16."""
    return (values <= -1e3) & (values >= -6e4)


def _kind(dtype: DType) -> str:
    return "int" if dtype.kind == "bool" else dtype.kind


def _root(error: float, norm: float) -> float:
    return math.sqrt(error / norm) if norm else math.inf if error else 0.0
