"""Tensors held in NumPy arrays."""

from math import prod

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.native.aligned import aligned_empty, start_of
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

# Rows a power of two apart share a cache set, which holds only so many of them.
_STRIP = 16
_LEAST_STRIP_ELEMENTS = 4096


class MemoryStorage(Storage):
    def __init__(self, elements: HostArray) -> None:
        self.elements = elements

    def resident(self, layout: Layout) -> HostArray:
        itemsize = self.elements.itemsize
        if layout.size == 0:
            return np.empty(layout.shape, self.elements.dtype)
        strides = [stride * itemsize for stride in layout.strides]
        offset = layout.offset * itemsize
        return np.ndarray(layout.shape, self.elements.dtype, self.elements, offset, strides)

    def address(self, layout: Layout) -> int:
        return start_of(self.elements) + layout.offset * self.elements.itemsize

    def read(self, layout: Layout, out: HostArray) -> None:
        copy_array(self.resident(layout), out)

    def write(self, layout: Layout, values: HostArray) -> None:
        copy_array(values, self.resident(layout))


def empty_tensor(dtype: DType, shape: Shape) -> Tensor:
    elements = aligned_empty((prod(shape),), dtype.carrier)
    return Tensor(MemoryStorage(elements), Layout.dense(dtype, shape))


def array_tensor(array: HostArray, dtype: DType) -> Tensor:
    """A tensor over the memory of an array of `dtype.carrier`, whatever its strides."""
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        array = array.copy()
    layout = Layout(dtype, array.shape, tuple(step // array.itemsize for step in array.strides))
    if array.flags.c_contiguous:
        return Tensor(MemoryStorage(array.reshape(-1)), layout)
    low, high = layout.bounds
    lowest = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]
    elements = np.lib.stride_tricks.as_strided(lowest, (high - low,), (array.itemsize,))
    return Tensor(MemoryStorage(elements), layout._replace(offset=-low))


def copy_array(source: HostArray, target: HostArray) -> None:
    """`target[...] = source`, in strips where the two run along different axes.

    NumPy walks the target in order, and so takes one element from each cache line of a
    transposed source. A strip's lines stay in cache until all their elements are used.
    """
    along = _fastest_axis(target) if target.size > _LEAST_STRIP_ELEMENTS else None
    if along is None or along == _fastest_axis(source) or source.strides[along] == 0:
        np.copyto(target, source)
        return
    width = max(_STRIP, _LEAST_STRIP_ELEMENTS * target.shape[along] // target.size)
    for start in range(0, target.shape[along], width):
        strip = (slice(None),) * along + (slice(start, start + width),)
        np.copyto(target[strip], source[strip])


def _fastest_axis(array: HostArray) -> int | None:
    moving = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    return min(moving, key=lambda axis: abs(array.strides[axis]), default=None)
