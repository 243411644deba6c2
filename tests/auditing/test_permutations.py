"""`compare` on weights whose rows a converter has reordered."""

import numpy as np

from tensorop_cli.testing import compare

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((64, 48), np.float32)


def test_a_permutation_is_pointed_out_and_is_still_a_mismatch():
    interleaved = WEIGHT.reshape(4, 2, 8, 48).swapaxes(1, 2).reshape(64, 48)
    report = compare(interleaved.astype(np.float16), WEIGHT)
    assert not report.match
    assert "rows with the halves interleaved, in each head of 16" in str(report)
    assert "columns in another order" in str(compare(WEIGHT[:, RANDOM.permutation(48)], WEIGHT))


def test_other_values_are_no_permutation():
    for got in (RANDOM.standard_normal((64, 48), np.float32), WEIGHT * 2, -WEIGHT):
        assert compare(got, WEIGHT).record["tensors"][0]["permutation"] is None
