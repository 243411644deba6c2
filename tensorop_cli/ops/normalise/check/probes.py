"""The probes that only a normalisation needs, and the values of its side inputs."""

import math
from functools import partial

import numpy as np

from tensorop_cli.check.probe_values import LONG_ROW, Aim, Elements, SideValues
from tensorop_cli.core.dtypes import FLOAT64, HALVES
from tensorop_cli.tensors.tensor import HostArray

# Its square still fits float16, and each half dtype has a fine grid around it.
_LARGE_MEAN = 200.0

# The weight is nowhere near 0 or 1, and the bias nowhere near 0.
SIDES: dict[str, SideValues] = {
    "dy": lambda position, noise: noise + 0.25,
    "weight": lambda position, noise: np.where(position % 2, 1.6, 0.55) + noise / 10,
    "bias": lambda position, noise: np.where(position % 3, 0.3, -0.4) + noise / 20,
    "residual": lambda position, noise: noise / 4 + 0.125,
    "dsum": lambda position, noise: noise - 0.5,
    "running_mean": lambda position, noise: np.where(position % 2, 0.6, -0.9) + noise / 8,
    # Some are so small that eps shows.
    "running_var": lambda position, noise: np.where(position % 3, 1.5, 1e-4) * (1 + noise / 4),
}


def _tiny(eps: float, at: Elements) -> HostArray:
    return math.sqrt(max(eps, 1e-6)) * at.by_row(1.0, 0.25, 4.0, 0.5, 2.0) * at.noise


def _offset(at: Elements) -> HostArray:
    """Some rows have a wide spread, and their being right shows that nothing overflowed."""
    if at.dtype not in HALVES:
        spread = at.by_row(0.15, 0.4, 0.07, 5.0, 0.1)
        mean = _LARGE_MEAN * (3e4 if at.dtype == FLOAT64 else 1)
        return mean * at.by_row(1.0, -0.9, 0.8, -1.1) + spread * at.noise  # type: ignore[no-any-return]
    # The least spread that the dtype can hold: a few elements are one step from the rest.
    step = 256 * at.dtype.bits.roundoff
    stepped = (at.noise > at.by_row(1.72, 1.6, 1.0, 2.0, 0.0)) | (at.column == 1)
    stepped = stepped + at.by_row(0, 0, 0, 5 / step) * at.noise
    return (_LARGE_MEAN + at.by_row(3, -11, 17, 37, -29, 7, 43) + step * stepped) * at.by_row(1, -1)  # type: ignore[no-any-return]


def eps_aims(eps: float) -> tuple[Aim, ...]:
    return (Aim("tiny", "eps: the variance is near it", partial(_tiny, eps)),)


CANCELLATION_AIMS = (
    Aim("offset", "cancellation: the mean dwarfs the spread", _offset),
    Aim("long-offset", "cancellation, on long rows", _offset, LONG_ROW),
)
