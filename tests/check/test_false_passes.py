"""Plainly wrong results fail, however wide the bound or coarse the dtype, and sound ones pass."""

import device_kernels as device
import ml_dtypes
import numpy as np
import pytest
import softmax_kernels
from device_kernels import BF16, F16, F32, F64, Kernel

from tensorop_cli.core.errors import InputError
from tensorop_cli.testing import check, compare

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)


def normal(shape, mean=0, spread=1, dtype=F32, seed=0):
    return np.random.default_rng(seed).normal(mean, spread, shape).astype(dtype)


def inputs_of(op, x):
    inputs = {"x": x, "weight": normal(x.shape[-1], 1, 0.2, x.dtype, 1)}
    return inputs | ({"dy": normal(x.shape, 0, 1, x.dtype, 2)} if "backward" in op else {})


def exact(op, inputs):
    return device.run(Kernel(), op, {name: a.astype(F64) for name, a in inputs.items()}, {})


@pytest.mark.parametrize("output", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("op", ["layernorm", "rmsnorm-backward"])
def test_a_float8_output_is_rounded_once_and_unbiased(op, dtype, output):
    inputs = inputs_of(op, normal((32, 256), 0.3, 1, dtype))
    right = next(iter(exact(op, inputs).values()))
    sound = next(iter(device.run(Kernel(form="cast early"), op, inputs, {}).values()))
    assert check(op, got=right.astype(output), **inputs)
    assert check(op, got=sound.astype(F32).astype(output), **inputs)
    for factor in (0.98, 1.1):
        assert not check(op, got=(right * factor).astype(output), **inputs)


def test_a_float8_mismatch_gets_its_cause():
    inputs = inputs_of("rmsnorm", normal((16, 128)))
    got = exact("rmsnorm", {"x": inputs["x"]})["y"].astype(E4M3)
    assert check("rmsnorm", got=got, **inputs).causes[0].id == "weight-ignored"


def test_a_truncated_float8_output_fails():
    x = normal((16, 256), dtype=F16)
    halves = exact("rmsnorm", {"x": x})["y"].astype(F16)
    assert not check("rmsnorm", x, got=(halves.view(np.uint16) >> 8).astype(np.uint8).view(E5M2))


def test_float8_may_saturate_or_overflow_but_not_flush():
    x, weight = normal((8, 64)), np.geomspace(4e-3, 900, 64).astype(F32)
    right = exact("rmsnorm", {"x": x, "weight": weight})["y"]
    for got, passes in (
        (right, True),
        (right.clip(-448, 448), True),
        (right.clip(-240, 240), False),
        (np.where(abs(right) < 2.0**-6, 0, right), False),
    ):
        assert check("rmsnorm", x, weight=weight, got=got.astype(E4M3)).match == passes


def test_a_float8_output_of_half_inputs_that_were_widened():
    inputs = inputs_of("rmsnorm", normal((16, 256), dtype=BF16))
    got = device.run(Kernel(form="cast early"), "rmsnorm", inputs, {})["y"].astype(F32)
    assert check("rmsnorm", got=got.astype(E4M3), **{n: a.astype(F32) for n, a in inputs.items()})


def test_float8_values_that_are_only_moved_or_compared():
    x = normal((8, 64))
    assert check("permute", x, dims=(1, 0), got=x.T.astype(E5M2))
    assert not check("permute", x, dims=(1, 0), got=(1.02 * x.T).astype(E5M2))
    assert not compare((1.02 * x).astype(E5M2), x.astype(E5M2))
    assert compare(x.astype(E5M2), x, ulps=0.5)


@pytest.mark.parametrize("mean", [3e5, 3e6])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("layernorm", "y"),
        ("layernorm", "rstd"),
        ("layernorm-backward", "dx"),
        ("layernorm-backward", "dweight"),
    ],
)
def test_a_huge_mean_excuses_only_what_a_wrong_mean_does(op, name, mean):
    inputs = inputs_of(op, normal((8, 768), mean, 2))
    right = exact(op, inputs)[name].astype(F32)
    for add in (device.left_to_right, device.by_a_warp):
        sound = device.run(Kernel(add, "scale and shift"), op, inputs, {})[name]
        assert check(op, got={name: sound}, **inputs)
    assert check(op, got={name: right}, **inputs)
    for wrong in (0 * right, 0 * right + 1, right * (1.2 if mean < 1e6 else 2)):
        assert not check(op, got={name: wrong}, **inputs)


def test_one_zeroed_row_among_many_with_a_huge_mean():
    x = normal((300, 768), 3e5)
    got = exact("layernorm", {"x": x})["y"].astype(F32)
    got[123] = 0
    assert check("layernorm", x, got=got).record["check"]["y"]["mismatched_rows"] == 1


@pytest.mark.parametrize("output", [BF16, F16, E4M3], ids=str)
def test_an_input_that_rounding_would_destroy_is_no_excuse(output):
    x = normal((4, 64), 3e5)
    for filler in (0, np.nan):
        assert not check("layernorm", x, got=np.full(x.shape, filler, output))


@pytest.mark.parametrize(("dtype", "mean", "factor"), [(F32, 3e5, 0), (BF16, 0, 1.01)])
def test_layout_steps_at_the_end_of_a_chain_hide_nothing(cli, dtype, mean, factor):
    x = normal((16, 768), mean, 1, dtype)
    np.save("x", x)
    suffix = "@bf16" * (dtype == BF16)
    for each, code in ((1, 0), (factor, 1)):
        np.save("y", (each * exact("layernorm", {"x": x})["y"].T).astype(dtype))
        steps = "layernorm", "permute --dims 1,0"
        assert cli("chain", f"x.npy{suffix}", *steps, "--check", f"y.npy{suffix}").code == code


@pytest.mark.parametrize("log", [False, True])
def test_probabilities_sum_to_one_however_large_the_logits(log):
    x, op = normal((8, 128), 200, 4, BF16), "logsoftmax" if log else "softmax"
    for kernel in softmax_kernels.SOUND:
        assert check(op, x, scale=0.7, got=kernel(x, log, 0.7))
    right = softmax_kernels.three_passes(x.astype(F32), log, 0.7)
    for wrong in (0 * right, 1.3 * right):
        assert not check(op, x, scale=0.7, got=wrong.astype(BF16))


def test_a_softmax_gradient_whose_dy_has_a_huge_mean():
    y, dy = softmax_kernels.three_passes(normal((8, 256))), normal((8, 256), 1e6, seed=1)
    assert check("softmax-backward", y, dy=dy, got=softmax_kernels.gradient(y, dy))
    assert not check("softmax-backward", y, dy=dy, got=0 * y)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("rows", "spread", "scale"), [(1, 1, 0.3), (1, 10, 0.7), (2, 3, 1.7)])
def test_a_bfloat16_softmax_that_is_one_percent_off(log, rows, spread, scale):
    x, op = normal((rows, 128), 0, spread, BF16), "logsoftmax" if log else "softmax"
    for kernel in softmax_kernels.SOUND:
        assert check(op, x, scale=scale, got=kernel(x, log, scale))
    scaled = x.astype(F32) * F32.type(scale)
    for logits in (scaled, scaled.astype(BF16).astype(F32)):
        got = 1.01 * softmax_kernels.three_passes(logits, log)
        assert not check(op, x, scale=scale, got=got.astype(BF16))


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_the_default_atol_shrinks_with_small_values(dtype):
    want = normal(500, 0, 1e-8 if dtype == F64 else 1e-6, F64)
    assert compare(want.astype(dtype), want)
    assert compare(np.zeros(500, dtype), want, atol=1e-5)
    for wrong in (0 * want, 1.1 * want):
        assert not compare(wrong.astype(dtype), want)
        assert not compare(wrong.astype(dtype), want, rtol=1e-3)


def test_the_default_atol_goes_by_the_whole_tensor():
    want = normal(200_000, 0, 1e-6)
    want[0] = -np.inf
    got = np.where(np.isinf(want), want, 0)
    assert "values this small" in str(compare(got, want)) and not compare(got, want)
    got[-1] = want[-1] = 1
    assert compare(got, want)
    assert compare(normal(8, 0, 1e-7), np.zeros(8, F32))


def test_an_rtol_alone_passes_no_zeros_in_a_check():
    x, weight = normal((4, 64)), np.full(64, 1e-6, F32)
    right = exact("rmsnorm", {"x": x, "weight": weight})["y"].astype(F32)
    assert check("rmsnorm", x, weight=weight, got=right, rtol=1e-3)
    assert not check("rmsnorm", x, weight=weight, got=0 * x, rtol=1e-3)


def test_no_values_is_no_pass(cli):
    empty = np.zeros((0, 8), F32)
    with pytest.raises(InputError, match="nothing to check"):
        check("softmax", empty, got=empty)
    with pytest.raises(InputError, match="nothing to compare"):
        compare(empty, empty)
    assert not compare(empty, empty.T) and not check("softmax", empty, got=empty.T)
    np.savez("hollow", a=empty, b=empty)
    np.savez("mixed", a=empty, b=np.ones(3))
    assert cli("compare", "hollow.npz", "hollow.npz").code == 2
    result = cli("compare", "mixed.npz", "mixed.npz", "--json")
    assert result.code == 0 and "shapes were compared: a" in result.record["warnings"][0]


def test_sums_over_no_rows_are_still_checked():
    empty, ones = np.zeros((0, 8), F32), np.ones(8, F32)
    inputs = {"x": empty, "dy": empty, "weight": ones}
    assert "dx is empty" in str(check("rmsnorm-backward", got=(empty, 0 * ones), **inputs))
    assert not check("rmsnorm-backward", got=(empty, ones), **inputs)
