"""Faults that no op lists are found by changing one step of its formula."""

import json
from pathlib import Path

import numpy as np
import pytest
from device_kernels import BF16, F16, F32
from trials import run_command

from tensorop_cli.testing import check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = Path(__file__).parents[2] / "cases"
REPORTS = json.loads((CASES / "reports.json").read_text())
RNG, EPS = np.random.default_rng(5), np.float32(1e-5)
X, DY = (RNG.normal(0.5, 1, (2, 32, 32)) * RNG.uniform(0.5, 3, (2, 32, 1))).astype(F32)
WEIGHT, BIAS = RNG.normal(1, 0.3, (2, 32)).astype(F32)


def mean(values):
    return values.mean(-1, keepdims=True)


def rstd(x):
    return 1 / np.sqrt(mean(x * x) + EPS)


def h(x):
    return (x - mean(x)) * rstd(x - mean(x))


def exponentials(x):
    return np.exp(x - x.max(-1, keepdims=True))


def softmax(x):
    return exponentials(x) / exponentials(x).sum(-1, keepdims=True)


def ids(report):
    return [cause.id for cause in report.causes]


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["name"])
def test_a_fault_rebuilt_from_a_public_report(monkeypatch, report):
    monkeypatch.chdir(CASES)
    (found,) = run_command(*report["command"])["check"].values()
    (cause,) = found["causes"]
    assert cause["id"] in report["ids"] and cause["stage"] != "coverage"


FAULTS = {
    "softmax twice": ("softmax", "applied-twice", lambda x: softmax(softmax(x))),
    "no root": ("rmsnorm", "step-skipped", lambda x: x * rstd(x) ** 2),
    "no reciprocal": ("rmsnorm", "step-skipped wrong-function", lambda x: x / rstd(x)),
    "no square": ("rmsnorm", "step-skipped", lambda x: x / np.sqrt(mean(x) + EPS)),
    "no normalising": ("layernorm", "step-skipped", lambda x: x - mean(x)),
    "the mean added": (
        "layernorm",
        "wrong-function",
        lambda x: (x + mean(x)) * rstd(x + mean(x)),
    ),
    "the mean taken off last": (
        "layernorm",
        "steps-reordered",
        lambda x: x * rstd(x - mean(x)) - mean(x),
    ),
    "variances along columns": ("rmsnorm", "wrong-axis", lambda x: x * rstd(x).T),
    "means along columns": (
        "layernorm",
        "wrong-axis",
        lambda x: (x - mean(x).T) * rstd(x - mean(x).T),
    ),
    "the mean of each column": (
        "layernorm",
        "wrong-axis",
        lambda x: (x - x.mean(0)) * rstd(x - x.mean(0)),
    ),
    "sums along columns": (
        "softmax",
        "wrong-axis",
        lambda x: exponentials(x) / exponentials(x).sum(-1),
    ),
    "sums of each column": (
        "softmax",
        "wrong-axis",
        lambda x: exponentials(x) / exponentials(x).sum(0),
    ),
    "no division": ("softmax", "step-skipped", exponentials),
    "the maximum in the sum only": (
        "softmax",
        "step-skipped",
        lambda x: np.exp(x) / exponentials(x).sum(-1, keepdims=True),
    ),
    "log2": (
        "logsoftmax",
        "wrong-function",
        lambda x: np.log(exponentials(x)) - np.log2(exponentials(x).sum(-1, keepdims=True)),
    ),
    "no logarithm of the sum": (
        "logsoftmax",
        "step-skipped",
        lambda x: np.log(exponentials(x)) - exponentials(x).sum(-1, keepdims=True),
    ),
    "a squared norm": ("normalize", "step-skipped", lambda x: x / (x * x).sum(-1, keepdims=True)),
}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_step_is_named(fault, dtype):
    op, right, kernel = FAULTS[fault]
    x = X.astype(dtype)
    (found,) = ids(check(op, x, got=kernel(x.astype(F32)).astype(dtype)))
    assert found in right.split()


def test_the_cause_quotes_its_line_and_has_that_line_s_stage():
    got = h(X) * WEIGHT - BIAS
    (cause,) = check("layernorm", X, weight=WEIGHT, bias=BIAS, got=got).causes
    assert (cause.id, cause.stage) == ("wrong-function", "affine")
    assert "`y = y + bias`" in cause.evidence


def test_an_rstd_that_holds_the_deviation():
    (cause,) = check("rmsnorm", X, got={"rstd": 1 / rstd(X)[:, 0]}).causes
    assert cause.id == "step-skipped" and "left out the reciprocal" in cause.evidence


def test_a_norm_of_signed_values():
    assert ids(check("norm", X, p=1, got=X.sum(-1, keepdims=True))) == ["step-skipped"]


def test_a_missing_root_is_found_in_a_part_of_a_long_row():
    x = RNG.normal(size=(2, 40_000)).astype(F32) * np.float32([[3], [0.2]])
    assert ids(check("rmsnorm", x, got=x * rstd(x) ** 2, memory="1MiB")) == ["step-skipped"]


def test_the_log_of_a_softmax_that_underflows_float32():
    assert ids(check("logsoftmax", 30 * X, got=np.log(softmax(30 * X)))) == ["not-finite"]


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("filler", [0, np.nan, 1])
@pytest.mark.parametrize("op", ["layernorm", "softmax", "normalize"])
def test_no_formula_is_blamed_for_an_output_that_was_never_written(op, filler, dtype):
    (cause,) = check(op, X.astype(dtype), got=np.full(X.shape, filler, dtype)).causes
    assert (cause.id, cause.stage) == ("tail-unwritten", "coverage")


def test_wrong_values_of_the_right_size_are_not_called_unwritten():
    (cause,) = check("layernorm", X, got=h(DY)).causes
    assert cause.id == "unknown" and cause.stage != "coverage"


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("op", ["rmsnorm", "rmsnorm-backward"])
def test_a_weight_whose_stride_was_ignored(op, offset, dtype):
    table = RNG.normal(1, 0.3, (32, 3)).astype(dtype)
    x, dy = X.astype(dtype), DY.astype(dtype)
    wide, misread = x.astype(F32), table.ravel()[1:33].astype(F32) + offset
    got, more = wide * rstd(wide) * misread, {}
    if op.endswith("backward"):
        g, own = dy.astype(F32) * misread, wide * rstd(wide)
        got, more = (g - own * mean(g * own)) * rstd(wide), {"dy": dy}
    report = check(op, x, weight=table[:, 1], weight_offset=offset, got=got.astype(dtype), **more)
    (cause,) = report.causes
    assert (cause.id, cause.figures) == ("wrong-stride", {"strides": [1], "input": "weight"})


def test_an_error_of_a_few_roundings_is_not_reported_beside_a_named_fault():
    noise = 1 + RNG.choice([-1, 1], (32, 1)).astype(F32) * np.float32(3e-6)
    assert ids(check("rmsnorm", X, weight=WEIGHT, got=X * rstd(X) * noise)) == ["weight-ignored"]
