"""`out=`: the caller's own arrays as the places for an op's outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorop_cli.api.arrays import as_tensor, by_output
from tensorop_cli.api.frameworks import framework_of
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.explain import broadcast_axes
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.text import format_shape
from tensorop_cli.tensors.tensor import Tensor


class OutArrays:
    """Every array is checked before any is written."""

    def __init__(
        self, out: Any, wanted: Mapping[str, AnyLayout], inputs: Iterable[Tensor], gpu: int | None
    ) -> None:
        self.arrays = by_output("out", out, wanted)
        self.direct: dict[str, Tensor] = {}
        """Those that the op can write as it goes. The others get a copy of its result."""
        taken = list(map(_addresses, inputs))
        for name, array in self.arrays.items():
            framework, label = framework_of(array), f"out's {name}"
            if reason := framework.unwritable(array):
                raise InputError(f"{label} {reason}", "Give an array that can be written to.")
            tensor = as_tensor(label, array, on_gpu=gpu is not None)
            _check_fit(label, tensor, wanted[name])
            own = _addresses(tensor)
            overlaps = any(own.start < each.stop and each.start < own.stop for each in taken)
            is_in_reach = framework.gpu_of(array) == gpu and own.start == _address(array)
            if is_in_reach and tensor.layout.contiguous and not overlaps:
                self.direct[name] = tensor
            taken.append(own)

    def fill(self, results: Mapping[str, Tensor]) -> None:
        for name, array in self.arrays.items():
            if results[name] is self.direct.get(name):
                framework_of(array).mark_changed(array)
            else:
                framework_of(array).fill(array, results[name])


def _check_fit(label: str, tensor: Tensor, wanted: AnyLayout) -> None:
    layout = tensor.layout
    if (layout.dtype, layout.shape) != (wanted.dtype, wanted.shape):
        raise InputError(
            f"{label} is {layout.dtype} {format_shape(layout.shape)}, "
            f"and the result is {wanted.dtype} {format_shape(wanted.shape)}",
            "Give an array like the result. out_dtype sets the main output's dtype.",
        )
    if layout.size and broadcast_axes(layout):
        raise InputError(f"{label} is expanded, so its elements share memory", "Give a dense one.")


def _address(array: Any) -> int:
    """Of the first element. A tensor at another address is a copy, and no place to write."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if hasattr(array, "data_ptr"):
        return int(array.data_ptr())
    return int(getattr(getattr(array, "data", None), "ptr", 0))


def byte_reach(layout: Layout) -> tuple[int, int]:
    """From its first element's address: its lowest byte, and the one after its highest."""
    low, high = ((each - layout.offset) * layout.dtype.itemsize for each in layout.bounds)
    return low, high


def _addresses(tensor: Tensor) -> range:
    first = _address(tensor.storage.resident(tensor.layout))
    return range(*(first + each for each in byte_reach(tensor.layout)))
