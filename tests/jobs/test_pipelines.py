"""What scripts rely on: --strict, --junit, --rename, relative_l2 and a batch's summary."""

import json
import os
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from store_support import in_tmp_path, save_plainly, values  # noqa: F401

from tensorop_cli.cli.junit import JunitCase, check_junit_path, write_junit
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.renames import RenameRule

X = values(6, 40)


def compared(cli, got, want, *flags):
    np.save("got.npy", got)
    np.save("want.npy", want)
    return cli("compare", "got.npy", "want.npy", "--json", *flags).record["tensors"][0]


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_relative_l2(cli, scale):
    want, got = X.astype(float), (X + values(6, 40, seed=1) / 100).astype(float)
    found = compared(cli, got * scale, want * scale, "--memory", "2KiB")["relative_l2"]
    assert found == pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want), rel=1e-11)


@pytest.mark.parametrize(
    ("got", "want", "distance"),
    [
        ([0.0], [0.0], 0),
        ([1.0], [0.0], "inf"),
        ([np.nan, 1], [1.0, 1], "inf"),
        ([np.nan, np.inf, 3], [np.nan, np.inf, 2], 0.5),
        ([3, 5], [3, 4], 0.2),
        ([3 + 5j], [3 + 4j], 0.2),
    ],
)
def test_relative_l2_at_the_edges(cli, got, want, distance):
    assert compared(cli, got, want)["relative_l2"] == distance


@pytest.mark.parametrize("integer", [2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**64 - 1])
def test_a_large_integer_is_not_rounded_to_meet_a_float(cli, integer):
    sides = np.array([integer]), np.array([float(integer)])
    for got, want in (sides, sides[::-1]):
        found = compared(cli, got, want, "--ulps", 0)
        assert not found["match"]
        assert found["max_abs"]["error"] == abs(integer - Fraction(float(integer)))
        assert integer in (found["max_abs"]["got"], found["max_abs"]["want"])


def test_shapes_that_differ_by_axes_of_size_1(cli):
    same, other = compared(cli, X[None], X), compared(cli, X[:, None] + 1, X)
    assert (same["match"], same["mismatches"], other["mismatches"]) == (False, 0, X.size)
    assert (
        "shape" in same["problem"]
        and "apart from that" in cli("compare", "got.npy", "want.npy").stdout
    )
    assert "mismatches" not in compared(cli, X.T, X)


def test_the_first_mismatch_in_natural_order_among_many_keys(cli):
    want = {f"layer{n}": X[0] for n in range(300)}
    save_plainly("want.safetensors", want)
    save_plainly("got.safetensors", want | {"layer10": X[1], "layer7": X[1], "layer299": X[1]})
    words = "compare", "got.safetensors", "want.safetensors"
    assert cli(*words).stdout.splitlines()[-1].endswith("want.safetensors:layer7")
    tensors = cli(*words, "--json").record["tensors"]
    assert [n for n, each in enumerate(tensors) if not each["match"]] == [7, 10, 299]


@pytest.mark.parametrize(
    ("rule", "key", "new"),
    [
        ("a=b", "a", "b"),
        ("a=b", "ab", None),
        ("a=b", "a.w", "b.w"),
        ("module.=", "module.a", "a"),
        ("module=", "module/a", "a"),
        ("blk.*.norm=layers.*.ln", "blk.12.norm.weight", "layers.12.ln.weight"),
        ("*.w=*.weight", "a.wide.w", "a.wide.weight"),
        ("*_*=*/*", "a_b.c", "a/b.c"),
        ("*=m.*", "a.b", "m.a.b"),
        ("[0]=b", "0", None),
    ],
)
def test_a_rule(rule, key, new):
    assert RenameRule.parse(rule).applied(key) == new


def test_rename(cli):
    np.savez("a.npz", **{"blk.0.g": X, "blk.1.g": -X})
    np.savez("b.npz", **{"layers.0.weight": X, "layers.1.weight": -X})
    words = "compare", "a.npz", "b.npz", "--json", "--rename"
    record = cli(*words, "blk.*=layers.*", "--rename", "*.g=*.weight", "--rename", "no=ne").record
    assert record["match"] and record["tensors"][1]["got"]["ref"] == "a.npz:blk.1.g"
    assert record["warnings"] == ["--rename no=ne fits no key of a.npz"]
    assert [cli(*words, rule).code for rule in ("blk", "a=*", "blk.*=one")] == [2, 2, 2]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("compare a.npz a.npz", 1),
        ("compare a.npz:x a.npz:x", 0),
        ("inspect a.npz:big --risk f16", 1),
        ("inspect a.npz:x --risk bf16", 0),
        ("norm a.npz:big --out-dtype f16 -f -o y.npy", 1),
        ("permute a.npz:x --dims 0,1 --check d.npz", 1),
        ("norm a.npz:x", 0),
        ("", 1),
    ],
)
def test_strict(cli, line, code):
    np.savez("a.npz", x=X, big=X * 1e4, words=np.array(["a"]))
    np.savez("d.npz", y=X, unknown=X)
    Path("jobs.txt").write_text(line)
    for words in filter(
        None, (line.split(), ["batch", "jobs.txt"], ["batch", "jobs.txt", "--json"])
    ):
        assert (cli(*words).code, cli(*words, "--strict").code) == (0, code)


def test_junit_and_the_summary(cli):
    np.savez("a.npz", x=X, y=X / np.sqrt((X * X).mean(1, keepdims=True)))
    lines = ["rmsnorm a.npz:x --check a.npz:y", "layernorm a.npz:x --check a.npz:y"]
    Path("jobs.txt").write_text("\n".join([*lines, "norm 'no<&>.npy' -o b.npy", "norm b.npy"]))
    done = cli("batch", "jobs.txt", "--junit", "out.xml")
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == list("4111")
    assert [[each.tag for each in case] for case in suite] == [
        [],
        ["failure"],
        ["error"],
        ["skipped"],
    ]
    assert suite[2].get("name") == "line 3: norm no<&>.npy" and "MISMATCH" in suite[1][0].text
    assert "mismatched: line 2 (a.npz:x, dump a.npz:y)\nfailed: line 3 (no<&>.npy)" in done.stdout
    hidden = cli(*lines[0].split(), "--json").record["check"]["y"]["not_shown"]
    caveats = [line for line in done.stdout.splitlines() if line.startswith("not shown by the")]
    assert hidden and all(cause in "".join(caveats) for cause in hidden)


@pytest.mark.parametrize("line", ["batch jobs.txt", "verify norm k.py:f --dtype f32 --width 8"])
def test_junit_in_the_home_folder(cli, monkeypatch, tmp_path, line):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("jobs.txt").write_text("norm f32[2,3]")
    Path("k.py").write_text("def f(x): return x")
    cli(*line.split(), "--junit=~/out.xml")
    assert ElementTree.parse("out.xml").find("testsuite/testcase") is not None


def test_junit_holds_any_text_and_replaces_only_its_own_kind():
    write_junit("a.xml", "s", [JunitCase("a\0\udcff]]>", "failure", "\x1b", "é<")])
    case = ElementTree.parse("a.xml").find("testsuite/testcase")
    assert (case.get("name"), case[0].get("message"), case[0].text) == (
        r"a\x00\udcff]]>",
        r"\x1b",
        "é<",
    )
    check_junit_path("a.xml")
    Path("jobs.json").write_text(json.dumps([1]))
    for path in ("jobs.json", "", os.curdir, "absent/a.xml"):
        with pytest.raises(InputError, match="--junit"):
            check_junit_path(path)


@pytest.mark.parametrize("backend", ["numpy", "cupy"])
def test_an_unknown_kernel_is_refused_on_a_layout_too(cli, backend):
    done = cli("norm", "f32[2,3]", "--kernel", "fastest", "--backend", backend)
    assert (done.code, "no kernel 'fastest'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("scale", "risks"),
    [(1e-9, ["value-underflow"]), (1e-4, ["square-underflow"]), (1e-2, []), (0, [])],
)
def test_the_risk_of_underflow(cli, scale, risks):
    x = X / np.float32(50) * np.float32(scale)
    np.save("x.npy", x)
    found = cli("inspect", "x.npy", "--risk", "f16", "--json").record["tensors"][0]["risk"]
    assert [each["id"] for each in found["risks"]] == risks
    exact, in_half = (np.square(x.astype(dtype)).sum(dtype=float) for dtype in (float, "f2"))
    assert (abs(in_half - exact) > 0.1 * exact) == bool(risks)
    if risks:
        assert found["risks"][0]["value"] == pytest.approx(np.sqrt((x * x).mean(1).min()), rel=1e-5)
