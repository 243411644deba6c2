"""The arguments of the steps that lie between kernels. Each mirrors a struct in src/steps.h."""

from ctypes import Structure, c_double, c_int64, c_void_p

COPY_AXES = 6
OPERATIONS = ("set", "add", "subtract", "multiply", "divide", "sqrt", "isfinite", "where")
"""NumPy's names, by their numbers in `Elementwise`."""


class Conversion(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("dtype", "target_dtype", "n")),
        *((name, c_void_p) for name in ("source", "target", "overflowed")),
    )


class Copy(Structure):
    _fields_ = (
        ("itemsize", c_int64),
        *((name, c_int64 * COPY_AXES) for name in ("sizes", "source_strides", "target_strides")),
        *((name, c_void_p) for name in ("source", "target")),
    )


class Elementwise(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("operation", "n")),
        ("numbers", c_double * 3),
        *((name, c_void_p) for name in ("first", "second", "third", "out")),
    )


class Range(Structure):
    _fields_ = (("n", c_int64), ("limit", c_double), ("values", c_void_p))
