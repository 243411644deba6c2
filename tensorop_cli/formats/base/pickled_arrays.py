"""NumPy arrays of numbers, whose bytes lie in the pickle itself."""

from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, check_limits, dense_strides
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.formats.base.pickle_keys import name_of
from tensorop_cli.formats.base.pickles import Made
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import Storage

_DTYPES = {np.dtype(name).str[1:]: each for name, each in DTYPES.items() if each.in_numpy}


def pickled_array(key: str, value: Made) -> tuple[Entry, Any] | None:
    """With its bytes, which are Latin-1 text before protocol 3. None for any other object."""
    maker = name_of(value.maker).replace("numpy._core.", "numpy.core.")
    if maker == "numpy.core.multiarray._reconstruct" and name_of(value.args[0]) == "numpy.ndarray":
        shape, kind, is_fortran, data = value.state[-4:]
        order = "F" if is_fortran else "C"
    elif maker == "numpy.core.numeric._frombuffer":
        data, kind, shape, order = value.args[:4]
    else:
        return None
    if (code := kind.args[0]) in ("O4", "O8") or (isinstance(code, str) and code[:1] in "SU"):
        return None
    dtype = _DTYPES.get(code) if isinstance(code, str) else None
    if dtype is None or order not in ("C", "F"):
        return Entry(key, None, "unreadable: a NumPy array of another dtype or order"), b""
    if isinstance(data, Made):
        data = data.args[0] if data.args else b""
    if any(type(size) is not int or size < 0 for size in shape):
        raise ValueError
    check_limits(dtype, shape)
    layout = Layout.dense(dtype, shape)
    if not isinstance(data, str | bytes | bytearray) or len(data) != layout.nbytes:
        raise ValueError
    if order == "F":
        layout = layout._replace(strides=dense_strides(layout.shape[::-1])[::-1])
    return Entry(key, layout, big_endian=kind.state[1] == ">", is_extra=True), data


def pickled_storage(data: str | bytes, dtype: DType, swapped: bool, name: str) -> Storage:
    try:
        stored = np.frombuffer(
            data.encode("latin-1") if isinstance(data, str) else data, dtype.carrier
        )
    except UnicodeError:
        raise InputError(f"{name} is damaged: its pickle holds text in place of bytes") from None
    return MemoryStorage(stored.byteswap() if swapped else stored)
