"""The oracle is right, and its assertion is as strict as the promise."""

import json
from pathlib import Path

import numpy as np
import oracle
import oracle_exact
import pytest
from accuracy_cases import CASES, QUICK
from accuracy_values import DTYPES
from oracle import WIDE, Expected, assert_accurate

HARD = json.loads((Path(__file__).parents[1] / "cases/hard_inputs.json").read_text())
NARROW = ["f16", "bf16", "f32"]


def has_exact_value(case):
    undefined = case.x == "constant" and case.flags.get("eps") == 0
    non_finite = {case.x, case.dy, case.residual} & {"nan", "inf", "-inf", "both-infs"}
    return case.size and case.family != "non-finite" and not non_finite and not undefined


# Hard float64 values are where long double has the least to spare.
HARDEST = [c for c in CASES if c.family == "values" and c.dtype == "f64" and c.size < 200]
CROSS_CHECKED = {c.id: c for c in HARDEST[::2] + QUICK[::3] if has_exact_value(c)}


def widen_exact(number):
    fraction, exponent = oracle_exact.mp.frexp(number)
    high = float(fraction)
    return np.ldexp(WIDE(high) + WIDE(float(fraction - high)), exponent)


@pytest.mark.parametrize("case", CROSS_CHECKED.values(), ids=CROSS_CHECKED)
def test_long_double_uses_under_a_thousandth_of_the_float64_promise(case):
    x, keywords = case.arguments()
    expected = oracle.expect(case.op, x, **keywords)
    exact = oracle_exact.evaluate(case.op, x, **keywords)
    assert list(exact) == list(expected)
    for name, want in expected.items():
        truth = np.array([widen_exact(number) for number in exact[name]])
        error = np.abs(want.value.ravel() - truth)
        assert (error <= 1e-16 * np.maximum(np.abs(truth), want.rms)).all(), name


@pytest.mark.parametrize("case", HARD, ids=lambda case: f"{case['op']}-{case['kind']}")
def test_both_oracles_give_the_recorded_values(case):
    types = {"--eps": float, "--p": float, "--groups": int, "--format": str}
    pairs = zip(case["args"][::2], case["args"][1::2], strict=True)
    keywords = {flag[2:]: types[flag](text) for flag, text in pairs}
    x = np.array(case["x"], case["dtype"])
    fast = oracle.expect(case["op"], x, **keywords)["y"].value
    exact = [float(number) for number in oracle_exact.evaluate(case["op"], x, **keywords)["y"]]
    np.testing.assert_allclose(fast.astype(np.float64), case["y"], rtol=3e-16)
    np.testing.assert_allclose(exact, np.ravel(case["y"]), rtol=3e-16)


def test_case_ids_are_unique():
    assert len({case.id for case in CASES}) == len(CASES)


def expecting(values, dtype, **fields):
    values = np.array(values, WIDE)
    return Expected(values, np.dtype(dtype), oracle.root_mean_square(values))._replace(**fields)


def accepts(got, want):
    try:
        assert_accurate(np.array(got, want.dtype), want)
    except AssertionError:
        return False
    return True


def stepped(array, steps):
    """Move the last element by this many representable values."""
    bits = array.view(f"i{array.itemsize}").copy()
    bits[-1] += steps
    return bits.view(array.dtype)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("value", [1.25, -1.75, 0.01, 3000.0])
def test_one_ulp_passes_and_two_do_not(dtype, value):
    right = np.array([1, -1, value], DTYPES[dtype])
    want = expecting(oracle.widen(right), DTYPES[dtype])
    verdicts = [accepts(stepped(right, steps), want) for steps in (-2, -1, 0, 1, 2)]
    assert verdicts == [False, True, True, True, False]


def test_subnormals_have_a_fixed_ulp():
    want = expecting([5 * 2.0**-24], np.float16)
    assert accepts([6 * 2.0**-24], want)
    assert not accepts([7 * 2.0**-24], want)


def test_near_zero_the_ulp_is_taken_at_a_1024th_of_the_rms():
    want = expecting([2, 0, 0, 0], np.float32)
    assert accepts([2, 0, 0, 2.0**-33], want)
    assert not accepts([2, 0, 0, 2.0**-32], want)


def test_float64_is_held_to_1e_13_of_the_value_or_the_rms():
    want = expecting([2, 0, 0, 0], np.float64)
    assert accepts([2 + 1.9e-13, 0, 0, 0.9e-13], want)
    assert not accepts([2 + 2.1e-13, 0, 0, 0], want)
    assert not accepts([2, 0, 0, 1.1e-13], want)


def test_a_cancelling_mean_is_judged_by_its_terms():
    want = oracle.expect("layernorm", np.array([-1024, 1024], np.float32))["mean"]
    assert accepts(2.0**-23, want)
    assert not accepts(2.0**-22, want)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_only_half_precision_input_has_slack_in_its_statistics(dtype):
    expected = oracle.expect("layernorm", np.array([99, 101], DTYPES[dtype]))
    for want in (expected["mean"], expected["rstd"]):
        assert accepts(want.value * (1 + 8e-7), want) == (dtype != "f32")
        assert not accepts(want.value * (1 + 12e-7), want)


def test_infinity_passes_only_for_a_result_that_does_not_fit():
    assert accepts([np.inf], expecting([70000], np.float16))
    assert not accepts([-np.inf], expecting([70000], np.float16))
    assert not accepts([60000], expecting([70000], np.float16))
    assert not accepts([np.inf], expecting([65000], np.float16))
    assert not accepts([65504], expecting([np.inf], np.float16))


def test_nan_must_appear_in_its_own_row_and_no_other():
    want = oracle.expect("layernorm", np.array([[-1, 1], [np.inf, 1]], np.float32), eps=0)["y"]
    assert accepts([[-1, 1], [np.nan, np.nan]], want)
    assert not accepts([[-1, np.nan], [np.nan, np.nan]], want)
    assert not accepts([[-1, 1], [0, 0]], want)


def test_a_wrong_dtype_or_shape_is_rejected():
    want = expecting([1, 1], np.float32)
    for got in (np.ones(2, np.float64), np.ones((1, 2), np.float32)):
        with pytest.raises(AssertionError):
            assert_accurate(got, want)
