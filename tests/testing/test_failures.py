"""What pytest shows of a failure: the cause first, whichever function found it."""

import copy

import numpy as np
import pytest

from tensorop_cli.testing import assert_correct, audit, capture, check, compare, verify

RNG = np.random.default_rng(0)
X, WEIGHT = (RNG.normal(size=shape).astype(np.float32) for shape in ((8, 96), 96))
FEW = {"dtypes": ["f32"], "max_elements": 800, "isolate": False}


def rmsnorm(x, weight, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def gemma(x, weight, eps=1e-5):
    return rmsnorm(x, 1 + weight, eps)


def only_rstd(x, eps):
    return {"rstd": 1 / np.sqrt((x * x).mean(-1) + eps)}


def halved(x):
    return x * 0.5


def failure_of(report):
    with pytest.raises(AssertionError) as raised:
        report.assert_match()
    assert raised.value.report is report
    assert set(str(report).splitlines()) <= set(str(raised.value).splitlines())
    return str(raised.value)


def assert_cause_is_first(text, opening):
    first, second, *_ = text.split("\n\n")
    assert first.startswith(opening) and "\n" not in first
    assert f"\ncause {opening}" in "\n".join(" ".join(e.split()) for e in second.splitlines())


@pytest.mark.parametrize(
    ("run", "opening"),
    [
        (lambda: check("rmsnorm", X, weight=WEIGHT, got=gemma(X, WEIGHT)), "one-plus-weight: "),
        (lambda: check("rmsnorm", X, got=(rmsnorm(X, 1), np.abs(X[:, 0]))), "unknown: "),
        (lambda: check("silu", X, got=np.maximum(X, 0)), "wrong-function: "),
        (lambda: check(halved, X, got=X * 0.25), "wrong-constant: "),
        (lambda: verify("rmsnorm", gemma, widths=[8], **FEW), "one-plus-weight: "),
        (lambda: verify(halved, lambda x: 1 / 0, inputs={"x": "n"}, **FEW), "raised: Zero"),
    ],
    ids=["op", "second output", "formula", "reference", "verify an op", "verify a reference"],
)
def test_the_cause_comes_before_layouts_and_inputs(run, opening):
    assert_cause_is_first(failure_of(run()), opening)


def test_the_first_line_has_the_line_of_the_reference():
    with pytest.raises(AssertionError) as raised:
        assert_correct(halved, X, got=X * 0.25)
    place = f"line {halved.__code__.co_firstlineno + 1} of test_failures.py, `return x * 0.5`"
    assert str(raised.value).splitlines()[0].endswith(f", at {place}")


@pytest.mark.parametrize("is_live", [True, False])
def test_an_audit_opens_with_its_cause(tmp_path, is_live):
    torch = pytest.importorskip("torch")
    reference = torch.nn.Sequential(torch.nn.LayerNorm(96))
    port = copy.deepcopy(reference)
    port[0].eps = 1e-2
    for model, name in ((port, "port.h5"), (reference, "reference.h5")):
        with capture(model, tmp_path / name):
            model(torch.from_numpy(X))
    report = audit(tmp_path / "port.h5", reference if is_live else tmp_path / "reference.h5")
    assert_cause_is_first(failure_of(report), "eps-value: ")


def test_a_comparison_has_no_cause_and_opens_with_its_verdict():
    assert failure_of(compare(X, X + 1)).startswith("MISMATCH  768 of 768 elements")


def test_a_warning_that_fails_a_strict_run_comes_first():
    report = verify("rmsnorm", only_rstd, widths=[8], strict=True, **FEW)
    (warning,) = report.record["warnings"]
    assert failure_of(report).splitlines()[0] == f"under strict, a warning fails: {warning}"
