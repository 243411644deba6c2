"""A tensor is a layout over a storage. Views change the layout and touch no data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorop_cli.core.layout import Box, Layout, Shape

HostArray = NDArray[Any]


class Storage(ABC):
    """Numbered elements of one dtype, somewhere.

    Arrays pass in and out in native byte order, as `dtype.carrier`. Any number of threads may
    read at once, or write elements that do not overlap.
    """

    compressed = False
    """Whether every read decodes, which costs more than keeping a plain copy for a second pass."""
    has_many_writers = False
    """Whether it can be pickled, for other processes to write whole chunks of it."""
    warnings: tuple[str, ...] = ()
    """What its reader should know of the values. Each follows the tensor's name."""

    @abstractmethod
    def read(self, layout: Layout, out: HostArray) -> None:
        """Fill `out`, which is C-contiguous and has the layout's shape."""

    @abstractmethod
    def write(self, layout: Layout, values: HostArray) -> None:
        """Store `values`, which have the layout's shape."""

    def load(self, layout: Layout) -> HostArray:
        out = np.empty(layout.shape, layout.dtype.carrier)
        self.read(layout, out)
        return out

    def fetch(self) -> None:  # noqa: B027
        """Wait for data that comes slowly, as from a pipe, in the thread that handles signals.

        The first read does this otherwise.
        """

    def resident(self, layout: Layout) -> Any | None:
        """The elements as an array that shares memory with the storage, if it is in memory."""
        return None

    def address(self, layout: Layout) -> int:
        """Of the first element, if it is in the host's memory, and otherwise 0."""
        return 0

    def can_address(self, layout: Layout) -> bool:
        """Whether tiles of this layout can be read and written without a dense copy."""
        return True

    def grain(self, layout: Layout) -> Shape | None:
        """For each axis, the tile size that takes whole chunks. None where there are none."""
        return None


class Tensor(NamedTuple):
    storage: Storage
    layout: Layout

    def view(self, layout: Layout) -> Tensor:
        return Tensor(self.storage, layout)

    def tile(self, box: Box) -> Tensor:
        return Tensor(self.storage, self.layout.tile(box))

    def load(self) -> HostArray:
        """All the values, in a new array. For tiles and small tensors."""
        return self.storage.load(self.layout)
