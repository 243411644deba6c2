"""`check`, `assert_correct` and `compare`, and the test file in samples/."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorop_cli import InputError
from tensorop_cli.testing import assert_correct, check, compare

RNG = np.random.default_rng(0)
X, WEIGHT = (RNG.normal(size=shape).astype(np.float32) for shape in ((8, 96), 96))
RSTD = 1 / np.sqrt((X * X).mean(-1) + np.float32(1e-6))
Y, GEMMA_Y = (X * RSTD[:, None] * weight for weight in (WEIGHT, 1 + WEIGHT))


def rmsnorm_check(got, x=X, **more):
    return check("rmsnorm", x, weight=WEIGHT, eps=1e-6, got=got, **more)


@pytest.mark.parametrize(("y", "causes"), [(Y, []), (GEMMA_Y, ["one-plus-weight"])])
def test_the_verdict_and_report_are_the_commands(cli, y, causes):
    np.savez("t.npz", x=X, weight=WEIGHT, y=y)
    command = "rmsnorm", "t.npz:x", "--weight", "t.npz:weight", "--eps", 1e-6, "--check", "t.npz:y"
    report, record = rmsnorm_check(y), cli(*command, "--json").record
    assert report.match == bool(report) == (not causes)
    assert [each.id for each in report.causes] == causes
    record["check"]["y"]["got"]["ref"] = "y"
    assert report.record.keys() == record.keys()
    assert all(report.record[key] == record[key] for key in ("status", "params", "check"))
    assert str(report).split("\n\n")[-1] == cli(*command).stdout.split("\n\n")[-1].rstrip()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_quick_verdict_is_the_records_on_both_sides_of_the_bound(dtype):
    x, weight = X.astype(dtype), WEIGHT.astype(dtype)
    wide = x.astype(float)
    y = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight
    for where in (np.s_[:], np.s_[3, 5]):
        matches = []
        for steps in np.geomspace(0.1, 100, 25):
            got = y.copy()
            got[where] *= 1 + steps * float(np.finfo(dtype).eps)
            report = check("rmsnorm", x, weight=weight, eps=1e-6, got=got.astype(dtype))
            assert report.match == report.record["check"]["y"]["match"]
            matches.append(report.match)
        assert matches[0] and not matches[-1]


def test_the_causes_are_those_of_the_first_wrong_output():
    for got in ((Y, RSTD**-2 - 1e-6), {"rstd": RSTD**-2 - 1e-6, "y": Y}):
        report = rmsnorm_check(got)
        assert report.record["check"]["y"]["match"]
        assert report.causes[0].id == "rstd-is-variance"


def test_a_report_is_of_the_arrays_as_they_were():
    x, y = X.copy(), Y.copy()
    report = rmsnorm_check(y, x)
    x[...] = y[...] = 7
    assert report.record["check"] == rmsnorm_check(Y).record["check"]
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_tolerance_replaces_the_bound():
    assert not rmsnorm_check(Y * 1.001)
    assert rmsnorm_check(Y * 1.001, rtol=2e-3)


def test_an_assertion_holds_the_report():
    assert_correct("rmsnorm", X, weight=WEIGHT, eps=1e-6, got=Y)
    with pytest.raises(AssertionError, match="one-plus-weight") as raised:
        assert_correct("rmsnorm", X, weight=WEIGHT, eps=1e-6, got=GEMMA_Y)
    assert raised.value.report.causes[0].id == "one-plus-weight"
    shown = raised.traceback.filter(raised)
    assert [str(entry.path) for entry in shown] == [__file__]


@pytest.mark.parametrize(
    ("got", "message"),
    [
        (None, "holds no array"),
        ({}, "holds no array"),
        ({"y": Y, "dweight": WEIGHT}, "has 'dweight'"),
        ((Y, RSTD, RSTD, RSTD), "tuple of 4 items"),
        ("y.npy", "has dtype"),
    ],
)
def test_nothing_in_got_goes_unchecked(got, message):
    with pytest.raises(InputError, match=message):
        rmsnorm_check(got)


def test_mistakes_in_the_call_are_errors_and_not_mismatches():
    with pytest.raises(TypeError, match="Did you mean 'weight'"):
        check("rmsnorm", X, weigth=WEIGHT, got=Y)
    with pytest.raises(InputError, match="'rms' is not an op"):
        check("rms", X, got=Y)
    with pytest.raises(InputError, match=r"^rtol: "):
        rmsnorm_check(Y, rtol=-1)


def test_a_wrong_shape_is_a_mismatch():
    assert "has shape (96, 8)" in str(rmsnorm_check(Y.T))


def test_torch_gradients_in_bfloat16():
    torch = pytest.importorskip("torch")
    x, weight = (torch.from_numpy(each).bfloat16().requires_grad_() for each in (X, WEIGHT))
    dy = torch.from_numpy(Y).bfloat16().T.contiguous().T
    torch.nn.functional.rms_norm(x, (96,), weight, 1e-6).backward(dy)
    keywords = {"dy": dy, "weight": weight, "eps": 1e-6}
    report = check("rmsnorm_backward", x, **keywords, got={"dx": x.grad, "dweight": weight.grad})
    assert report.match and report.record["inputs"]["dy"]["strides"] == [1, 8]
    assert not check("rmsnorm-backward", x, **keywords, got=-x.grad)


def test_compare_takes_arrays_of_two_frameworks():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    got, want = torch.from_numpy(X * 1.0005), jnp.asarray(X)
    assert compare(got, want, rtol=1e-3).match
    report = compare(got, want)
    assert (report.match, report.causes, report.record["status"]) == (False, [], "mismatch")
    assert str(report).startswith("MISMATCH")


def test_the_sample_passes(tmp_path):
    pytest.importorskip("torch")
    sample = Path(__file__).parents[2] / "samples" / "test_my_kernel.py"
    (tmp_path / sample.name).write_text(sample.read_text())
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "5 passed" in done.stdout, done.stdout
