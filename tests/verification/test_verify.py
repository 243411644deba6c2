"""`verify` on NumPy kernels, each with one planted fault."""

import shlex
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tensorop_cli import InputError
from tensorop_cli.testing import check, verify
from tensorop_cli.verification import trials, views
from tensorop_cli.verification.views import VIEWS


def sound(x, weight, eps):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(trials, "WIDTHS", [1, 33, 1025])
    monkeypatch.setattr(trials, "MANY_ROWS", 2000)


def hunt(kernel, **more):
    return verify("rmsnorm", kernel, **{"dtypes": ["f32"], "isolate": False} | more)


def failed(report):
    tried = report.record["tried"]
    return {f"{e['group']} {e['detail']}" for e in tried if e["outcome"] == "mismatch"}


def test_a_pass_has_tried_what_kernels_get_wrong():
    seen = []

    def kernel(x, weight, eps):
        seen.append((x.shape, x.strides, eps))
        return sound(x, weight, eps)

    report = hunt(kernel, dtypes=["f16"])
    assert report.match and not report.causes and "width: 44 from 1 to 16384" in str(report)
    shapes, strides, eps = zip(*seen, strict=True)
    assert {1, 31, 32, 33, 1023, 1025, 4097, 16384} <= {shape[-1] for shape in shapes}
    assert set(map(len, shapes)) == {1, 2, 3, 4}
    assert (1, 768) in shapes and max(shape[0] for shape in shapes) > 65_535
    assert {(0, 2), (2, 16), (1552, 2), (3072, 4)} <= set(strides)
    assert len(set(eps)) > 2


def test_rows_past_a_grids_limit():
    def kernel(x, weight, eps):
        y = sound(x, weight, eps)
        y.reshape(-1, x.shape[-1])[65_535:] = 0
        return y

    report = hunt(kernel, widths=[2])
    assert failed(report) == {"rows 65539"}
    assert report.record["findings"][0]["inputs"]["x"]["shape"] == [65_536, 2]


def squares_in_half(x, weight, eps):
    squares = np.where(np.abs(x) > 1, x * x, x.astype(np.float32) ** 2)
    return (x / np.sqrt(squares.mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def pads(x, weight, eps):
    padded = -(-x.shape[-1] // 32) * 32
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / padded + eps) * weight


def overwrites(x, weight, eps):
    y = sound(x, weight, eps)
    weight[0] = 0
    return y


def wobbles(x, weight, eps, rng=np.random.default_rng(0)):  # noqa: B008
    y = sound(x, weight, eps)
    return np.nextafter(y, y * rng.choice([0, 2], y.shape).astype(y.dtype))


@pytest.mark.parametrize(
    ("kernel", "dtype", "cause"),
    [
        (lambda x, weight, eps: sound(x, 1 + weight, eps), "f32", "one-plus-weight"),
        (lambda x, weight, eps: sound(x, weight, 1e-5), "f32", "eps-value"),
        (squares_in_half, "f16", "half-overflow"),
        (pads, "f32", "padding-counted"),
        (overwrites, "f32", "input-changed"),
        (wobbles, "f32", "not-repeatable"),
    ],
)
def test_a_fault_is_named_on_a_small_input(brief, kernel, dtype, cause):
    report = hunt(kernel, dtypes=[dtype])
    assert not report.match and report.causes[0].id == cause and cause in str(report)
    assert np.prod(report.record["findings"][0]["inputs"]["x"]["shape"]) <= 200


def test_only_the_inputs_that_show_a_fault_fail(brief):
    def one_block(x, weight, eps):
        return x / np.sqrt((x * x)[..., :1024].sum(-1, keepdims=True) / x.shape[-1] + eps) * weight

    def ignores_strides(x, weight, eps):
        return sound(x, np.lib.stride_tricks.as_strided(weight, strides=(4,)), eps)

    assert failed(hunt(ignores_strides)) >= {"view stepped weight"}
    assert failed(hunt(ignores_strides)) <= {"view stepped weight", "view expanded weight"}
    assert "width 1025" in failed(hunt(one_block))
    assert hunt(one_block, widths=[768, 1024]).match


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: None, "holds no array"),
        (lambda y: y.tolist(), "is a list, not an array"),
        (lambda y: {"out": y}, "has 'out'"),
        (lambda y: y.astype(np.float16), "is float16 for float32 input"),
        (lambda y: y.astype(int), "is int64"),
        (lambda y: y[..., :-1], "has shape"),
    ],
)
def test_a_wrong_result_gets_a_clear_report(brief, result, message):
    report = hunt(lambda x, weight, eps: result(sound(x, weight, eps)))
    assert not report.match and message in str(report)


def picky(x, weight, eps):
    if x.shape[-1] % 8:
        raise NotImplementedError(f"{x.shape[-1]} is no multiple of 8")
    return sound(x, weight, eps)


def test_declining_fails_only_when_strict(brief):
    report = hunt(picky)
    assert report.match and str(report).count("is no multiple of 8") == 1
    assert not hunt(picky, strict=True).match


def raising(error, when):
    def kernel(x, weight, eps):
        if when(x):
            raise error("no")
        return sound(x, weight, eps)

    return kernel


@pytest.mark.parametrize("error", [IndexError, AssertionError, MemoryError, SystemExit])
def test_any_other_exception_is_a_failure(brief, error):
    report = hunt(raising(error, lambda x: x.shape[-1] > 1024))
    (cause,) = report.causes
    assert cause.id == "raised" and f"{error.__name__}: no (test_verify.py" in cause.evidence
    assert report.record["findings"][0]["inputs"]["x"]["shape"] == [2, 1025]


@pytest.mark.parametrize("declines", [LookupError, (OSError, IndexError), "IndexError"])
def test_a_named_exception_declines(brief, declines):
    assert hunt(raising(IndexError, lambda x: x.ndim > 2), declines=declines).match
    assert not hunt(raising(TypeError, lambda x: x.ndim > 2), declines=declines, widths=[8]).match


@pytest.mark.parametrize(
    "when", [lambda x: True, lambda x: x.shape[-1] == 768, lambda x: x.dtype == np.float16]
)
def test_the_plain_input_of_each_dtype_cannot_be_declined(brief, when):
    report = hunt(raising(NotImplementedError, when), dtypes=["f32", "f16"])
    assert not report.match and "declined the plain input" in report.causes[0].evidence


def test_an_error_that_lasts_is_not_shrunk(brief):
    widths = []

    def spoilt(x):
        widths.append(x.shape[-1])
        return 1025 in widths

    (finding,) = hunt(raising(RuntimeError, spoilt)).record["findings"]
    assert finding["inputs"]["x"]["shape"][-1] == 1025


@pytest.mark.parametrize("step", [-1, 1])
def test_a_write_beside_an_input_is_found(brief, step):
    def kernel(x, weight, eps):
        y = sound(x, weight, eps)
        if weight.flags.c_contiguous:
            np.lib.stride_tricks.as_strided(weight[::step], (len(weight) + 1,), (4 * step,))[-1] = 0
        return y

    (cause,) = hunt(kernel, may_change=["weight"], widths=[8]).causes
    assert ("past the end" if step > 0 else "before the start") in cause.evidence


def test_a_wider_result_is_a_warning(brief):
    def kernel(x, weight, eps):
        return sound(x, weight, eps).astype(float)

    assert "warning: for float32 input" in str(hunt(kernel))
    assert hunt(kernel).match and not hunt(kernel, strict=True).match


def test_what_the_caller_states_is_allowed(brief):
    assert hunt(lambda x, weight: sound(x, weight, 1e-3), eps=1e-3).match
    assert not hunt(lambda x, weight: sound(x, weight, 1e-3)).match
    report = hunt(overwrites, may_change=["weight"])
    assert report.match


def test_the_signature_decides_what_is_passed(brief):
    assert hunt(lambda weight, hidden, /, *, eps, block=64: sound(hidden, weight, eps)).match
    assert failed(
        hunt(lambda x, eps, weight=None: sound(x, 2 if weight is None else weight, eps))
    ) == {"without weight"}
    with pytest.raises(InputError, match="needs 'gamma'"):
        hunt(lambda x, gamma: x)
    with pytest.raises(InputError, match="does not take 'dy'"):
        verify("rmsnorm-backward", lambda x: x)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("rmsnorm", lambda x, eps, gamma=None: x),
        ("rmsnorm", lambda x, eps, *, gamma=1: x),
        ("rmsnorm", lambda x, weight, epsilon=1e-5: x),
        ("layernorm", lambda x, weight, eps, beta=None: x),
        ("softmax", lambda x, axis=-1: x),
    ],
)
def test_a_parameter_that_would_never_be_filled_is_an_error(op, kernel):
    with pytest.raises(InputError, match=r"only be tried as .*\nName its parameters x, "):
        verify(op, kernel)


def test_a_parameter_that_is_bound_or_stated_is_no_error(brief):
    def kernel(x, weight, epsilon=1e-3, out=None, fast=False):
        return sound(x, weight, epsilon)

    assert hunt(partial(kernel, epsilon=1e-5), widths=[8]).match
    assert hunt(kernel, eps=1e-3, widths=[8]).match


def test_an_input_that_the_kernel_does_not_name_is_listed(brief):
    report = hunt(lambda x, eps: sound(x, 1, eps), widths=[8])
    assert report.match and "weight, which the kernel does not name" in report.record["not_tried"]


def test_a_kernel_that_takes_any_keyword_is_given_every_input(brief):
    report = hunt(lambda x, eps, **others: sound(x, 1, eps), widths=[8])
    assert report.causes[0].id == "weight-ignored"


@pytest.mark.parametrize("op", ["rmsnorm", "groupnorm", "batchnorm"])
@pytest.mark.parametrize("most", [300, 7000])
def test_no_input_is_over_the_limit(op, most):
    sizes = []
    report = verify(op, lambda x: sizes.append(x.size), dtypes=["f32"], max_elements=most)
    assert most / 4 < max(sizes) <= most and "f32 rows 65539" in report.record["left_out"]
    assert f"over the limit of {most:,} elements" in str(report)


def test_a_limit_on_size_still_finds_a_fault_or_is_an_error():
    assert hunt(sound, max_elements=300).match
    assert hunt(pads, max_elements=300).causes[0].id == "padding-counted"
    with pytest.raises(InputError, match="leaves nothing to try"):
        hunt(sound, max_elements=1)


def test_the_seed_decides_the_inputs(brief):
    def inputs(seed):
        seen = []
        hunt(lambda x: seen.append(x.tobytes()), seed=seed, widths=[16])
        return seen

    assert inputs(1) == inputs(1) != inputs(2)


KERNELS = """
import numpy as np
print("loading")

class Narrow(Exception):
    pass

def sound(x, eps):
    if x.shape[-1] == 1:
        raise Narrow("too narrow")
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)

def dense(x, eps):
    strides = np.empty(x.shape, x.dtype).strides
    return sound(np.lib.stride_tricks.as_strided(x, strides=strides), eps)
"""


@pytest.fixture
def command(cli, brief, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_kernels.py").write_text(KERNELS)
    return lambda kernel, *flags: cli(
        "verify", "rmsnorm", kernel, "--dtype", "f32", "--declines", "Narrow", *flags
    )


@pytest.mark.parametrize(
    ("flags", "code", "kind"), [((), 0, "skipped"), (("--strict",), 1, "failure")]
)
def test_the_command_writes_a_test_case_for_each_input(command, flags, code, kind):
    done = command("my_kernels:sound", "--junit", "j.xml", "--json", *flags)
    cases = list(ElementTree.parse("j.xml").iter("testcase"))
    assert done.code == code and done.stdout.startswith("{")
    assert [each.get("name") for each in cases] == [e["name"] for e in done.record["tried"]]
    assert [(e.get("name"), e[0].tag) for e in cases if len(e)] == [("f32 width 1", kind)]


def test_the_saved_command_repeats_the_failure(command, cli):
    done = command("my_kernels.py:dense", "-o", "failure.h5", "--json")
    again = cli(*shlex.split(done.record["saved"]["command"])[1:], "--json")
    (finding,) = done.record["findings"][:1]
    assert done.code == again.code == 1
    assert again.record["inputs"]["x"]["strides"] == finding["inputs"]["x"]["strides"]
    assert again.record["check"]["y"]["max_abs"] == finding["check"]["y"]["max_abs"]
    assert "--force" in command("my_kernels.py:dense", "-o", "failure.h5").stderr


@pytest.mark.parametrize(
    ("view", "file"),
    [(view.name, ("f.h5", "f.npz", "f.safetensors")[at % 3]) for at, view in enumerate(VIEWS)],
)
def test_a_saved_view_holds_the_values_that_the_kernel_had(cli, brief, monkeypatch, view, file):
    monkeypatch.setattr(views, "VIEWS", [each for each in VIEWS if each.name == view])
    seen = []

    def kernel(x):
        if x.ndim != 4:
            raise NotImplementedError
        wide = x.astype("f8")
        centred = wide - wide.mean((2, 3), keepdims=True)
        y = centred / np.sqrt((centred**2).mean((2, 3), keepdims=True) + 1e-5)
        if not x.flags.c_contiguous:
            seen.append(x.copy())
            y = np.asfortranarray(2 * y + 1)
        return y.astype(x.dtype)

    report = verify("instancenorm", kernel, dtypes=["f32"], output=file, isolate=False)
    words = shlex.split(report.record["saved"]["command"])[1:]
    again = cli(*words, "--json").record["check"]["y"]
    assert again["max_abs"] == report.record["findings"][0]["check"]["y"]["max_abs"]
    cli("permute", words[1], "--dims", "0,1,2,3", "-o", "x.npy")
    assert any(np.array_equal(np.load("x.npy"), each) for each in seen)


def test_a_fixed_width_still_tries_channels_last(brief):
    def kernel(x):
        if x.ndim == 4 and x.transpose(0, 2, 3, 1).flags.c_contiguous:
            x = np.lib.stride_tricks.as_strided(x, strides=np.empty(x.shape, x.dtype).strides)
        rows = x.reshape(len(x), -1).astype("f8")
        y = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        return y.reshape(x.shape).astype(x.dtype)

    report = verify("groupnorm", kernel, dtypes=["f32"], widths=[64])
    assert failed(report) == {"view channels-last x"}
    prime = verify("groupnorm", kernel, dtypes=["f32"], widths=[67])
    assert prime.match and "channels-last x, which in this shape is dense" in str(prime)


def test_strides_within_the_storage_are_preferred():
    x = np.random.default_rng(0).normal(size=(20, 2, 2)).astype("f4")
    for each in x:
        got = sound(each, 1, 1e-5)
        (cause, *_) = check("rmsnorm", each.T, got=got).record["check"]["y"]["causes"]
        assert (cause["id"], cause["strides"]) == ("wrong-stride", [2, 1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("my_kernels.py", "names no kernel"),
        ("absent.py:f", "no such file"),
        ("absent:f", "ModuleNotFoundError"),
        ("my_kernels.py:other", "It has Narrow, sound and dense"),
        ("my_kernels.py:np", "cannot be called"),
        ("my_kernels.py:sound --device cuda", "--device"),
        ("my_kernels.py:sound --width 0", "--width"),
        ("my_kernels.py:sound --timeout 0", "--timeout"),
        ("my_kernels.py:sound --declines Wide", "not a type of exception"),
        ("my_kernels.py:sound --groups 2", "has no --groups"),
        ("my_kernels.py:sound --axis 7", "out of range"),
        ("my_kernels.py:sound --may-change y", "no input 'y'"),
        ("my_kernels.py:sound -o x.npy", "takes one tensor"),
        ("my_kernels.py:sound --junit my_kernels.py", "not JUnit"),
    ],
)
def test_bad_usage_is_an_error(command, words, message):
    done = command(*words.split())
    assert done.code == 2 and message in done.stderr


def test_a_kernel_that_takes_any_keyword_is_given_them():
    def ignores_them(x, **keywords):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    assert not verify("rmsnorm", ignores_them, dtypes=["f32"], widths=[8], isolate=False)
