"""Tiles cached from one pass to the next, so that compressed data is decoded once."""

import threading

from tensorop_cli.core.layout import Layout
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor


def keeping_tiles(tensor: Tensor, room: Tensor) -> Tensor:
    """`room` is a dense tensor of the same size. The tiles that are read must not overlap."""
    return Tensor(_TileCache(tensor.storage, room), tensor.layout)


class _TileCache(Storage):
    """Each tile lies in one piece, whatever its shape: a plain copy would scatter a tall one."""

    def __init__(self, source: Storage, room: Tensor) -> None:
        self._source, self._room = source, room
        self._places: dict[Layout, Layout] = {}
        self._filled: set[Layout] = set()
        self._used = 0
        self._lock = threading.Lock()

    def read(self, layout: Layout, out: HostArray) -> None:
        with self._lock:
            if layout not in self._places:
                assert self._used + layout.size <= self._room.layout.size, "tiles overlap"
                dense = Layout.dense(layout.dtype, layout.shape)
                self._places[layout] = dense._replace(offset=self._used)
                self._used += layout.size
            place, filled = self._places[layout], layout in self._filled
        if filled:
            self._room.storage.read(place, out)
            return
        self._source.read(layout, out)
        self._room.storage.write(place, out)
        self._filled.add(layout)

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("an input is read-only")
