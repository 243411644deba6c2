"""HDF5 datatypes, judged by their bit fields: h5py's own dtypes misname the newer floats."""

from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from tensorop_cli.core.dtypes import DTYPES, FLOAT32, FLOAT64, DType
from tensorop_cli.formats.base.container import bits_dtype

_OTHER_CLASSES = {
    h5t.STRING: "an array of strings",
    h5t.REFERENCE: "an array of references",
    h5t.VLEN: "an array of variable-length lists",
    h5t.ARRAY: "an array of fixed-size arrays",
    h5t.TIME: "an array of times",
}


# HDF5's own F8E4M3 stands for this, though its conversions take 256 and above for infinity or NaN.
_E4M3 = DTYPES["float8_e4m3fn"]


class Element(NamedTuple):
    """`converted` elements are in no machine's form, and must pass through the library."""

    dtype: DType | None
    problem: str | None = None
    big_endian: bool = False
    converted: bool = False


def describe_type(stored: Any) -> Element:
    kind, size = stored.get_class(), stored.get_size()
    if kind == h5t.FLOAT:
        return _describe_float(stored, size)
    if kind == h5t.INTEGER:
        width = next((width for width in (1, 2, 4, 8) if width >= size), None)
        if width is None:
            return Element(None, f"an array of {8 * size}-bit integers")
        dtype = DTYPES[f"{'u' if stored.get_sign() == h5t.SGN_NONE else ''}int{8 * width}"]
        big_endian = size > 1 and stored.get_order() == h5t.ORDER_BE
        return Element(dtype, None, big_endian, stored.get_precision() != 8 * width)
    if kind == h5t.ENUM:
        if size == 1 and stored.dtype == np.bool_:
            return Element(DTYPES["bool"])
        return describe_type(stored.get_super())
    if kind == h5t.BITFIELD:
        return Element(bits_dtype(size), None, size > 1 and stored.get_order() == h5t.ORDER_BE)
    if kind == h5t.OPAQUE:
        return Element(bits_dtype(size), f"opaque data of {size}-byte elements")
    if kind == h5t.COMPOUND:
        return _describe_compound(stored, size)
    if kind == getattr(h5t, "COMPLEX", None):
        return _complex_of(describe_type(stored.get_super()))
    return Element(None, _OTHER_CLASSES.get(kind, "an array of an unknown type"))


def has_type(dtype: DType) -> bool:
    """HDF5 has no way to say which codes are NaN and infinity."""
    return dtype.in_numpy or dtype == _E4M3 or (dtype.is_float and dtype.bits.specials == "ieee")


def make_type(dtype: DType) -> Any:
    if dtype.in_numpy:
        return h5t.py_create(np.dtype(dtype.name), logical=True)
    # For bfloat16 this equals HDF5 2.0's H5T_FLOAT_BFLOAT16LE, which h5py does not export.
    made = h5t.IEEE_F32LE.copy()
    made.set_fields(*_fields(dtype))
    made.set_precision(8 * dtype.itemsize)
    made.set_size(dtype.itemsize)
    made.set_ebias(dtype.bits.bias)
    return made


def _fields(dtype: DType) -> tuple[int, ...]:
    """The sign's bit, then the first bit and the width of the exponent and of the mantissa."""
    exponent, mantissa = dtype.bits.exponent_bits, dtype.bits.mantissa_bits
    return exponent + mantissa, mantissa, exponent, 0, mantissa


def _describe_float(stored: Any, size: int) -> Element:
    fields, order = stored.get_fields(), stored.get_order()
    for dtype in DTYPES.values() if order in (h5t.ORDER_LE, h5t.ORDER_BE) else ():
        fits = dtype.is_float and dtype.itemsize == size and has_type(dtype)
        if fits and (_fields(dtype), dtype.bits.bias) == (fields, stored.get_ebias()):
            return Element(dtype, None, order == h5t.ORDER_BE)
    _, _, exponent, _, mantissa = fields
    name = f"{1 + exponent + mantissa}-bit floats (E{exponent}M{mantissa})"
    if size == 1:
        return Element(bits_dtype(1), f"an array of {name}, which tensorop cannot read")
    if exponent > 11 or mantissa > 52:
        return Element(None, f"an array of {name}, wider than float64")
    return Element(FLOAT64, converted=True)


def _describe_compound(stored: Any, size: int) -> Element:
    members = range(stored.get_nmembers())
    names = [stored.get_member_name(member).decode(errors="replace") for member in members]
    if names in (["r", "i"], ["real", "imag"]):
        real, imaginary = (describe_type(stored.get_member_type(member)) for member in members)
        offsets = [stored.get_member_offset(member) for member in members]
        if real == imaginary and real.dtype and offsets == [0, real.dtype.itemsize]:
            pair = _complex_of(real)
            if pair.dtype is None or pair.dtype.itemsize == size:
                return pair
    return Element(None, f"an array of records with the fields {', '.join(names[:8])}")


def _complex_of(part: Element) -> Element:
    if part.converted or part.dtype not in (FLOAT32, FLOAT64) or part.dtype is None:
        return Element(None, f"an array of complex numbers made of {part.dtype}")
    return part._replace(dtype=DTYPES[f"complex{16 * part.dtype.itemsize}"])
