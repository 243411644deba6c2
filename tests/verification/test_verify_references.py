"""`verify` with a reference in NumPy: what it tries, what it finds, and what it refuses."""

import shlex
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tensorop_cli import InputError
from tensorop_cli.testing import verify
from tensorop_cli.verification import reference_trials, shapes

PRODUCT = {"a": "m k", "b": "k n"}


def product(a, b):
    return np.matmul(a, b)


def softmax(x, scale=1.0):
    p = np.exp(x * scale - (x * scale).max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True)


def short_product(a, b):
    k = a.shape[1] // 32 * 32 or a.shape[1]
    return a[:, :k] @ b[:k]


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(shapes, "EDGES", [130, 1])
    monkeypatch.setattr(reference_trials, "MORE_EDGES", [])


def hunt(reference, kernel, inputs=PRODUCT, **more):
    usual = {"dtypes": ["f32"], "isolate": False, "framework": "numpy"}
    return verify(reference, kernel, inputs=inputs, **usual | more)


def watching(function):
    calls = []

    def kernel(*args, **keywords):
        calls.append((args, keywords))
        return function(*args, **keywords)

    return kernel, calls


def failed(report):
    return {each["detail"] for each in report.record["tried"] if each["outcome"] == "mismatch"}


def test_a_pass_has_tried_each_axis_at_tile_edges_and_each_input_as_a_view():
    kernel, calls = watching(np.matmul)
    report = hunt(product, kernel)
    assert report.match and "from k=1 to 65539" in str(report)
    sizes = [(*a.shape, b.shape[1]) for (a, b), _ in calls]
    assert len(set(sizes[0])) == 3 and (4, 4, 4) in sizes
    for axis in zip(*sizes, strict=True):
        assert {1, 31, 33, 127, 128, 129, 4096} <= set(axis)
    assert max(m * k * n for m, k, n in sizes) < 1 << 25
    assert all(any(not args[at].flags.c_contiguous for args, _ in calls) for at in (0, 1))


def test_groups_literals_ranges_and_functions_make_the_inputs(brief):
    def reference(x, codes, mask, shift, groups):
        return np.where(mask, x + shift, codes * groups)

    inputs = {
        "x": "(g 4) d",
        "codes": "d @int16 -2..d",
        "mask": "d @bool",
        "shift": lambda sizes, rng: rng.normal(size=sizes["d"]),
        "groups": lambda sizes, rng: sizes["g"],
    }
    kernel, calls = watching(reference)
    assert hunt(reference, kernel, inputs, sizes={"d": [5, 40]}, dtypes=["f16"]).match
    assert {args[0].shape[1] for args, _ in calls} == {5, 40}
    for (x, codes, mask, shift, groups), _ in calls:
        assert len(x) == 4 * groups and -2 <= codes.min() <= codes.max() < x.shape[1]
        assert [each.dtype for each in (x, codes, mask, shift)] == ["f2", "i2", "?", "f2"]


def test_a_failure_is_shrunk_and_has_its_line(brief):
    report = hunt(product, short_product)
    (cause, *_), found = report.causes, report.record["findings"][0]
    assert (cause.id, cause.source.text) == ("partial-sum", "return np.matmul(a, b)")
    assert found["sizes"]["k"] == 33 and max(found["sizes"]["m"], found["sizes"]["n"]) < 10


def test_a_fault_of_one_view_is_found(brief):
    def kernel(a, b):
        return a @ (b.T.reshape(b.shape) if b.flags.f_contiguous and min(b.shape) > 1 else b)

    report = hunt(product, kernel)
    assert failed(report) == {"transposed b"} and report.causes[0].id == "wrong-stride"


def test_hard_values_find_an_overflow(brief):
    report = hunt(softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), {"x": "m n"})
    assert report.causes[0].id == "not-finite"
    assert {"huge", "offset", "negative"} <= failed(report) and "plain" not in failed(report)


def test_values_with_no_finite_answer_are_left_out_and_never_reach_the_kernel(brief):
    kernel, calls = watching(np.exp)
    report = hunt(lambda x: np.exp(x), kernel, {"x": "n"})
    assert report.match and max(args[0].max() for args, _ in calls) < 89
    assert report.record["left_out"]["f32 values huge"] == "the reference is not finite"
    assert "values huge" in str(report).partition("not tried  ")[2]


def test_sizes_that_the_reference_refuses_are_left_out(brief):
    def pairs(x):
        return x.reshape(-1, 2).sum(-1)

    report = hunt(pairs, lambda x: x[::2] + x[1::2], {"x": "n"})
    assert report.match and "cannot reshape" in report.record["left_out"]["f32 size n=1"]


def test_each_variant_is_tried_and_may_replace_an_input(brief):
    def reference(x, bias, scale=1.0):
        return softmax(x if bias is None else x + bias, scale)

    tried = partial(hunt, reference, inputs={"x": "m 8", "bias": None})
    variants = [{}, {"scale": 0.5}, {"bias": "8"}]
    assert tried(reference, variants=variants).match
    report = tried(lambda x, bias, scale=1.0: softmax(x, scale), variants=variants)
    assert report.record["findings"][0]["found_on"] == "f32 values with bias=8 plain"
    assert report.causes[0].id == "step-skipped"


def changing(a, b):
    result = a @ b
    a[...] = 0
    return result


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (changing, "input-changed"),
        (
            lambda a, b: np.nextafter(a @ b, np.random.choice([-9e9, 9e9], len(b.T)).astype("f4")),
            "not-repeatable",
        ),
        (lambda a, b: a @ b if len(a) > 1 else 1 / 0, "raised"),
        (lambda a, b: (a @ b, a), "wrong-return"),
        (lambda a, b: None, "wrong-return"),
        (lambda a, b: (a @ b).astype("f2"), "wrong-return"),
        (lambda a, b: (a @ b).T, "wrong-shape"),
    ],
)
def test_faults_that_are_not_in_the_values(brief, kernel, cause):
    assert hunt(product, kernel, sizes={"k": 8, "n": 24}).causes[0].id == cause


def test_declines_and_the_limit_on_elements(brief):
    def kernel(x, y):
        if len(x) % 2:
            raise ValueError("odd")
        assert max(x.size, y.size) <= 300
        return x @ y

    report = hunt(product, kernel, declines=ValueError, max_elements=300)
    assert report.match and "declined" in {each["outcome"] for each in report.record["tried"]}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": None}, "needs its inputs' axes"),
        ({"inputs": {"a": "m (k", "b": "k n"}}, "brackets"),
        ({"inputs": {"a": "m,k", "b": "k n"}}, "neither an axis's name nor a size"),
        ({"inputs": {"a": "m 0", "b": "k n"}}, "neither an axis's name nor a size"),
        ({"inputs": {"a": "m k @int32", "b": "k n"}}, "need a range"),
        ({"inputs": {"a": "m k @int8 0..999", "b": "k n"}}, "cannot have int8 values"),
        ({"inputs": {"a": "m k 2..1", "b": "k n"}}, "range is empty"),
        ({"inputs": {"a": "m k", "c": "k n"}}, "reference does not take 'c'"),
        ({"inputs": {"a": "m k"}}, "reference needs 'b'"),
        ({"inputs": {"a": "m k", "b": 3}}, "the input b is a int"),
        ({"inputs": {"a": "m k", "b": lambda sizes, rng: sizes["z"]}}, "raised KeyError: 'z'"),
        ({"inputs": {"a": "m 3", "b": "4 n"}}, r"with m=\d+ n=\d+, the reference raised"),
        ({"inputs": {"a": "m 3", "b": "k n"}, "sizes": {"k": [3, 4]}}, "k=4"),
        ({"sizes": {"z": 4}}, "'z', which no input has"),
        ({"sizes": {"k": [0]}}, "the sizes of k"),
        ({"sizes": {"k": []}}, "no size"),
        ({"sizes": {"k": 1 << 30}}, "past the limit"),
        ({"causal": True}, "does not take 'causal'"),
        ({"widths": [8]}, "is for an op"),
        ({"may_change": ["c"]}, "has no input 'c'"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        hunt(product, np.matmul, **keywords)


def test_a_reference_with_no_value_on_plain_inputs_asks_for_a_range(brief):
    with pytest.raises(InputError, match="not finite"):
        hunt(lambda x: np.log(x), np.log, {"x": "n"})
    assert hunt(lambda x: np.log(x), lambda x: np.log(x), {"x": "n 0.1..2"}).match


FILE = """
import os
import numpy as np

def reference(x, mask, scale):
    print("noise")
    return {"sums": np.where(mask, x * scale, 0).sum(-1), "x": -x}

def short(x, mask, scale):
    return {"sums": np.where(mask, x * scale, 0)[:, :128].sum(-1), "x": -x}

def crashing(x, mask, scale):
    return os.abort() if x.shape == (1, 1) and scale == 3 else reference(x, mask, scale)

def mask(sizes, rng):
    return np.ones(sizes["n"], bool)
"""
FLAGS = "--json --input 'x=m n' --input mask=k.py:mask --dtype f32 --param scale=3"


def test_the_command_saves_a_failure_that_its_printed_command_repeats(cli, brief):
    Path("k.py").write_text(FILE)
    done = cli(*shlex.split(f"verify k.py:reference k.py:short {FLAGS} -o f.h5 --junit j.xml"))
    assert done.code == 1 and done.record["causes"][0]["id"] == "partial-sum"
    assert ElementTree.parse("j.xml").find(".//failure").get("message") == "partial-sum"
    again = cli(*shlex.split(done.record["saved"]["command"])[1:], "--json")
    assert again.code == 1 and again.record["check"]["sums"]["causes"] == done.record["causes"]


def test_the_command_tries_each_value_of_a_parameter_and_survives_a_crash(cli, brief):
    Path("k.py").write_text(FILE)
    flags = f"--param scale=2 {FLAGS} --size m=1"
    done = cli(*shlex.split(f"verify k.py:reference k.py:crashing {flags}"))
    (found,) = done.record["findings"]
    assert (done.code, found["causes"][0]["id"], found["params"]) == (1, "crashed", {"scale": 3})
