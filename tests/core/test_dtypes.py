"""A float dtype's range and conversions follow from its fields, and agree with ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tensorop_cli.core.dtypes import DTYPES

NARROW = [dtype for dtype in DTYPES.values() if dtype.is_float and dtype.itemsize < 4]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return codes, codes.view(dtype.name).astype(np.float64)


@pytest.mark.parametrize("dtype", [*NARROW, DTYPES["float32"], DTYPES["float64"]], ids=str)
def test_the_range(dtype):
    known, bits = ml_dtypes.finfo(dtype.name), dtype.bits
    assert (bits.largest, bits.smallest) == (float(known.max), float(known.smallest_subnormal))
    assert (2 * bits.roundoff, bits.min_exponent) == (float(known.eps), known.minexp)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_widens_to_its_value(dtype):
    codes, values = every_value(dtype)
    np.testing.assert_array_equal(dtype.widened(codes.view(dtype.carrier)), values)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_values_round_once_with_ties_to_even(dtype):
    _, values = every_value(dtype)
    grid = np.unique(values[np.isfinite(values)])
    ties = (grid[:-1] + grid[1:]) / 2
    others = [np.nan, np.inf, -np.inf, -0.0, 1e300, -1e-300, grid[-1] * 1.001, grid[-1] * 1.2]
    given = np.concatenate([grid, ties, others])
    np.testing.assert_array_equal(dtype.rounded(given), given.astype(dtype.name).astype(float))
    # Rounding by way of float32 would take these for ties.
    np.testing.assert_array_equal(dtype.rounded(np.nextafter(ties, np.inf)), grid[1:])
    np.testing.assert_array_equal(dtype.rounded(np.nextafter(ties, -np.inf)), grid[:-1])
