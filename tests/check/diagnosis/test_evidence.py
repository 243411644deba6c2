"""A number fitted to the dump names a cause only where the dump could have failed to fit it."""

import numpy as np
import pytest
from device_kernels import BF16, F32

from tensorop_cli.testing import check, verify


def normal(shape, spread, dtype=F32):
    return np.random.default_rng(0).normal(0, spread, shape).astype(dtype)


def rmsnorm(x, eps=1e-5, power=0.5):
    wide = x.astype(float)
    return (wide / ((wide * wide).mean(-1, keepdims=True) + eps) ** power).astype(x.dtype)


def ids(report):
    return [cause.id for cause in report.causes]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("copies", "width"), [(1, 1), (1, 2), (1, 768), (8, 64)])
def test_one_row_fits_any_eps(dtype, copies, width):
    x = np.tile(normal(width, 1.4, dtype), (copies, 1))
    # A formula with no fitted number, which gives a float32 row exactly, is no chance.
    right = "step-skipped" if dtype == F32 else "unknown"
    assert ids(check("rmsnorm", x, got=rmsnorm(x, power=1))) == [right]
    assert ids(check("rmsnorm", x / 30, got=rmsnorm(x / 30, 4.37e-4))) == ["unknown"]


def test_rows_that_differ_bear_an_eps_out():
    x = normal((4, 64), np.array([[0.01], [0.02], [0.05], [0.1]]))
    (cause,) = check("rmsnorm", x, got=rmsnorm(x, 4.37e-4)).causes
    assert (cause.id, cause.figures["estimate"]) == ("eps-value", pytest.approx(4.37e-4, 1e-3))


def test_one_row_fits_any_padding():
    terms = np.exp((x := normal((1, 768), 1.3, BF16)).astype(float))
    assert ids(check("softmax", x, got=(0.83 * terms / terms.sum()).astype(BF16))) == ["unknown"]


def test_two_probabilities_fit_any_temperature():
    terms = np.exp(1.37 * (x := np.array([[0.3, 1.1]], F32)))
    assert ids(check("softmax", x, got=terms / terms.sum())) == ["unknown"]


def test_verify_blames_no_eps_for_a_missing_root():
    report = verify("rmsnorm", lambda x: rmsnorm(x, power=1), dtypes=["f32"], widths=[64])
    assert ids(report) == ["step-skipped"] and "pass --eps" not in str(report)
