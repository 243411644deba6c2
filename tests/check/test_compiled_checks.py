"""The compiled passes give the verdicts and figures of the NumPy code, which defines them."""

import json

import numpy as np
import pytest
from accuracy_values import DTYPES
from op_support import normal, save

from tensorop_cli.check import lazy, sweep, verdicts
from tensorop_cli.core.records import as_record
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.jobs.selftest import SAMPLE_CALLS
from tensorop_cli.native.cpu.library import runnable
from tensorop_cli.tensors.memory import array_tensor

pytestmark = pytest.mark.skipif(not runnable(), reason="the compiled core is not built")


def assert_alike(got, want, where="record"):
    """Sums are taken in another order, so a right value may differ in its last few bits."""
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_alike(got[key], want[key], f"{where}.{key}")
    elif isinstance(want, list):
        assert len(got) == len(want), where
        for pair in zip(got, want, strict=True):
            assert_alike(*pair, where)
    elif isinstance(want, float):
        assert got == pytest.approx(want, rel=1e-5 if "error" in where else 1e-9, nan_ok=True), (
            where
        )
    else:
        assert got == want, where


def spoilt(values, how):
    """A copy with some wrong values."""
    values, rng = values.copy(), np.random.default_rng(1)
    flat = values.reshape(-1)
    if how == "scattered":
        flat[rng.integers(0, flat.size, 40)] += 3
    elif how == "dense":
        flat *= rng.choice([1, 1.25, -1], flat.size).astype(values.dtype)
    elif how == "tail":
        flat[flat.size * 6 // 7 :] = 0
    elif how == "columns":
        values[..., 1::5] = 7
    elif how == "not finite":
        flat[rng.integers(0, flat.size, 3)] = np.nan, np.inf, -np.inf
    return values


FAULTS = ("none", "scattered", "dense", "tail", "columns", "not finite")
SHAPES = ((37, 2051), (25001, 3), (1, 90001), (3, 5, 70, 67))


@pytest.mark.parametrize("call", SAMPLE_CALLS, ids=str)
def test_every_op(call, monkeypatch):
    monkeypatch.setattr(lazy, "LEAST_ELEMENTS", 16)
    # So that an output which passes is swept too.
    monkeypatch.setattr(verdicts, "whole_sample", lambda *_: None)
    job = call.job(Settings.read({"threads": 1}))
    dumps = []
    for name, tensor in run_op(job).found.outcome.tensors.items():
        dtype, carried = tensor.layout.dtype, tensor.load()
        if dtype.is_float and carried.size:
            dtype.round_into(carried, spoilt(dtype.widened(carried), "scattered"))
        dumps.append((name, array_tensor(carried, dtype)))
    records = []
    for most_eager in (0, np.inf):
        monkeypatch.setattr(sweep, "_MOST_EAGER_ELEMENTS", most_eager)
        checks = run_op(job._replace(checks=tuple(dumps), explains=False)).found.checks
        records.append(json.loads(json.dumps(as_record({n: c.verdict for n, c in checks.items()}))))
    if call.dtype.itemsize == 8:
        # There, the errors of right values are those last bits.
        kept = ("match", "mismatches", "mismatched_rows", "where", "ill_conditioned_rows")
        records = [{name: [each[name][key] for key in kept] for name in each} for each in records]
    assert_alike(*records)


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "fault", "memory"),
    [
        ("layernorm", SHAPES[0], "bf16", "none", "256MiB"),
        ("layernorm", SHAPES[1], "f32", "tail", "256MiB"),
        ("layernorm", SHAPES[2], "f32", "none", "8MiB"),
        ("rmsnorm", SHAPES[2], "f16", "not finite", "8MiB"),
        ("softmax --dim 0", (2100, 40), "bf16", "scattered", "8MiB"),
        ("groupnorm --groups 2", (3, 6, 70, 67), "f32", "columns", "8MiB"),
        ("groupnorm --groups 2 --format nhwc", (3, 70, 67, 6), "f32", "tail", "256MiB"),
    ],
)
def test_checks_with_their_causes(cli, op, shape, dtype, fault, memory):
    words = [*op.split(), save("x", normal(*shape, dtype=DTYPES[dtype])), "--memory", memory]
    assert cli(*words, "-o", "y.bin").code == 0
    dump = save("y", spoilt(np.fromfile("y.bin", DTYPES[dtype]).reshape(shape), fault))
    want, *others = (
        cli(*words, "--check", dump, "--kernel", kernel, "--json").record["check"]
        for kernel in ("array", *runnable())
    )
    assert want["y"]["match"] == (fault == "none")
    for got in others:
        assert_alike(got, want)


@pytest.mark.parametrize("axes", [(0,), (0, 1)])
def test_a_wrong_axis_is_named_in_a_large_tensor(cli, axes):
    x = normal(4100, 1025, dtype=float)
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    x, y = save("x", x.astype(np.float32)), save("y", y.astype(np.float32))
    record = cli("layernorm", x, "--check", y, "--json").record
    assert [cause["id"] for cause in record["check"]["y"]["causes"]] == ["wrong-axis"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, DTYPES, strict=True)), ids=str)
def test_comparisons(cli, monkeypatch, shape, dtype, fault):
    values = (normal(*shape, dtype=float) / 4096).astype(DTYPES[dtype])
    values.flat[::11] = 0
    words = ["compare", save("a", spoilt(values, fault)), save("b", values), "--json"]
    words += ["--memory", "8MiB", *(["--ulps", "2"] * (fault in FAULTS[2:4]))]
    assert_same_on_every_build(cli, monkeypatch, words, "tensors")


@pytest.mark.parametrize("fault", ["none", "tail", "not finite"])
@pytest.mark.parametrize(
    ("dtype", "scale"), [*((name, 1) for name in DTYPES), ("f64", 1e300), ("f64", 1e-320)]
)
def test_statistics(cli, monkeypatch, dtype, scale, fault):
    values = spoilt((normal(90001, dtype=float) * scale).astype(DTYPES[dtype]), fault)
    words = ["inspect", save("x", values), "--stats", "--json", "--memory", "8MiB"]
    assert_same_on_every_build(cli, monkeypatch, words, "tensors")


def assert_same_on_every_build(cli, monkeypatch, words, field):
    records = []
    for builds in ((), *((build,) for build in runnable())):
        monkeypatch.setattr("tensorop_cli.native.cpu.library.runnable", lambda own=builds: own)
        records.append(cli(*words).record[field])
    for got in records[1:]:
        assert_alike(got, records[0])
