"""`inspect --risk`: what it foretells is what half-precision arithmetic then does."""

import numpy as np
import pytest
from device_kernels import BF16, F16, F32
from trials import SAMPLES


def risks(cli, x, dtype, *flags):
    np.save("x.npy", x)
    (tensor,) = cli("inspect", "x.npy", "--risk", dtype, *flags, "--json").record["tensors"]
    assert tensor["risk"]["at_risk"] == bool(tensor["risk"]["risks"])
    return {risk["id"]: (risk["rows"], risk["row"]) for risk in tensor["risk"]["risks"]}


def test_only_block_3_of_the_sample_overflows(cli):
    report = cli("inspect", SAMPLES / "distilgpt2.h5", "--risk", "f16").stdout
    assert "1 of 6 tensors at risk" in report
    assert "block3/x\n  square-overflow  1 of 32 rows: row [0,0] holds 1695" in report
    assert "0 of 6" in cli("inspect", SAMPLES / "distilgpt2.h5", "--risk", "bf16").stdout


@pytest.mark.parametrize("memory", ["16KiB", "1GiB"])
def test_each_overflow_is_foretold(cli, memory):
    x = np.random.default_rng(0).normal(size=(2, 3, 512)).astype(F32)
    x[0, 1, 5], x[0, 2, 9], x[1, 0, 0], x[1, 2, 3] = 7e4, -300, 250, np.nan
    x[1, 1] *= 20
    with np.errstate(over="ignore"):
        values = x.astype(F16)
        stages = (values, values * values, (values * values).sum(axis=-1, keepdims=True))
    assert [np.isinf(each).any(axis=-1).sum() for each in stages] == [1, 2, 3]
    assert risks(cli, x, "f16", "--memory", memory) == {
        "value-overflow": (1, [0, 1]),
        "square-overflow": (1, [0, 2]),
        "sum-overflow": (1, [1, 1]),
    }
    assert risks(cli, x, "bf16") == {}


@pytest.mark.parametrize(("dtype", "means"), [(F16, (1, 60, 8000)), (BF16, (1, 20, 1000))], ids=str)
def test_a_lost_variance_is_foretold(cli, dtype, means):
    x = (np.random.default_rng(0).normal(size=(3, 64)) + np.array(means)[:, None]) / 1000
    narrow = x.astype(dtype).astype(float)
    assert list(np.abs(narrow - x).max(axis=1) > x.std(axis=1) / 10) == [False, False, True]
    found = risks(cli, np.vstack([x, np.full(64, 3.0)]), dtype.name)
    assert found == {"variance-lost": (1, [2]), "variance-cancels": (1, [1])}


def test_integers_and_empty_tensors_have_no_risk(cli):
    assert risks(cli, np.array([10**6]), "f16") == risks(cli, np.zeros((0, 3)), "f16") == {}
    assert cli("inspect", "x.npy", "--risk", "f32").code == 2
