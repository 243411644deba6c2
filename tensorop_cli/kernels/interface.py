"""What every set of kernels offers: the arithmetic on one dense tile.

A normalisation sees a tile as (samples, pixels, groups, channels, plane). One set of statistics
belongs to each (sample, group), called a unit; weight and bias are (groups, channels).

    layernorm, rmsnorm   (rows, 1, 1, width, 1)
    groupnorm, NCHW      (N, 1, G, C/G, H*W)
    groupnorm, NHWC      (N, H*W, G, C/G, 1)

A p-norm sees (before, reduced, after).

Tiles are C-contiguous and never empty. x, dy and the result have the same float dtype, with uint16
standing for bfloat16. All else is float64, and so is all arithmetic.
"""

from typing import Any, NamedTuple, Protocol

from tensorop_cli.core.dtypes import DType

Array = Any
"""A NumPy or CuPy array."""

ORDINARY_EXPONENT = 200
"""Compiled kernels take finite non-zero magnitudes from 2^-200 to 2^200, and never rescale.

Sums of products of three such values stay well inside float64's range. Only float64 data can lie
outside, and such a tile goes to the array kernels.
"""


class Moments(NamedTuple):
    """Of each unit of `x / 2^exponent`. An exponent of None is 0 everywhere.

    The mean is `shift + offset`: one float64 cannot hold a large mean to the precision of a small
    spread. `shift` is the mean rounded, and `m2` the sum of squared distances from the mean.
    """

    elements: int
    shift: Array
    offset: Array
    m2: Array
    exponent: Array | None = None


class Frame(NamedTuple):
    """What standardises each unit: `h = (x / 2^exponent - shift - offset) * gain`."""

    shift: Array
    offset: Array
    gain: Array
    exponent: Array | None = None


class GradientSums(NamedTuple):
    """For each unit, the sums of `g` and `g * h`, where `g = dy * weight / 2^exponent`."""

    elements: int
    g: Array
    gh: Array
    exponent: Array | None = None


class PowerSums(NamedTuple):
    """For each (before, after), `total = sum(abs(x / scale)^p)`. A scale of None is 1.

    For p = 0 the total is the count of non-zeros, and for an infinite p the extreme magnitude.
    Where the scale is 0, infinite or NaN, it is the norm.
    """

    total: Array
    scale: Array | None = None


class Statistics(NamedTuple):
    """Where to put each unit's statistics, if anywhere: float64 for a float64 x, else float32."""

    mean: Array | None = None
    rstd: Array | None = None
    variance: Array | None = None


class AffineGradients(NamedTuple):
    """Where to put this tile's share of the gradients, if anywhere: (groups, channels)."""

    weight: Array | None = None
    bias: Array | None = None


class Normalisation(NamedTuple):
    """RMSNorm is the normalisation that is not centred: its mean, and `mean(g)`, count as 0."""

    eps: float
    centred: bool


class Kernels(Protocol):
    """Per-unit arrays are (samples, groups). Outputs never overlap inputs."""

    name: str

    def takes(self, values: Array) -> bool:
        """Whether these kernels are exact on these float64 values."""

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        """Round any real dtype, once, to a float dtype. Both arrays are dense."""

    def moments(self, x: Array, centred: bool) -> Moments:
        """The mergeable statistics of a tile that holds only a part of each unit."""

    def normalise(
        self,
        how: Normalisation,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: Statistics,
    ) -> None:
        """Write y. Without a frame the tile holds whole units, and `statistics` are written."""

    def gradient_sums(
        self, x: Array, dy: Array, weight: Array | None, frame: Frame, affine: AffineGradients
    ) -> GradientSums:
        """The mergeable sums of a tile that holds only a part of each unit. Writes `affine`."""

    def backward(
        self,
        how: Normalisation,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
    ) -> None:
        """Write dx. Without sums the tile holds whole units, and `affine` is written."""

    def power_sums(self, x: Array, p: float) -> PowerSums:
        """The mergeable state of the p-norm along the middle axis. Here x may be strided."""
