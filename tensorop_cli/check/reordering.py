"""Finding one matrix's columns among another's."""

from collections.abc import Iterator

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.tensors.tensor import HostArray, Tensor

_PROBES = 16
_WIDEST_HEAD = 512
_MOST_PAIRS = 1 << 28
_PAIRS_AT_ONCE = 1 << 18
_LINES, _LONGEST_AXIS = 16, 1 << 14
_QUANTISED = 0.2


def permutation_of(got: Tensor, want: Tensor) -> str | None:
    """Whether their first or last axis differs only in its order, as far as a few lines show."""
    shape = want.layout.shape
    if shape != got.layout.shape or not (got.layout.dtype.is_float and want.layout.dtype.is_float):
        return None
    for axis in dict.fromkeys((0, len(shape) - 1)) if shape else ():
        # One line of values is nearly a permutation of any other like it.
        if not 4 <= shape[axis] <= min(_LONGEST_AXIS, want.layout.size // 8):
            continue
        own, right = (_lines(each, axis) for each in (got, want))
        order = columns_in(own, right, _QUANTISED) if np.isfinite(own + right).all() else None
        if order is not None and (np.diff(order) < 0).any():
            noun = "rows" if len(shape) == 2 and not axis else "columns" if axis else "slices"
            return f"got has want's {noun} {described(order)}"
    return None


def _lines(tensor: Tensor, axis: int) -> HostArray:
    """Along the axis, from the start and the end of the others."""
    shape, left, sizes = tensor.layout.shape, _LINES, list[int]()
    for number, size in reversed(list(enumerate(shape))):
        sizes.insert(0, size if number == axis else min(size, left))
        left = left if number == axis else max(left // size, 1)
    boxes = {
        tuple((end * (size - n), n) for size, n in zip(shape, sizes, strict=True)): None
        for end in (0, 1)
    }
    parts = (np.moveaxis(numbers(tensor.tile(box)), axis, -1) for box in boxes)
    return np.concatenate([each.reshape(-1, shape[axis]) for each in parts])


def columns_in(got: HostArray, want: HostArray, within: float) -> HostArray | None:
    """Distinct columns of `got` that lie within this relative distance of `want`, if any do."""
    sizes = np.linalg.norm(want, axis=1, keepdims=True)
    if want.shape[1] < 4 or not sizes.any():
        return None
    sizes = np.maximum(sizes, sizes.max() * 1e-6) * len(want) ** 0.5
    got, want = got / sizes, want / sizes
    probes = want[:, :: -(-want.shape[1] // _PROBES)]
    errors = np.linalg.norm(got[:, _nearest(got, probes)] - probes, axis=0)
    if np.median(errors) > within * np.median(np.linalg.norm(probes, axis=0)):
        return None
    candidates = list(_usual_orders(got.shape[1], want.shape[1]))
    if got.shape[1] * want.shape[1] <= _MOST_PAIRS:
        nearest = _nearest(got, want)
        candidates += [nearest] * (np.unique(nearest).size == nearest.size)
    distances = [float(np.linalg.norm(got[:, each] - want)) for each in candidates]
    best = int(np.argmin(distances))
    return candidates[best] if distances[best] <= within else None


def described(order: HostArray) -> str:
    """Of the indices at which a permutation holds the first element, the second and so on."""
    ranks = np.argsort(np.argsort(order))
    for head in _head_sizes(order.size):
        for halves, words in ((True, "halves interleaved"), (False, "pairs split into halves")):
            if np.array_equal(ranks, _within_heads(order.size, head, halves)):
                return f"with the {words}, in each head of {head}"
    return "in another order"


def _usual_orders(width: int, wanted: int) -> Iterator[HostArray]:
    """A part of a fused tensor, perhaps in the other convention of rotary embeddings."""
    starts = {*range(0, width - wanted + 1, wanted), *range(width - wanted, -1, -wanted)}
    for start in sorted(starts):
        yield start + np.arange(wanted)
        for head in _head_sizes(wanted):
            yield from (start + _within_heads(wanted, head, halves) for halves in (True, False))


def _head_sizes(width: int) -> list[int]:
    return [each for each in range(4, min(width, _WIDEST_HEAD) + 1, 2) if width % each == 0]


def _within_heads(width: int, head: int, halves: bool) -> HostArray:
    split = (head // 2, 2) if halves else (2, head // 2)
    return np.arange(width).reshape(-1, *split).transpose(0, 2, 1).reshape(-1)


def _nearest(got: HostArray, want: HostArray) -> HostArray:
    halved, step = (got * got).sum(axis=0) / 2, max(_PAIRS_AT_ONCE // got.shape[1], 1)
    parts = (want[:, at : at + step].T for at in range(0, want.shape[1], step))
    return np.concatenate([(part @ got - halved).argmax(axis=1) for part in parts])
