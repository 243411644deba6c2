"""Faults that resemble a known cause, and passes that prove less than they seem to."""

import ml_dtypes
import numpy as np
import pytest

RNG = np.random.default_rng


def checked(cli, op, name, got, *flags, **inputs):
    for key, array in {**inputs, "got": got}.items():
        np.save(key, array)
    refs = {
        k: f"{k}.npy" + "@bf16" * (a.dtype.kind == "V") for k, a in {**inputs, "got": got}.items()
    }
    flags += tuple(f"--{key}={refs[key]}" for key in inputs if key != "x")
    return cli(op, refs["x"], *flags, "--check", f"{name}={refs['got']}", "--json").record


def causes(record):
    (found,) = record["check"].values()
    return found["causes"]


def ids(record):
    return [cause["id"] for cause in causes(record)]


def test_float32_statistics_that_miss_an_element_are_not_called_half_sums(cli):
    x = RNG(0).standard_normal((64, 768), np.float32)
    part = x[:, :-1]
    y = (x - part.mean(1, keepdims=True)) / np.sqrt(part.var(1, keepdims=True) + 1e-5)
    assert ids(checked(cli, "layernorm", "y", y, x=x)) == ["partial-sum"]


@pytest.mark.parametrize("size", [0.002, 0.02])
def test_noise_on_a_statistic_is_unknown(cli, size):
    x = RNG(0).normal(1, 1, (64, 768)).astype(np.float32)
    mean = x.mean(1) + RNG(1).normal(0, size, 64).astype(np.float32)
    assert ids(checked(cli, "layernorm", "mean", mean, x=x)) == ["unknown"]


def test_a_float32_gradient_that_misses_a_row_is_not_called_a_half_sum(cli):
    x, dy = RNG(0).standard_normal((2, 4096, 64), np.float32)
    inputs = {"x": x, "dy": dy, "weight": np.ones(64, np.float32)}
    (cause,) = causes(checked(cli, "layernorm-backward", "dbias", dy[:-1].sum(0), **inputs))
    assert (cause["id"], cause["rows"]) == ("rows-dropped", [4095])


def test_no_eps_on_rows_of_padding(cli):
    x = RNG(0).standard_normal((16, 64), np.float32)
    x[-2:] = 0
    with np.errstate(invalid="ignore"):
        y = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    first = causes(checked(cli, "layernorm", "y", y, x=x))[0]
    assert (first["id"], first["estimate"]) == ("eps-value", 0)


def test_squares_past_float32_are_not_mended_by_float32(cli):
    x = RNG(0).standard_normal((8, 64), np.float32) * np.float32(1e20)
    with np.errstate(over="ignore"):
        y = x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(1e-5))
    assert "largest magnitude" in causes(checked(cli, "rmsnorm", "y", y, x=x))[0]["fix"]


def test_a_variance_is_not_blamed_on_an_error_that_it_does_not_have(cli):
    x = RNG(0).normal(300, 10, (8, 64)).astype(np.float16)
    found = causes(checked(cli, "layernorm", "y", np.full_like(x, np.nan), x=x))
    assert "half-overflow" in [cause["id"] for cause in found]
    assert "one-pass-variance" not in [cause["id"] for cause in found if "e-1" in cause["evidence"]]


@pytest.mark.parametrize(("spread", "warns"), [(0, False), (0.04, True)])
def test_a_half_gradient_that_needs_pytorchs_bound_gets_a_warning(cli, spread, warns):
    x, dy = RNG(0).standard_normal((2, 4096, 64)).astype(ml_dtypes.bfloat16)
    dbias = (dy.astype(np.float64).sum(0) * RNG(1).normal(1, spread, 64)).astype(x.dtype)
    inputs = {"x": x, "dy": dy, "weight": np.ones(64, x.dtype)}
    record = checked(cli, "layernorm-backward", "dbias", dbias, "--like=torch", **inputs)
    assert record["status"] == "ok"
    assert any("sums kept in bfloat16" in text for text in record["warnings"]) == warns
    assert bool(causes(checked(cli, "layernorm-backward", "dbias", dbias, **inputs))) == warns


def test_keys_of_a_container_that_name_no_output_get_a_warning(cli):
    x = RNG(0).standard_normal((4, 8), np.float32)
    np.save("x", x)
    np.savez("got", out=np.zeros_like(x), mean=x.mean(1))
    (warning,) = cli("layernorm", "x.npy", "--check", "got.npz", "--json").record["warnings"]
    assert "out went unchecked" in warning
