"""Gemma's 1 + weight is named against a reference, whichever side has it."""

import numpy as np
import pytest

from tensorop_cli.testing import check


def normalised(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def plain(x, weight):
    return normalised(x) * weight


def offset(x, weight):
    return normalised(x) * (1 + weight)


@pytest.mark.parametrize(
    ("reference", "kernel", "cause"),
    [(plain, offset, "one-plus-weight"), (offset, plain, "step-skipped")],
)
def test_it_is_named(reference, kernel, cause):
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=shape).astype(np.float32) for shape in ((16, 64), 64))
    report = check(reference, x, weight, got=kernel(x, weight))
    assert [each.id for each in report.causes] == [cause]
