"""What a check against a reference takes, and what it says."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest

from tensorop_cli import InputError
from tensorop_cli.testing import assert_correct, check

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(40, 200)).astype("f4"), RNG.normal(size=(200, 24)).astype("f4")


def product(a, b, scale=1.0):
    return a @ b * scale


def ids(report):
    return [each.id for each in report.causes]


def cut(values, digits):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.trunc(np.ldexp(fraction, digits)), exponent - digits)


def test_a_mismatch_raises_with_its_cause_and_line_first():
    with pytest.raises(AssertionError) as raised:
        assert_correct(product, A, B, scale=0.25, got=A @ B * 0.5)
    (cause,) = raised.value.report.causes
    assert (cause.id, cause.figures["estimate"]) == ("wrong-constant", 0.5)
    line = product.__code__.co_firstlineno + 1
    assert cause.source == (__file__, line, "return a @ b * scale")
    assert [each.split()[0] for each in str(raised.value.report).splitlines()[:3]] == [
        "MISMATCH",
        "cause",
        "at",
    ]


def test_the_record_has_the_fields_of_an_ops_check():
    report = check(product, A, b=B, got=(A @ B)[::-1])
    record = json.loads(json.dumps(pickle.loads(pickle.dumps(report)).record))
    of_an_op = check("rmsnorm", x=A, got=A).record
    assert record["check"]["y"].keys() == of_an_op["check"]["y"].keys()
    assert (record["status"], list(record["inputs"])) == ("mismatch", ["a", "b"])
    assert record["check"]["y"]["max_abs"]["error"] == pytest.approx(
        np.abs((A @ B)[::-1] - A @ B).max()
    )


def test_precision_allows_narrow_operands_and_nothing_more():
    got = cut(A, 11) @ cut(B, 11)
    report = check(product, A, B, got=got)
    assert ids(report) == ["rounded-early"]
    assert "tf32" in report.causes[0].evidence
    assert check(product, A, B, got=got, precision="tf32")
    assert not check(product, A, B, got=got * 1.01, precision="tf32")
    assert not check(product, A, B, got=cut(A, 8) @ cut(B, 8), precision="tf32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_narrow_output_is_rounded_once_and_one_percent_shows(dtype):
    dtype, x = getattr(ml_dtypes, dtype, np.float16), A.astype("f4")
    assert check(np.tanh, x, got=np.tanh(x).astype(dtype))
    assert not check(np.tanh, x, got=(np.tanh(x) * 1.01).astype(dtype))


@pytest.mark.parametrize(
    ("size", "wrong"),
    [(300, 0.0), (300, np.nan), (300, np.inf), (300, 1.001), (300_000, np.nan), (300_000, 1.001)],
)
def test_one_wrong_element_fails_an_output_of_any_size(size, wrong):
    a = RNG.normal(size=(size // 24, 200)).astype("f4")
    got = a @ B
    assert check(product, a, B, got=got)
    at = 7, np.abs(got[7]).argmax()
    got[at] *= wrong
    report = check(product, a, B, got=got)
    assert (report.match, report.record["check"]["y"]["mismatches"]) == (False, 1)


def test_a_factor_is_found_on_values_that_only_move():
    x = RNG.normal(size=(40, 50)).astype("f2")
    report = check(lambda x: np.maximum(x, 0), x, got=np.maximum(x, 0) * np.float16(1.0156))
    assert report.causes[0].id == "wrong-constant"


def test_an_activation_is_known_where_few_values_are_above_zero():
    x = RNG.normal(size=(40, 50)).astype("f4") - 3
    report = check(lambda x: x / (1 + np.exp(-x)), x, got=np.maximum(x, 0))
    assert "ReLU for SiLU" in report.causes[0].evidence


def test_equal_terms_may_drift_one_way():
    x = np.full((3, 20_000), 0.1, "f4")
    assert_correct(lambda x: x.sum(1), x, got=x.cumsum(1)[:, -1])
    assert_correct(lambda x: x @ x.T, x, got=np.tile((x * x).cumsum(1)[:, -1], (3, 1)))


def test_a_reference_that_zeros_would_satisfy_passes_nothing_far_from_it():
    def centred(x):
        return x * 3 - (x * 3).mean(1, keepdims=True)

    x = (A + 3000).astype("f2")
    assert not check(centred, x, got=np.zeros_like(x))
    assert ids(check(centred, x, got=centred(x))) == ["noisy-reference"]
    assert check(centred, x, got=centred(x.astype("f4")).astype("f2"))


def test_what_cannot_be_judged_is_no_match():
    assert not check(np.tanh, A[:0], got=A[:0])
    assert not check(lambda x: x + np.nan, A, got=np.full_like(A, np.nan))
    assert ids(check(np.tanh, A, got=np.tanh(A)[:, :-1])) == ["wrong-shape"]


def test_either_side_of_a_near_tie_is_right_and_no_other_code():
    x = (np.arange(1, 100) + 0.5).astype("f4") * np.float32(0.1)

    def codes(x):
        return np.round(x / 0.1).astype("i1")

    below = np.arange(1, 100, dtype="i1")
    assert check(codes, x, got=below)
    assert check(codes, x, got=below + 1)
    assert not check(codes, x, got=np.where(below == 50, 52, below).astype("i1"))
    assert not check(codes, x + np.float32(0.01), got=below)


def test_got_must_have_every_output():
    def both(x):
        return {"low": x.min(1), "high": x.max(1)}

    assert check(both, A, got=both(A))
    for got in (A.min(1), {"low": A.min(1)}, both(A) | {"high": None}, None):
        with pytest.raises(InputError, match="the reference returns arrays low and high"):
            check(both, A, got=got)


def test_errors_that_no_step_explains_are_located():
    got = A @ B
    got[16:32] *= RNG.uniform(1.1, 1.2, (16, 24))
    (cause,) = check(product, A, B, got=got).causes
    assert (cause.id, cause.source) == ("unknown", None)
    assert "rows 16 to 31" in cause.evidence


@pytest.mark.parametrize("seed", range(6))
def test_noise_is_given_no_name(seed):
    rng, half = np.random.default_rng(seed), A.astype("f2")
    want = np.tanh(half.astype("f4") @ B / 14)
    got = want + rng.normal(size=want.shape) * 10 ** rng.uniform(-2.2, -0.5)
    assert ids(check(lambda a: np.tanh(a @ B / 14), half, got=got.astype("f2"))) == ["unknown"]


def test_a_match_says_what_its_input_could_not_have_shown():
    def capped(x):
        return np.minimum(x, 50)

    report = check(capped, A, got=A)
    assert "step-skipped" in report.record["check"]["y"]["not_shown"]
    assert "np.minimum(x, 50)" in " ".join(str(report).split())
    assert (
        "step-skipped"
        not in check(capped, A * 99, got=capped(A * 99)).record["check"]["y"]["not_shown"]
    )


def test_a_stated_tolerance_replaces_the_derived_one():
    assert check(product, A, B, got=A @ B * 1.01, rtol=0.02, atol=1e-3)
    assert not check(product, A, B, got=A @ B, rtol=0, atol=0)


def test_a_fault_in_a_large_output_is_found_in_a_part_of_it():
    x = RNG.normal(size=(64, 16, 1024)).astype("f4")

    def softmax(x, scale=0.5):
        powers = np.exp(x * scale)
        return powers / powers.sum(-1, keepdims=True)

    got = softmax(x)
    got[37] = softmax(x[37], 0.6)
    (cause,) = check(softmax, x, got=softmax(x, 0.6)).causes
    assert (cause.id, cause.figures["estimate"]) == ("wrong-constant", 0.6)
    assert "index 37 of axis 0" in check(softmax, x, got=got).causes[0].evidence


def test_the_command_takes_files_slices_and_parameters(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "def both(a, b, scale):\n    print(scale)\n    return a @ b * scale, a.sum(1)\n"
    )
    a = A[:, :100]
    np.savez(
        "in.npz",
        a=A,
        b=B[:100],
        y=a @ B[:100] * 2,
        total=a.sum(1),
        dense=A.ravel()[:4000].reshape(40, 100) @ B[:100] * 2,
    )
    given = [
        "check",
        "mine.py:both",
        "--input",
        "a=in.npz:a[:,:100]",
        "--input",
        "b=in.npz:b",
        "--param",
        "scale=2",
    ]
    assert cli(*given, "--got", "in.npz:y", "--got", "in.npz:total").code == 0
    assert "also gives 0" in cli(*given, "--got", "1=in.npz:total").stderr
    wrong = cli(*given, "--got", "0=in.npz:dense", "--json")
    cause = wrong.record["check"]["0"]["causes"][0]
    assert (wrong.code, cause["id"], cause["source"]["line"]) == (1, "wrong-stride", 3)
    for words, message in (
        ([*given, "--got", "z=in.npz:y"], "no output 'z'"),
        ([*given[:-2], "--got", "in.npz:y"], "'scale'"),
        (given, "needs --got"),
    ):
        failed = cli(*words)
        assert (failed.code, message in failed.stderr) == (2, True)


def test_any_of_equal_values_may_be_chosen_but_none_twice():
    def top_two(x):
        return np.argsort(-x, 1)[:, :2]

    x = np.vstack([np.ones((50, 40), "f4"), A[:, :40]])
    got = top_two(x)
    got[:50] = RNG.permuted(np.tile(np.arange(40), (50, 1)), axis=1)[:, :2]
    assert check(top_two, x, got=got)
    assert not check(top_two, x, got=np.vstack([got[:50, [0, 0]], got[50:]]))
    assert not check(top_two, x, got=got[:, ::-1])


def test_a_float32_output_may_not_have_been_rounded_to_half_on_the_way():
    a, b = A.astype("f2"), B.astype("f2")
    report = check(lambda a, b: a.astype("f4") @ b.astype("f4"), a, b, got=(a @ b).astype("f4"))
    assert ids(report) == ["rounded-early"]


def test_one_row_that_is_all_noise_passes_no_zeros():
    def normalised(x):
        centred = x - x.mean(1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(1, keepdims=True))

    x = np.vstack([A, A[:1] + 1e6]).astype("f4")
    got = normalised(x.astype("f8")).astype("f4")
    assert check(normalised, x, got=got)
    got[-1] = 0
    assert not check(normalised, x, got=got)


def test_zeros_stand_for_nan_only_in_a_row_that_is_all_undefined():
    x = np.abs(A)
    x[0], x[1, 5] = -1, 1
    with np.errstate(invalid="ignore"):
        assert "which passes" in str(check(np.sqrt, x, got=np.sqrt(x.clip(0))))
        x[1, 5] = -1
        assert not check(np.sqrt, x, got=np.sqrt(x.clip(0)))


def test_rtol_alone_does_not_pass_zeros_for_small_values():
    assert not check(np.tanh, A * 1e-6, got=np.zeros_like(A), rtol=0.01)


def test_a_few_terms_may_be_scattered_into_half_precision_but_not_thousands():
    def totals(x, rows, dtype="f4"):
        out = np.zeros((8, x.shape[1]), dtype)
        np.add.at(out, rows, x.astype(dtype))
        return out.astype(x.dtype)

    for count, passes in ((32, True), (4000, False)):
        x, rows = RNG.normal(size=(count, 64)).astype("f2"), RNG.integers(8, size=count)
        assert check(totals, x, rows, got=totals(x, rows, "f2")).match is passes


def test_float64_kernels_round_too_but_no_more_than_that():
    def share(x):
        return (1 + np.tanh(x)) / 2

    x = A.astype("f8") * np.pi
    assert check(share, x, got=1 / (1 + np.exp(-2 * x)))
    assert not check(share, x, got=share(x) * (1 + 1e-12))


def test_an_index_between_two_tied_ones_is_wrong():
    x = A.copy()
    x[:, [3, 150]] = 9
    assert check(np.argmax, x, axis=1, got=np.full(40, 150))
    assert not check(np.argmax, x, axis=1, got=np.r_[np.full(39, 150), 70])
    assert not check(np.argmax, x, got=np.int64(70))


def test_only_a_stable_sort_fixes_the_order_of_equal_values():
    experts = RNG.integers(4, size=(3, 50))
    last_first = 49 - np.argsort(experts[:, ::-1], stable=True)
    assert check(np.argsort, experts, got=last_first)
    assert not check(np.argsort, experts, stable=True, got=last_first)
    assert not check(np.argsort, experts.astype("f4"), kind="stable", got=last_first)


def test_codes_may_not_share_a_factor_though_each_is_near_a_tie():
    def codes(x, factor=1):
        return np.round(x / np.abs(x).max(1, keepdims=True) * (120 * factor)).astype("i1")

    x = A.astype(ml_dtypes.bfloat16)
    assert "near tie" in str(check(codes, x, got=codes(x.astype("f4"))))
    assert not check(codes, x, got=codes(x.astype("f4"), 1.01))


def test_one_half_precision_value_is_held_to_its_own_rounding():
    def total(x):
        return np.abs(x.astype("f4")).mean().astype(x.dtype)

    x = A.astype(ml_dtypes.bfloat16)
    assert check(total, x, got=total(x))
    assert not check(total, x, got=np.asarray(float(total(x)) * 1.02, x.dtype))


def test_values_that_only_move_must_keep_every_bit():
    assert check(np.transpose, A, got=A.T)
    assert not check(np.transpose, A, got=np.nextafter(A.T, 9))


def test_a_narrow_output_does_not_allow_narrow_operands():
    assert not check(product, A, B, got=A.astype("f2") @ B.astype("f2"))


def test_a_reference_in_half_precision_does_not_hide_a_fault_that_has_a_name():
    def weights(s, scale=0.3):
        powers = np.exp(s * scale - (s * scale).max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    s = (A * 30 + 900).astype("f2")
    assert check(weights, s, got=weights(s))
    assert ids(check(weights, s, got=weights(s.astype("f4"), 0.31).astype("f2"))) == [
        "wrong-constant"
    ]
