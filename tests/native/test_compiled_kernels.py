"""What only the compiled kernels do: exist, estimate half precision, and store past the cache."""

import platform

import ml_dtypes
import numpy as np
import oracle
import pytest
from accuracy_cases import BACKWARD, FORWARD, Case
from op_support import bits, call, outputs_of

from tensorop_cli.native.cpu import library

SHAPE = (4, 96, 160)
GEOMETRIES = {
    "layernorm": {},
    "groupnorm nchw": {"groups": 8, "format": "nchw"},
    "groupnorm nhwc": {"groups": 8, "format": "nhwc"},
}


def test_the_compiled_core_was_built():
    assert library.why_not("portable") is None
    if platform.machine() == "x86_64":
        reasons = {library.why_not(build) for build in library.BUILDS}
        assert reasons <= {None, "this CPU lacks its instructions"}


def test_the_default_is_the_fastest_build(cli):
    np.save("x.npy", np.ones((2, 3), np.float32))
    assert cli("layernorm", "x.npy", "--json").record["kernel"] == library.runnable()[0]


def few_values(dtype, geometry):
    """Every unit holds the same two values, so one bias can cancel half of all results."""
    signs = np.resize([1.0, -1.0], SHAPE)
    channels = SHAPE[1] if geometry.get("format") == "nchw" else SHAPE[2]
    return (0.37 + 1.91 * signs).astype(dtype), channels


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_bias_that_cancels_the_result_to_any_depth(name, dtype, kernel):
    op, geometry = name.split()[0], GEOMETRIES[name]
    x, channels = few_values(dtype, geometry)
    rng = np.random.default_rng(1)
    weight = rng.uniform(500, 1000, channels)
    h = oracle.expect(op, x, **geometry)["y"].value.astype(np.float64)
    first = h[0, :, 0] if channels == SHAPE[1] else h[0, 0]
    bias = -first * weight * (1 + 2.0 ** -rng.uniform(1, 22, channels))
    y = call(op, x, weight=weight, bias=bias, **geometry, kernel=kernel).y
    # No allowance near zero: each element is held to its own ULP.
    want = oracle.expect(op, x, weight=weight, bias=bias, **geometry)["y"]
    oracle.assert_accurate(y, want._replace(rms=0))


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_gradient_whose_terms_cancel(name, dtype, kernel):
    """Where dy is nearly a multiple of x, little of dx is left."""
    op, geometry = f"{name.split()[0]}_backward", GEOMETRIES[name]
    x = np.random.default_rng(2).normal(3, 1, SHAPE).astype(dtype)
    dy = (x.astype(np.float64) * 300).astype(dtype)
    weight = np.ones(few_values(dtype, geometry)[1], dtype)
    dx = call(op, x, dy=dy, weight=weight, **geometry, kernel=kernel).dx
    want = oracle.expect(op, x, dy=dy, weight=weight, **geometry)["dx"]
    oracle.assert_accurate(dx, want._replace(rms=want.rms / 1024))


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("op", FORWARD + BACKWARD)
def test_storing_past_the_cache(monkeypatch, op, dtype, kernel):
    cases = [Case("far", op, dtype, (5, width), {}) for width in (64, 301)]
    if "groupnorm" in op:
        cases = [Case("far", op, dtype, (2, 4, 301), {"groups": 2})]
        cases += [Case("far", op, dtype, (2, 302, 3), {"groups": 2, "format": "nhwc"})]
    for case in cases:
        x, keywords = case.arguments()
        with monkeypatch.context() as patch:
            patch.setattr("tensorop_cli.engine.passes._FAR_OUTPUT_BYTES", 0)
            far = call(op, x, **keywords, kernel=kernel)
        oracle.check(op, x, keywords, far)
        # A half-precision vector is estimated as a whole, and streaming moves the vectors.
        if dtype in ("f32", "f64"):
            near = outputs_of(call(op, x, **keywords, kernel=kernel))
            assert [*map(bits, near.values())] == [*map(bits, outputs_of(far).values())]


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
@pytest.mark.parametrize("top", [3.0, 0.0, -0.0, -2.5])
def test_softmax_of_every_half_below_a_maximum_in_any_place(top, dtype, kernel):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        x = np.resize(every[every.astype(np.float32) <= top], (700, 77))
    x[np.arange(700), np.arange(700) % 77] = top
    terms = np.exp(x.astype(np.float64) - top)
    want = terms / terms.sum(axis=1, keepdims=True)
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(want, float(info.smallest_normal)))
    errors = abs(call("softmax", x, kernel=kernel).astype(np.float64) - want)
    assert (errors / np.ldexp(float(info.eps), exponent - 1)).max() < 0.55
