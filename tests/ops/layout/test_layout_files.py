"""Layout ops and chains on files: what they read, how they write, and the memory they take."""

import os
import tracemalloc
from collections import Counter

import numpy as np
import oracle
import pytest
from op_support import bits, normal, run_to_arrays, save


@pytest.fixture
def traffic(monkeypatch):
    """Counts the calls that read and write files at an offset, and the bytes that they read."""
    counts = Counter()

    def counted(name, function):
        def call(*args):
            result = function(*args)
            counts["calls"] += 1
            if "read" in name:
                counts["read"] += result if isinstance(result, int) else len(result)
            return result

        return call

    for name in ("pread", "preadv", "pwrite", "pwritev"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    # The compiled loop makes the same calls out of sight, so every run is left to Python.
    monkeypatch.setattr("tensorop_cli.tensors.flat.move_runs", lambda *_: 0)
    return counts


def test_a_slice_is_a_view_and_reads_little(cli, traffic):
    x = normal(64, 64, 256)
    ref = f"{save('x', x)}[5,:,::-2]"
    record, written = run_to_arrays(cli, "reshape", ref, "--to", "8,8,128")
    assert bits(written["y"]) == bits(x[5, :, ::-2].reshape(8, 8, 128))
    assert record["inputs"]["x"]["strides"] == [256, -2]
    assert record["inputs"]["x"]["offset"] == 5 * 64 * 256 + 255
    assert record["outputs"]["y"]["view"] is True
    assert x[5].nbytes / 2 <= traffic["read"] <= 2 * x[5].nbytes


@pytest.mark.parametrize("line", ["reshape --to -1", "broadcast --to 9,512,512", "norm --dry-run"])
def test_values_are_not_read_until_they_are_needed(cli, traffic, line):
    op, *flags = line.split()
    assert cli(op, save("x", normal(512, 512)), *flags).code == 0
    assert 0 < traffic["read"] < 16384


@pytest.mark.parametrize("stored", ["permuted", "fortran"])
def test_a_transpose_larger_than_the_budget_moves_in_blocks(cli, traffic, stored):
    x = normal(1024, 1024)
    if stored == "permuted":
        argv = "permute", save("x", x.T.copy()), "--dims", "1,0"
    else:
        argv = "reshape", save("x", np.asfortranarray(x)), "--to", "1024,1024"
    assert cli(*argv, "--memory", "1MiB", "-o", "y.npy").code == 0
    assert bits(np.load("y.npy")) == bits(x)
    assert 0 < traffic["calls"] < x.size / 32
    assert traffic["read"] >= x.nbytes


def test_a_chain_stays_within_its_budget(cli):
    x = normal(8, 512, 512)
    steps = "permute --dims 2,1,0", "reshape --to 512,-1", "layernorm", "norm --p 1 --dim 0"
    # Once on a small slice, so that no import is counted.
    assert cli("chain", f"{save('x', x)}[:1,:2]", *steps, "-o", "small.npy", "-q").code == 0
    tracemalloc.start()
    try:
        outcome = cli("chain", "x.npy", *steps, "--memory", "1MiB", "-o", "y.npy", "-q")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcome.code == 0, outcome.stderr
    assert peak < 2**20
    rows = x.T.reshape(512, -1).astype(np.float64)
    normalised = (rows - rows.mean(1)[:, None]) / np.sqrt(rows.var(1)[:, None] + 1e-5)
    np.testing.assert_allclose(np.load("y.npy"), np.abs(normalised).sum(0)[None], rtol=2e-7)


@pytest.mark.parametrize(("op", "to"), [("reshape", [3, -1]), ("broadcast", [4, 2, 3])])
@pytest.mark.parametrize("dtype", ["int64", "int8", ">i4"])
def test_a_shape_from_a_tensor(cli, op, to, dtype):
    x = normal(2, 3)
    want = x.reshape(to) if op == "reshape" else np.broadcast_to(x, to)
    argv = op, save("x", x), "--to-from", save("to", np.array(to, dtype))
    assert bits(run_to_arrays(cli, *argv)[1]["y"]) == bits(want)
    assert cli(*argv, "--dry-run", "--json").record["outputs"]["y"]["shape"] == list(want.shape)


def test_out_dtype_makes_a_layout_op_a_dense_copy(cli):
    x = normal(2, 3)
    argv = "permute", save("x", x), "--dims", "1,0", "--out-dtype"
    record, written = run_to_arrays(cli, *argv, "f16")
    assert bits(written["y"]) == bits(x.T.astype(np.float16))
    assert (record["outputs"]["y"]["view"], record["outputs"]["y"]["strides"]) == (False, [2, 1])
    assert cli(*argv, "f32", "--json").record["outputs"]["y"]["view"] is True
    assert cli("reshape", "x.npy", "--to", 6, "--copy", "never", "--out-dtype", "f16").code == 1


@pytest.mark.parametrize(
    ("stored", "out", "statistics"), [("f4", "f64", "float64"), ("f8", "f16", "float32")]
)
def test_the_statistics_follow_the_dtype_of_y(cli, stored, out, statistics):
    ref = save("x", normal(2, 3, dtype=stored))
    _, written = run_to_arrays(cli, "layernorm", ref, "--out-dtype", out)
    assert written["mean"].dtype == written["rstd"].dtype == statistics


@pytest.mark.parametrize(("largest", "warnings"), [(2**53 - 1, 0), (2**53 + 1, 1)])
def test_integers_that_float64_cannot_hold_get_a_warning(cli, largest, warnings):
    x = np.array([largest, 3])
    record, written = run_to_arrays(cli, "norm", save("x", x))
    assert len(record["warnings"]) == warnings
    oracle.check("norm", x, {}, written["y"])
    record, written = run_to_arrays(cli, "permute", "x.npy", "--dims", 0)
    assert (record["warnings"], bits(written["y"])) == ([], bits(x))
