"""What a user may say of a reference and a kernel. This imports no NumPy."""

from typing import Any

from tensorop_cli.core.dtypes import DType, find_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.floats import FloatFormat
from tensorop_cli.core.params import Param, choice

TF32 = DType("tf32", "tf32", 4, "float", FloatFormat(8, 10, 127), in_numpy=False)


def _read_precision(given: Any) -> DType | None:
    name = getattr(given, "__name__", None) or str(given)
    dtype = TF32 if name.lower() == TF32.name else find_dtype(name)
    if dtype is None or not dtype.is_float:
        raise InputError(f"{name!r} is not a precision", "Use tf32, f16, bf16, e4m3fn or e5m2.")
    return dtype if dtype.bits.digits < 24 else None


PRECISION = Param(
    "precision",
    _read_precision,
    "DTYPE",
    "What the kernel may round a product's operands to: tf32, f16, bf16 or a float8.",
)


LIBRARY = choice(
    "library", ("numpy", "torch"), "Whose arrays the reference takes, if its code does not show it."
)
