"""Tolerances that do not depend on the op. This imports no NumPy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.core.params import Param, non_negative_number

# The rtol and atol of torch.testing.assert_close.
_DEFAULTS = {
    FLOAT16: (1e-3, 1e-5),
    BFLOAT16: (1.6e-2, 1e-5),
    FLOAT32: (1.3e-6, 1e-5),
    FLOAT64: (1e-7, 1e-7),
}
# The default atol is at most this share of the largest right value, or the dtype's rtol if more.
_SHARE_OF_LARGEST = 1e-4
TOLERANCES = (
    Param("rtol", non_negative_number, "NUMBER", "Allow this share of the wanted value."),
    Param("atol", non_negative_number, "NUMBER", "Allow this much error, on top of --rtol."),
    Param("ulps", non_negative_number, "NUMBER", "Allow this many steps of the coarser dtype."),
)


class Allowed(NamedTuple):
    """A tolerance as it took effect. `source` is default, flags, derived or exact."""

    source: str
    dtype: DType | None
    rtol: float | None = None
    atol: float | None = None
    ulps: float | None = None


class Tolerance(NamedTuple):
    """An element passes within `atol + rtol * abs(want)`, or within `ulps`. None: not given."""

    rtol: float | None = None
    atol: float | None = None
    ulps: float | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Tolerance":
        return cls(*(param.value(given[param.name]) for param in TOLERANCES))

    @property
    def given(self) -> bool:
        return self != Tolerance()

    def for_dtype(self, dtype: DType | None) -> "Tolerance":
        """With rtol and atol filled in. `dtype` is None for integers, which must be equal."""
        if dtype is None:
            return EXACT
        rtol, atol = _DEFAULTS.get(dtype, (0.0, 0.0)) if self.ulps is None else (0.0, 0.0)
        return self._replace(
            rtol=rtol if self.rtol is None else self.rtol,
            atol=atol if self.atol is None else self.atol,
        )

    def for_values(self, dtype: DType, largest: float) -> "Tolerance":
        """With the default atol shrunk, if the largest right magnitude is small but not 0."""
        if self.atol is not None or self.ulps is not None or dtype not in _DEFAULTS or not largest:
            return self
        (rtol, atol), bits = _DEFAULTS[dtype], dtype.bits
        # Devices flush subnormals to zero, though not those of float16.
        least = bits.smallest if dtype == FLOAT16 else 2.0**bits.min_exponent
        shrunk = max(float(f"{largest * max(rtol, _SHARE_OF_LARGEST):.2g}"), least)
        return self._replace(atol=shrunk) if shrunk < atol else self

    def allowed(self, dtype: DType | None) -> Allowed:
        source = "exact" if dtype is None else "flags" if self.given else "default"
        return Allowed(source, dtype, *self.for_dtype(dtype))


EXACT = Tolerance(0.0, 0.0)
