"""What the engine needs of a processor's code, and the plain version of it in NumPy."""

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

TYPE_CODES = {FLOAT16: 0, BFLOAT16: 1, FLOAT32: 2, FLOAT64: 3}
"""The dtypes that the C++ and CUDA sources have, by their numbers there."""


class Device:
    name = "array"
    """As `--kernel` gives it."""
    kind = "array"
    """The module that holds a family's kernel for it: array, cpu or cuda."""

    def is_ordinary(self, values: Array) -> bool:
        """Whether its kernels are exact on these dense float64 values."""
        return True

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        """Rounds any real dtype, once, to a float dtype. Both arrays are dense."""
        if target_dtype == FLOAT64 and dtype.in_numpy:
            target[...] = source
        else:
            target_dtype.round_into(target, source if dtype == FLOAT64 else dtype.widened(source))
