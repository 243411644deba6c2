"""Element types and the names people call them."""

from typing import Literal, NamedTuple

from tensorop_cli.core.errors import InputError


class DType(NamedTuple):
    name: str
    short: str
    itemsize: int
    kind: Literal["float", "int", "bool", "complex"]

    @property
    def carrier(self) -> str:
        """The NumPy dtype that holds the bits. NumPy has no bfloat16 of its own."""
        return "uint16" if self.name == "bfloat16" else self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def __str__(self) -> str:
        return self.name


FLOAT16 = DType("float16", "f16", 2, "float")
BFLOAT16 = DType("bfloat16", "bf16", 2, "float")
FLOAT32 = DType("float32", "f32", 4, "float")
FLOAT64 = DType("float64", "f64", 8, "float")
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *FLOATS,
        *(DType(f"int{8 * size}", f"i{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", f"u{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        DType("bool", "bool", 1, "bool"),
        DType("complex64", "c64", 8, "complex"),
        DType("complex128", "c128", 16, "complex"),
    )
}

_SPELLINGS = {
    **DTYPES,
    **{dtype.short: dtype for dtype in DTYPES.values()},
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
