"""A dense tensor that is zero but for a list of values."""

import numpy as np

from tensorop_cli.core.layout import Layout
from tensorop_cli.tensors.tensor import HostArray, Storage


class SparseStorage(Storage):
    """`positions` are the distinct elements that `values` stand at."""

    def __init__(self, positions: HostArray, values: HostArray) -> None:
        order = np.argsort(positions)
        self._positions, self._values = positions[order], values[order]

    def read(self, layout: Layout, out: HostArray) -> None:
        out.fill(0)
        if not self._positions.size:
            return
        wanted = np.full(layout.shape, layout.offset, np.int64)
        for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            np.moveaxis(wanted, axis, -1)[...] += np.arange(size) * stride
        nearest = np.searchsorted(self._positions, wanted).clip(max=self._positions.size - 1)
        np.copyto(
            out, self._values.view(out.dtype)[nearest], where=self._positions[nearest] == wanted
        )

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("an input is read-only")
