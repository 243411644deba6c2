"""Arrays and storages that have a place and no values. What is done to them is recorded."""

from collections.abc import Callable
from math import prod
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorop_cli.core.dtypes import DTYPES, FLOAT64, DType
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.views import reshaped
from tensorop_cli.native.cpu.device import CpuDevice
from tensorop_cli.native.cpu.program import NotRecordable
from tensorop_cli.native.cpu.steps import COPY_AXES, OPERATIONS, Copy, Elementwise
from tensorop_cli.tensors.tensor import Storage

# Truth values lie in float64's room. This dtype keeps them from all steps but `where`.
_TRUTH = DTYPES["uint64"]


class Placeholder(NDArrayOperatorsMixin):
    """Stands for a NumPy array. It can be reshaped, copied, given to compiled code, and used in
    elementwise float64 arithmetic. Any other use raises `NotRecordable`, so code that looks at
    values is never recorded by mistake.
    """

    def __init__(self, device: CpuDevice, start: int, layout: Layout) -> None:
        self._device, self._start, self.layout = device, start, layout
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size
        self.itemsize = layout.dtype.itemsize
        self.strides = tuple([stride * self.itemsize for stride in layout.strides])
        self.flags = SimpleNamespace(c_contiguous=layout.contiguous)
        self.ctypes = SimpleNamespace(data=start + layout.offset * self.itemsize)

    def reshape(self, *sizes: Any) -> "Placeholder":
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        shape = tuple([self.size // -prod(shape) if size == -1 else size for size in shape])
        if (layout := reshaped(self.layout, shape)) is None:
            return self.copy().reshape(shape)
        return Placeholder(self._device, self._start, layout)

    def copy(self) -> "Placeholder":
        return self.copy_to(self._like(self.layout.dtype))

    def copy_to(self, target: "Placeholder") -> "Placeholder":
        axes = _copied_axes(self.layout, target.layout)
        sizes, own, other = zip(*[(1, 0, 0)] * (COPY_AXES - len(axes)), *axes, strict=True)
        places = self.ctypes.data, target.ctypes.data
        self._device.call("copy", Copy(self.itemsize, sizes, own, other, *places))
        return target

    def fill(self, value: float) -> None:
        self._compute("set", (value,), self)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **more: Any
    ) -> "Placeholder":
        if method != "__call__" or more:
            self._refuse()
        return self._compute(ufunc.__name__, inputs)

    def __array_function__(
        self, function: Callable[..., Any], _: Any, inputs: tuple[Any, ...], more: dict[str, Any]
    ) -> "Placeholder":
        if function is np.zeros_like and len(inputs) == 1 and not more:
            return self._compute("set", (0.0,), self._like(self.layout.dtype))
        if function is not np.where or len(inputs) != 3:
            self._refuse()
        return self._compute("where", inputs)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotRecordable("Python needs the values")

    __array__ = __bool__ = __float__ = __int__ = __len__ = __getitem__ = __setitem__ = _refuse

    def _compute(
        self, name: str, inputs: tuple[Any, ...], out: "Placeholder | None" = None
    ) -> "Placeholder":
        if name not in OPERATIONS or not (out is None or self._suits(out, FLOAT64)):
            self._refuse()
        numbers, places = [0.0] * 3, [0] * 3
        for index, each in enumerate(inputs):
            if isinstance(each, int | float):
                numbers[index] = each
            elif self._suits(each, _TRUTH if (name, index) == ("where", 0) else FLOAT64):
                places[index] = each.ctypes.data
            else:
                self._refuse()
        if out is None:
            out = self._like(_TRUTH if name == "isfinite" else FLOAT64)
        step = OPERATIONS.index(name), self.size, tuple(numbers), *places, out.ctypes.data
        self._device.call("compute", Elementwise(*step))
        return out

    def _like(self, dtype: DType) -> "Placeholder":
        return _as_placeholder(self._device.empty(self.shape, dtype))

    def _suits(self, other: Any, dtype: DType) -> bool:
        is_dense = isinstance(other, Placeholder) and other.flags.c_contiguous
        return is_dense and (other.layout.dtype, other.shape) == (dtype, self.shape)


class PlaceholderStorage(Storage):
    def __init__(self, device: CpuDevice, start: int) -> None:
        self._device, self._start = device, start

    def resident(self, layout: Layout) -> Placeholder:
        return Placeholder(self._device, self._start, layout)

    def load(self, layout: Layout) -> Any:
        return self.resident(layout).copy()

    def read(self, layout: Layout, out: Any) -> None:
        self.resident(layout).copy_to(_as_placeholder(out))

    def write(self, layout: Layout, values: Any) -> None:
        _as_placeholder(values).copy_to(self.resident(layout))


def _as_placeholder(array: Any) -> Placeholder:
    if not isinstance(array, Placeholder):
        raise NotRecordable("a copy takes an array that Python made")
    return array


def _copied_axes(source: Layout, target: Layout) -> list[tuple[int, int, int]]:
    """Each one's size and two strides, on as few axes as possible, in the order of `Copy`."""
    axes: list[tuple[int, int, int]] = []
    for size, own, other in zip(source.shape, source.strides, target.strides, strict=True):
        if axes and axes[-1][1:] == (size * own, size * other):
            axes[-1] = (axes[-1][0] * size, own, other)
        elif size > 1:
            axes.append((size, own, other))
    if len(axes) > COPY_AXES:
        raise NotRecordable("a copy has too many axes")
    return [*sorted(axes[:-1], key=lambda axis: -abs(axis[1])), *axes[-1:]]
