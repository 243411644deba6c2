"""Formulas run on CuPy's arrays as they do on NumPy's."""

import numpy as np
import pytest

from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.jobs.selftest import SAMPLE_CALLS

CALLS = [call for call in SAMPLE_CALLS if call.op.formula and call.dtype.short == "f64"]


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_the_results_are_those_of_the_host(cupy, call):
    host, gpu = (
        run_op(call.job(Settings.read({"backend": backend, "memory": "128KiB"}))).found.outcome
        for backend in ("numpy", "cupy")
    )
    assert gpu.seconds["transfer"] and gpu.seconds["compute"]
    for name, tensor in host.tensors.items():
        np.testing.assert_allclose(gpu.tensors[name].load(), tensor.load(), 1e-12, 1e-12)
