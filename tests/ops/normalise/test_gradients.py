"""Each backward op is the derivative of its forward op."""

import numpy as np
import pytest
from op_support import KERNELS, call, normal, outputs_of

STEP = 1e-5
SETUPS = [
    ("layernorm", (3, 7), (7,), {}),
    ("layernorm", (2, 3, 4), (3, 4), {"axis": 1, "eps": 0.5}),
    ("rmsnorm", (3, 7), (7,), {}),
    ("rmsnorm", (2, 3, 4), (3, 4), {"axis": 1, "eps": 0.5}),
    ("groupnorm", (2, 6, 3), (6,), {"groups": 2}),
    ("groupnorm", (2, 3, 6), (6,), {"groups": 3, "format": "nhwc", "eps": 0.5}),
    # A weight that is shared more widely gets the sum of its uses.
    ("layernorm", (2, 3, 4), (3, 1), {"axis": 1, "like": "onnx"}),
    ("layernorm", (2, 3, 4), (4,), {"axis": 1, "like": "onnx"}),
    ("rmsnorm", (2, 3, 4), (), {"like": "onnx"}),
    ("groupnorm", (2, 6, 3), (2,), {"groups": 2, "like": "onnx"}),
    ("groupnorm", (2, 6, 3), (6,), {"groups": 2, "like": "megengine"}),
    ("layernorm", (2, 3, 4), (2, 6), {"axis": 1, "like": "ascend"}),
]


def central_differences(loss, inputs, name):
    slopes = np.empty_like(inputs[name])
    for index in np.ndindex(slopes.shape):
        nudge = np.zeros_like(slopes)
        nudge[index] = STEP
        above, below = (loss(**inputs | {name: inputs[name] + s * nudge}) for s in (1, -1))
        slopes[index] = (above - below) / (2 * STEP)
    return slopes


@pytest.mark.parametrize(("op", "shape", "weight_shape", "flags"), SETUPS, ids=str)
def test_gradients_match_finite_differences(op, shape, weight_shape, flags):
    x, dy = (normal(*shape, dtype=np.float64, seed=seed) for seed in (0, 1))
    weight, bias = (normal(*weight_shape, dtype=np.float64, seed=seed) for seed in (2, 3))
    inputs = {"x": x, "weight": weight} | ({} if op == "rmsnorm" else {"bias": bias})

    def loss(**inputs):
        return (call(op, **inputs, **flags).y * dy).sum()

    slopes = {f"d{name}": central_differences(loss, inputs, name) for name in inputs}
    saved = outputs_of(call(op, **inputs, **flags))
    del saved["y"]
    for kernel in KERNELS:
        # Statistics that a convention rounds to float32 would blur the comparison.
        for statistics in ({}, saved) if saved["rstd"].dtype == np.float64 else ({},):
            keywords = {"dy": dy, "weight": weight, "kernel": kernel, **statistics, **flags}
            gradients = outputs_of(call(f"{op}_backward", x, **keywords))
            assert list(gradients) == list(slopes)
            for name, gradient in gradients.items():
                # Rounding a loss of about 50 by 1e-16, over a step of 1e-5, leaves about 1e-9.
                np.testing.assert_allclose(gradient, slopes[name], rtol=0, atol=2e-8, err_msg=name)
