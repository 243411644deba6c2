"""Elements that lie one after another in a file, as in NPY or a contiguous HDF5 dataset.

Reads and writes are positioned system calls. Mapped pages would count as resident memory.
"""

import os
import re
from collections.abc import Iterator
from math import prod

import numpy as np

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.views import permuted
from tensorop_cli.native.cpu.file_runs import move_runs
from tensorop_cli.tensors.memory import copy_array
from tensorop_cli.tensors.tensor import HostArray, Storage

# Reading through a gap of this size costs about as much as the system call that skips it.
_MAX_GAP_BYTES = 4096
_WINDOW_BYTES = 256 << 10


class FileStorage(Storage):
    """The file is the caller's to close. `start` is the byte at which element 0 lies."""

    def __init__(self, descriptor: int, path: str, start: int = 0, swapped: bool = False) -> None:
        self.descriptor = descriptor
        self.path = path
        self.start = start
        self.swapped = swapped

    def read(self, layout: Layout, out: HostArray) -> None:
        if out.size == 0:
            return
        if layout.contiguous:
            self._read_run(layout.offset, out)
        else:
            self._read_strided(layout, out)
        if self.swapped:
            out.byteswap(inplace=True)

    def write(self, layout: Layout, values: HostArray) -> None:
        if values.size == 0:
            return
        if not layout.contiguous:
            layout, values = _in_storage_order(layout, values)
        if not values.flags.c_contiguous:
            scattered, values = values, np.empty(values.shape, values.dtype)
            copy_array(scattered, values)
        for offset, run in self._runs_left(layout, values, writing=True):
            self._write_run(offset, run)

    def _read_strided(self, layout: Layout, out: HostArray) -> None:
        layout, target = _in_storage_order(layout, out)
        # A broadcast axis is read once, and repeated by the copy below.
        shape = tuple(
            n if step else 1 for n, step in zip(layout.shape, layout.strides, strict=True)
        )
        if target.flags.c_contiguous and shape == layout.shape:
            self._read_ordered(layout, target)
            return
        ordered = np.empty(shape, out.dtype)
        self._read_ordered(layout._replace(shape=shape), ordered)
        copy_array(np.broadcast_to(ordered, target.shape), target)

    def _read_ordered(self, layout: Layout, out: HostArray) -> None:
        layout = layout.collapsed()
        outer, windowed = _axes_outside_run(layout), _axes_outside_window(layout)
        if windowed < outer:
            blocks = out.reshape(-1, *layout.shape[windowed:])
            for offset, block in zip(_offsets(layout, windowed), blocks, strict=True):
                inner = Layout(layout.dtype, block.shape, layout.strides[windowed:], offset)
                self._read_through_gaps(inner, block)
        else:
            for offset, run in self._runs_left(layout, out, writing=False):
                self._read_run(offset, run)

    def _runs_left(
        self, layout: Layout, values: HostArray, writing: bool
    ) -> Iterator[tuple[int, HostArray]]:
        """Moves what the compiled loop can, and yields each other run with its offset."""
        outer, itemsize = _axes_outside_run(layout), values.itemsize
        if outer == 0:
            yield layout.offset, values.reshape(-1)
            return
        stride = layout.strides[outer - 1]
        blocks = values.reshape(-1, layout.shape[outer - 1], prod(layout.shape[outer:]))
        for offset, runs in zip(_offsets(layout, outer - 1), blocks, strict=True):
            position = self.start + offset * itemsize
            done = move_runs(self.descriptor, writing, runs, position, stride * itemsize)
            for index in range(done, len(runs)):
                yield offset + index * stride, runs[index]

    def _read_through_gaps(self, layout: Layout, out: HostArray) -> None:
        strides = [stride * out.itemsize for stride in layout.strides]
        step = max(1, _WINDOW_BYTES // strides[0])
        for first in range(0, len(out), step):
            part = out[first : first + step]
            offset = layout.offset + first * layout.strides[0]
            low, high = layout._replace(shape=part.shape, offset=offset).bounds
            window = np.empty(high - low, out.dtype)
            self._read_run(low, window)
            part[...] = np.ndarray(part.shape, out.dtype, window, 0, strides)

    def _read_run(self, element: int, out: HostArray) -> None:
        position = self.start + element * out.itemsize
        remaining = out.data.cast("B") if out.ndim else out.reshape(1).data.cast("B")
        while remaining:
            count = os.preadv(self.descriptor, [remaining], position)
            if count == 0:
                raise InputError(
                    f"{self.path} ends at byte {position:,}, in the middle of its data",
                    "Was it changed while it was being read?",
                )
            position += count
            remaining = remaining[count:]

    def _write_run(self, element: int, values: HostArray) -> None:
        position = self.start + element * values.itemsize
        remaining = values.data.cast("B")
        while remaining:
            try:
                count = os.pwrite(self.descriptor, remaining, position)
            except OSError as error:
                raise write_error(self.path, error) from None
            position += count
            remaining = remaining[count:]


def write_error(name: str, error: Exception) -> MachineError:
    # HDF5 buries the system's error number in its own long message.
    quoted = re.search(r"errno = ([0-9]+)", str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    return MachineError(f"cannot write {name}: {os.strerror(number) if number else error}")


def _in_storage_order(layout: Layout, array: HostArray) -> tuple[Layout, HostArray]:
    """Both with their axes turned and sorted, so that the strides are positive and falling."""
    array = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in layout.strides)]
    forward = layout._replace(strides=tuple(map(abs, layout.strides)), offset=layout.bounds[0])
    order = sorted(range(array.ndim), key=lambda axis: -forward.strides[axis])
    return permuted(forward, order), array.transpose(order)


def _axes_outside_run(layout: Layout) -> int:
    """How many leading axes lie outside the longest stretch without gaps."""
    run = 1
    for axis in reversed(range(len(layout.shape))):
        if layout.shape[axis] != 1 and layout.strides[axis] != run:
            return axis + 1
        run *= layout.shape[axis]
    return 0


def _axes_outside_window(layout: Layout) -> int:
    """How many leading axes lie outside a short stretch with gaps too small to skip."""
    span, itemsize = 1, layout.dtype.itemsize
    for axis in reversed(range(len(layout.shape))):
        gap = layout.strides[axis] - span
        if gap * itemsize > _MAX_GAP_BYTES or span * itemsize > _WINDOW_BYTES:
            return axis + 1
        span += (layout.shape[axis] - 1) * layout.strides[axis]
    return 0


def _offsets(layout: Layout, axes: int) -> Iterator[int]:
    """The storage offset of each index of the first `axes` axes, in C order."""
    if axes == 0:
        yield layout.offset
        return
    size, stride = layout.shape[axes - 1], layout.strides[axes - 1]
    for base in _offsets(layout, axes - 1):
        for index in range(size):
            yield base + index * stride
