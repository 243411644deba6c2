"""The caller's arrays as tensors, and tensors as arrays of the caller's kind."""

import sys
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.gpu_memory import gpu_tensor
from tensorop_cli.store.memory import array_tensor
from tensorop_cli.store.tensor import Tensor

_BY_NUMPY_DTYPE = {np.dtype(name): dtype for name, dtype in DTYPES.items() if dtype != BFLOAT16}


def gpu_of(given: Any) -> int | None:
    """The device that holds a CuPy array. None for anything else."""
    cupy = sys.modules.get("cupy")
    return int(given.device.id) if cupy and isinstance(given, cupy.ndarray) else None


def as_tensor(name: str, given: Any) -> Tensor:
    if gpu_of(given) is not None:
        dtype = _dtype_of(name, given)
        if any(step % dtype.itemsize for step in (given.data.ptr, *given.strides)):
            raise InputError(f"{name} is not aligned to its {dtype} elements, as a GPU needs")
        plain = sys.modules["cupy"].ndarray(given.shape, dtype.carrier, given.data, given.strides)
        return gpu_tensor(plain, dtype)
    array = _as_numpy(name, given)
    dtype = _dtype_of(name, array)
    return array_tensor(array.view(dtype.carrier), dtype)


def as_array(tensor: Tensor) -> Any:
    array = tensor.storage.resident(tensor.layout)
    assert array is not None
    if tensor.layout.dtype != BFLOAT16:
        return array
    try:
        import ml_dtypes
    except ImportError:
        raise InputError(
            "a bfloat16 result needs the ml_dtypes package", "Install it: pip install ml_dtypes"
        ) from None
    return array.view(ml_dtypes.bfloat16)


def _as_numpy(name: str, given: Any) -> Any:
    if type(given).__name__ == "MaskedArray":
        raise InputError(f"{name} is a masked array", "Fill it first: its mask would be ignored.")
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = "Give a NumPy or CuPy array. cupy.from_dlpack wraps another library's GPU tensor."
        raise InputError(f"{name} cannot be read as an array: {error}", hint) from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _dtype_of(name: str, array: Any) -> DType:
    dtype = _BY_NUMPY_DTYPE.get(array.dtype) or DTYPES.get(array.dtype.name)
    if dtype is None:
        raise InputError(f"{name} has dtype {array.dtype}", "Give an array of numbers.")
    return dtype
