"""A formula on lazy arrays gives what NumPy gives."""

import numpy as np
import pytest
from op_support import normal

from tensorop_cli.check.lazy import Lazy, Recorder, computed, rounded
from tensorop_cli.check.sums import RowSum
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT32
from tensorop_cli.native.cpu.library import runnable


def formulas(x, weight):
    high = x.max(axis=1, keepdims=True)
    apart = x - high
    total = np.square(apart).sum(axis=1, keepdims=True)
    mixed = np.maximum(-apart, weight) / np.hypot(total * 1e200, high) + np.sqrt(np.abs(x)) * weight
    mixed += np.minimum(2 - x, np.ldexp(x, 3))
    left_to_numpy = np.where(x > 0, np.exp(apart), x[:, :1]) * x
    low = x.min(axis=1, keepdims=True)
    return high, total, low, mixed, left_to_numpy, rounded(x / 3, BFLOAT16)


@pytest.mark.parametrize("build", runnable())
@pytest.mark.parametrize(
    "shape", [(9001, 1), (9001, 3), (300, 32), (300, 33), (11, 769), (1, 9001)]
)
def test_formulas(build, shape):
    x, weight = normal(*shape), normal(1, shape[1], dtype=float)
    if len(x) > 1:
        x[[1, 3, 5, -1], [0, -1, -1, 0]] = np.nan, np.nan, np.inf, -np.inf
    lazy = Recorder(build).array(x, FLOAT32)
    assert isinstance(lazy, Lazy)
    with np.errstate(all="ignore"):
        wanted = formulas(x.astype(float), weight)
        for got, want in zip(computed(*formulas(lazy, weight)), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-14)
        drifts = [RowSum(each, FLOAT32).drift for each in (lazy, x.astype(float))]
    np.testing.assert_allclose(*drifts, rtol=0, atol=1e-11)
