"""Moving the accuracy cases' arrays to a GPU, real or pretended, and results back."""

import numpy as np
import oracle

import tensorop_cli


def to_gpu(cupy, array):
    """The same values with the same strides, in memory that holds no more than they span."""
    if not isinstance(array, np.ndarray):
        return array
    if array.size == 0 or not array.flags.aligned:
        array = array.copy()
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    held = np.empty(high - low, np.uint8)
    offset = array.ctypes.data - low
    np.ndarray(array.shape, array.dtype, held, offset, array.strides)[...] = array
    return cupy.ndarray(array.shape, array.dtype, cupy.asarray(held).data + offset, array.strides)


def to_host(result):
    if isinstance(result, tuple):
        return result._make(map(to_host, result))
    if result is None:
        return None
    # CuPy copies a strided array with a kernel, and has few for bfloat16.
    bits = result.view("uint16") if result.dtype.name == "bfloat16" else result
    return bits.get().view(result.dtype)


def call_on_gpu(cupy, op, x, **keywords):
    keywords = {name: to_gpu(cupy, value) for name, value in keywords.items()}
    return to_host(getattr(tensorop_cli, op)(to_gpu(cupy, x), **keywords))


def check_on_gpu(cupy, case, *settings):
    """Holds a case to the accuracy promise, once with each dict of settings."""
    x, keywords = case.arguments()
    expected = oracle.expect(case.op, x, **keywords)
    for each in settings or [{}]:
        try:
            oracle.assert_outputs(call_on_gpu(cupy, case.op, x, **keywords, **each), expected)
        except AssertionError as fault:
            fault.add_note(f"in {case.id} {each}")
            raise
