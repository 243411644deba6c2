"""The caller's arrays as tensors, and tensors as arrays of the caller's kind."""

from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.store.memory import array_tensor
from tensorop_cli.store.tensor import Tensor

_BY_NUMPY_DTYPE = {np.dtype(name): dtype for name, dtype in DTYPES.items() if dtype != BFLOAT16}


def as_tensor(name: str, given: Any) -> Tensor:
    if type(given).__name__ == "MaskedArray":
        raise InputError(f"{name} is a masked array", "Fill it first: its mask would be ignored.")
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = _BY_NUMPY_DTYPE.get(array.dtype) or DTYPES.get(array.dtype.name)
    if dtype is None:
        raise InputError(f"{name} has dtype {array.dtype}", "Give an array of numbers.")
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
