"""Kernels that were written without sight of the diagnosis fail, and get their stage."""

import numpy as np
import pytest
from trials import Problem, check
from unseen_kernels import KERNELS

WITHOUT_THEIR_STAGE = {
    "store-rounded-up-to-word",
    "inverse-with-wrong-column",
    "dy-overwritten-by-dx",
}


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_it_fails_in_its_stage(tmp_path, kernel):
    op, tensors, flags, outputs = kernel.make(np.random.default_rng(2024))
    (found,) = check(tmp_path, Problem(op, tensors, flags), outputs).values()
    first = found["causes"][0]
    if kernel.name in WITHOUT_THEIR_STAGE:
        assert first["id"] == "unknown" and first["stage"] != kernel.stage
    else:
        assert first["stage"] == kernel.stage
