"""Element types: their names, bits, range and conversions. `DTYPES` is the one table of them."""

from typing import Literal, NamedTuple

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.floats import FloatFormat, to_odd_float32


class DType(NamedTuple):
    name: str
    short: str
    itemsize: int
    kind: Literal["float", "int", "bool", "complex"]
    float_format: FloatFormat | None = None
    """Of a float, or of each part of a complex number."""
    in_numpy: bool = True
    """If not, arrays hold its bits as unsigned integers, which say nothing of the dtype."""

    @property
    def carrier(self) -> str:
        """The NumPy dtype of the arrays that hold it."""
        return self.name if self.in_numpy else f"uint{8 * self.itemsize}"

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def bits(self) -> FloatFormat:
        assert self.float_format is not None, f"{self} is not a float"
        return self.float_format

    def widened(self, carried: Array) -> Array:
        """The values of an array of the carrier, in a new C-contiguous float64 array."""
        if self.in_numpy:
            return carried.astype("float64", order="C")
        dense = namespace(carried).ascontiguousarray(carried)
        return self.bits.decode(dense).reshape(carried.shape)

    def round_into(self, carried: Array, values: Array) -> None:
        """Fills an array of the carrier with float64 values, each rounded once to the nearest."""
        if not self.in_numpy:
            carried[...] = self.bits.encode(values)
        else:
            # NumPy reaches float16 faster from float32.
            carried[...] = to_odd_float32(values) if self.itemsize < 4 else values

    def rounded(self, values: Array) -> Array:
        """Float64 values, each moved to the nearest of this dtype."""
        carried = namespace(values).empty(values.shape, self.carrier)
        self.round_into(carried, values)
        return self.widened(carried)

    def __str__(self) -> str:
        return self.name


FLOAT16 = DType("float16", "f16", 2, "float", FloatFormat(5, 10, 15))
BFLOAT16 = DType("bfloat16", "bf16", 2, "float", FloatFormat(8, 7, 127), in_numpy=False)
FLOAT32 = DType("float32", "f32", 4, "float", FloatFormat(8, 23, 127))
FLOAT64 = DType("float64", "f64", 8, "float", FloatFormat(11, 52, 1023))
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
"""Those that an op's result can have."""

_FLOAT8_FORMATS = {
    "e4m3fn": FloatFormat(4, 3, 7, "fn"),
    "e5m2": FloatFormat(5, 2, 15),
    "e4m3fnuz": FloatFormat(4, 3, 8, "fnuz"),
    "e5m2fnuz": FloatFormat(5, 2, 16, "fnuz"),
}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *FLOATS,
        *(
            DType(f"float8_{name}", f"f8{name}", 1, "float", bits, in_numpy=False)
            for name, bits in _FLOAT8_FORMATS.items()
        ),
        *(DType(f"int{8 * size}", f"i{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", f"u{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        DType("bool", "bool", 1, "bool"),
        DType("complex64", "c64", 8, "complex", FLOAT32.bits),
        DType("complex128", "c128", 16, "complex", FLOAT64.bits),
    )
}

_SPELLINGS = {
    **DTYPES,
    **{dtype.short: dtype for dtype in DTYPES.values()},
    **{name: DTYPES[f"float8_{name}"] for name in _FLOAT8_FORMATS},
    "fp16": FLOAT16,
    "half": FLOAT16,
    "fp32": FLOAT32,
    "single": FLOAT32,
    "fp64": FLOAT64,
    "double": FLOAT64,
}
_LIBRARY_PREFIXES = ("torch.", "numpy.", "np.")


def find_dtype(text: str) -> DType | None:
    """The dtype with this short or long name, or None."""
    name = text.strip().lower()
    for prefix in _LIBRARY_PREFIXES:
        name = name.removeprefix(prefix)
    return _SPELLINGS.get(name)


def parse_dtype(text: str) -> DType:
    dtype = find_dtype(text)
    if dtype is not None:
        return dtype
    if text.strip().lower() == "float":
        raise InputError("'float' is 32 bits in PyTorch and 64 in NumPy", "Write f32 or f64.")
    known = ", ".join(dtype.short for dtype in DTYPES.values())
    raise InputError(f"unknown dtype {text!r}", f"Use one of {known}, or a long name (float32).")


def result_float(dtype: DType) -> DType:
    """The dtype of the result of arithmetic on this one."""
    return dtype if dtype in FLOATS else FLOAT32 if dtype.is_float else FLOAT64


def coarser(*dtypes: DType) -> DType | None:
    """The float dtype with the fewest digits among these, or their parts. None for integers."""
    parts = {each.bits: each for each in FLOATS}
    floats = [parts.get(each.float_format, each) for each in dtypes if each.float_format]
    return min(floats, key=lambda dtype: dtype.bits.digits, default=None)
