"""A tensor of the port, laid out as the reference has it."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, permutations
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.reordering import columns_in
from tensorop_cli.check.rows import numbers
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.trace import Recorded

ALIKE = 0.3
"""Two tensors within this distance hold the same thing, though one may be quantised."""
_SAMPLED_ROWS = 64
_MOST_FUSED = 8


class PortTensor(NamedTuple):
    parts: tuple[Recorded, ...]
    """Side by side along the last axis. There are several where the port splits a layer."""
    shape: Shape
    """In the reference."""
    axes: Shape | None = None
    """The order of the port's axes that gives the reference's."""
    columns: HostArray | None = None
    """Which of the port's columns the reference has, in its order."""
    earlier: HostArray | None = None
    """The reference's own first positions, where the port has only the last ones."""

    @property
    def identity(self) -> Hashable:
        columns = None if self.columns is None else self.columns.tobytes()
        return tuple(each.identity for each in self.parts), self.shape, self.axes, columns

    @property
    def dtype(self) -> DType:
        return self.parts[0].open().layout.dtype

    @property
    def is_reordered(self) -> bool:
        """Whether its columns are more than whole runs of a fused tensor's."""
        return self.columns is not None and bool((np.diff(self.columns) < 0).any())

    def as_it_lay(self) -> "PortTensor":
        return self._replace(columns=np.sort(self.columns)) if self.columns is not None else self

    def values(self) -> HostArray:
        loaded = [numbers(each.open()) for each in self.parts]
        values = np.concatenate(loaded, -1) if loaded[1:] else loaded[0]
        if self.axes:
            values = values.transpose(self.axes)
        if self.columns is not None:
            values = values.reshape(self._rows, -1)[:, self.columns]
        if self.earlier is None:
            return values.reshape(self.shape)
        return np.concatenate([self.earlier, values.reshape(self.shape[0], -1, self.shape[2])], 1)

    @property
    def _rows(self) -> int:
        return prod(self.shape[:-1]) - (0 if self.earlier is None else prod(self.earlier.shape[:2]))


class Fitted(NamedTuple):
    source: PortTensor
    distance: float
    values: HostArray


def fitted(
    parts: Sequence[Recorded],
    want: HostArray,
    reorders: bool = True,
    columns: HostArray | None = None,
) -> Fitted | None:
    """None if no layout of the parts gives `want`'s shape.

    Axes may be merged. With `reorders`, axes and columns may also lie in another order, and
    columns among others, if the values show it. `columns` stand in where they do not.
    """
    layouts = [each.open().layout for each in parts]
    kind = {"f": "float", "c": "complex"}.get(want.dtype.kind, "int")
    if any(each.dtype.kind.replace("bool", "int") != kind or not each.size for each in layouts):
        return None
    shape = layouts[0].shape
    if parts[1:]:
        if any(each.shape[:-1] != shape[:-1] or not each.shape for each in layouts):
            return None
        shape = (*shape[:-1], sum(each.shape[-1] for each in layouts))
    source = PortTensor(tuple(parts), want.shape)
    reorders &= kind == "float" and want.ndim > 1 and bool(shape)
    if _are_merged(shape, want.shape):
        plain = _fit(source, want)
    elif earlier := _positions_lacking(shape, want.shape):
        source = source._replace(earlier=want[:, :earlier].copy())
        plain = _fit(source, want)
    elif reorders and sorted(shape) == sorted(want.shape):
        orders = (
            o for o in permutations(range(want.ndim)) if np.take(shape, o).tolist() == [*want.shape]
        )
        best = min((_fit(source._replace(axes=o), want) for o in orders), key=lambda f: f.distance)
        return best if best.distance < ALIKE else None
    elif reorders and _is_wider(shape, want.shape):
        plain = None
    else:
        return None
    if not reorders or (plain and plain.distance < ALIKE):
        return plain
    whole = plain.values if plain else source._replace(shape=(*want.shape[:-1], shape[-1])).values()
    skipped = np.s_[:] if source.earlier is None else np.s_[:, source.earlier.shape[1] :]
    found = columns_in(_sampled(whole[skipped]), _sampled(want[skipped]), ALIKE)
    found = columns if found is None else found
    return plain if found is None else _fit(source._replace(columns=found), want)


def distance(got: HostArray, want: HostArray) -> float:
    """The mean of some rows' relative distances, or the share of integers that differ."""
    if want.dtype.kind not in "fc":
        return float(np.mean(got != want))
    own, right = _sampled(got), _sampled(want)
    sizes = np.linalg.norm(right, axis=1)
    sizes = np.maximum(sizes, max(np.median(sizes) / 100, 1e-300))
    return float(np.minimum(np.linalg.norm(own - right, axis=1) / sizes, 2).mean())


def _sampled(values: HostArray) -> HostArray:
    """Masks have many values for the same thing, which all become one."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    rows = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
    return np.nan_to_num(np.where(rows.real < -9e3, -1e4, rows), posinf=0)


def _fit(source: PortTensor, want: HostArray) -> Fitted:
    values = source.values()
    at = np.s_[...] if source.earlier is None else np.s_[:, source.earlier.shape[1] :]
    return Fitted(source, distance(values[at], want[at]), values)


def _are_merged(a: Shape, b: Shape) -> bool:
    fewer, more = sorted(({1, *accumulate(each, mul)} for each in (a, b)), key=len)
    return prod(a) == prod(b) and fewer <= more


def _positions_lacking(shape: Shape, wanted: Shape) -> int:
    if len(wanted) != 3 or shape[-1:] != wanted[-1:] or prod(shape) > prod(wanted):
        return 0
    held, rest = divmod(prod(shape[:-1]), wanted[0])
    return wanted[1] - held if not rest and _are_merged(shape, (wanted[0], held, wanted[2])) else 0


def _is_wider(shape: Shape, wanted: Shape) -> bool:
    return _are_merged(shape[:-1], wanted[:-1]) and 1 < shape[-1] / wanted[-1] <= _MOST_FUSED
