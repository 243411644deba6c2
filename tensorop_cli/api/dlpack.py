"""An array that offers only DLPack, as a NumPy array of its dtype's carrier.

NumPy does the exchange, and refuses the floats that it lacks. Those are relabelled on the way.
"""

import ctypes
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.tensors.tensor import HostArray

# From dlpack.h: DLDeviceType for memory that the host can read, and DLDataTypeCode.
_CPU, _HOST_DEVICES = 1, (1, 3, 11, 13)
_UNSIGNED = 1
_LACKING = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
}
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Of DLTensor's dtype in each kind of capsule, on a 64-bit machine."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_host(given: Any) -> bool:
    return not hasattr(given, "__dlpack_device__") or given.__dlpack_device__()[0] in _HOST_DEVICES


def from_dlpack(given: Any) -> tuple[HostArray, DType | None]:
    """With its dtype, if NumPy lacks that. It shares the memory, or is a copy from a device."""
    relabelled: Any = _Relabelled(given)
    return np.from_dlpack(relabelled), relabelled.dtype


class _Relabelled:
    def __init__(self, given: Any) -> None:
        self._given = given
        self.dtype: DType | None = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        if not is_on_host(self._given):
            options["dl_device"] = _CPU, 0
        capsule = self._given.__dlpack__(**options)
        name = _capsule_name(capsule)
        if name in _DTYPE_OFFSETS:
            address = _capsule_pointer(capsule, name) + _DTYPE_OFFSETS[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
            if lacking := _LACKING.get((code_and_bits[0], code_and_bits[1])):
                self.dtype, code_and_bits[0] = DTYPES[lacking], _UNSIGNED
        return capsule
