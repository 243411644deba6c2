"""What each kernel of the normalisations offers: the arithmetic on one dense tile.

A normalisation sees a tile as (samples, pixels, groups, channels, plane). One set of statistics
belongs to each (sample, group), called a unit; weight and bias are (groups, channels).

    layernorm, rmsnorm   (rows, 1, 1, width, 1)
    groupnorm, NCHW      (N, 1, G, C/G, H*W)
    groupnorm, NHWC      (N, H*W, G, C/G, 1)
    batchnorm, NCHW      (1, N, C, 1, H*W)
    batchnorm, NHWC      (1, N*H*W, C, 1, 1)

Tiles are C-contiguous and never empty. x, dy and the result have the same float dtype.
All else is float64, and so is all arithmetic.
"""

from typing import NamedTuple, Protocol

from tensorop_cli.core.arrays import Array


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


class StatisticsOut(NamedTuple):
    """Where to put each unit's statistics, if anywhere: float64 for a float64 x, else float32."""

    mean: Array | None = None
    rstd: Array | None = None
    variance: Array | None = None


class AffineGradients(NamedTuple):
    """Where to put this tile's share of the gradients, if anywhere: (groups, channels)."""

    weight: Array | None = None
    bias: Array | None = None


class SkipTiles(NamedTuple):
    """The tiles of a skip connection, which only layernorm and rmsnorm have. Each is like x."""

    residual: Array | None = None
    """What is normalised is `x + residual`, not rounded."""
    sum: Array | None = None
    """Where to put that sum."""
    dsum: Array | None = None
    """Added to dx before it is rounded."""


NO_SKIP = SkipTiles()


class RowFormula(NamedTuple):
    """RMSNorm is the normalisation that is not centred: its mean, and `mean(g)`, count as 0."""

    eps: float
    centred: bool


class NormaliseKernel(Protocol):
    """Per-unit arrays are (samples, groups). Outputs never overlap inputs."""

    rescales: bool
    """Whether it is given float64 values of any size."""

    def moments(self, x: Array, centred: bool, skip: SkipTiles = NO_SKIP) -> Moments:
        """The mergeable statistics of a tile that holds only a part of each unit."""

    def normalise(
        self,
        how: RowFormula,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        frame: Frame | None,
        y: Array,
        statistics: StatisticsOut,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        """Write y. Without a frame the tile holds whole units, and `statistics` are written."""

    def gradient_sums(
        self,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> GradientSums:
        """The mergeable sums of a tile that holds only a part of each unit. Writes `affine`."""

    def backward(
        self,
        how: RowFormula,
        x: Array,
        dy: Array,
        weight: Array | None,
        frame: Frame | None,
        sums: GradientSums | None,
        dx: Array,
        affine: AffineGradients,
        skip: SkipTiles = NO_SKIP,
    ) -> None:
        """Write dx. Without sums the tile holds whole units, and `affine` is written."""


def unit_size(x: Array) -> int:
    return int(x.shape[1] * x.shape[3] * x.shape[4])


def frame_arrays(frame: Frame | None) -> dict[str, Array]:
    if frame is None:
        return {}
    return {"shift": frame.shift, "offset": frame.offset, "gain": frame.gain}
