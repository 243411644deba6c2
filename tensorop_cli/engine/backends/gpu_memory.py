"""Tensors held in a GPU's memory."""

from typing import Any

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor


class GpuStorage(Storage):
    """Element 0 is the first of a CuPy array; with negative strides, others lie below it."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._cupy: Any = namespace(array)

    def resident(self, layout: Layout) -> Array:
        itemsize = layout.dtype.itemsize
        first = self._array.data + (layout.offset * itemsize if layout.size else 0)
        strides = tuple([stride * itemsize for stride in layout.strides])
        return self._cupy.ndarray(layout.shape, layout.dtype.carrier, first, strides)

    def read(self, layout: Layout, out: HostArray) -> None:
        with self._array.device:
            self.resident(layout).get(out=out)

    def write(self, layout: Layout, values: HostArray) -> None:
        with self._array.device:
            self.resident(layout)[...] = self._cupy.asarray(values)


def gpu_tensor(array: Array, dtype: DType) -> Tensor:
    """A tensor over the memory of a CuPy array of `dtype.carrier`, whatever its strides."""
    strides = tuple([step // dtype.itemsize for step in array.strides])
    return Tensor(GpuStorage(array), Layout(dtype, array.shape, strides))
