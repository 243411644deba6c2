"""Residuals, batchnorm and instancenorm: their inference, their refusals, and every way to run."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from accuracy_values import DTYPES
from op_support import KERNELS, bits, call, command, normal, run_to_arrays, save

import tensorop_cli
from tensorop_cli import InputError

X, IMAGES = normal(6, 40), normal(5, 3, 4, 30)
RUNNING = {"running_mean": normal(3), "running_var": normal(3, seed=1) ** 2}
ADDED = {"residual": normal(6, 40, seed=1), "weight": normal(40), "weight_offset": 1}
OF_IMAGES = {"dy": normal(*IMAGES.shape, seed=1), "weight": normal(3)}
CALLS = [
    ("layernorm", X, ADDED),
    ("rmsnorm_backward", X, ADDED | {"dy": normal(6, 40, seed=2), "dsum": normal(6, 40, seed=3)}),
    ("batchnorm", IMAGES, RUNNING),
    ("batchnorm", IMAGES, RUNNING | {"training": True}),
    ("batchnorm_backward", IMAGES, RUNNING | OF_IMAGES),
    ("batchnorm_backward", IMAGES, OF_IMAGES),
    ("instancenorm", IMAGES, {"weight": normal(3)}),
]


def assert_stored(op, x, keywords, path):
    expected = oracle.expect(op, x, **keywords)
    with h5py.File(path) as file:
        assert set(file) == set(expected)
        for name, want in expected.items():
            oracle.assert_accurate(file[name][()], want, name)


@pytest.mark.parametrize("where", [[], ["--scheduler", "local"]], ids=["threads", "dask"])
def test_a_batch_of_files_larger_than_memory(cli, where):
    if where:
        pytest.importorskip("distributed")
    lines = []
    for number, (op, x, keywords) in enumerate(CALLS):
        words = list(map(str, command(op, x, **keywords)))
        for at in (at for at, word in enumerate(words) if word.endswith(".npy")):
            words[at] = str(Path(words[at]).rename(f"{number}-{words[at]}"))
        lines.append([*words, "-o", f"{number}.h5", "--memory", "4KiB"])
    if where:
        lines = [lines[0], lines[3]]
        assert [cli(*line, *where, "--threads", 1).code for line in lines] == [0, 0]
    else:
        Path("jobs.txt").write_text("\n".join(map(shlex.join, lines)))
        assert cli("batch", "jobs.txt", "--jobs", 1).code == 0
    for number in (0, 3) if where else range(len(CALLS)):
        assert_stored(*CALLS[number], f"{number}.h5")


def test_a_chain_gives_the_bits_of_its_steps_and_passes_its_check(cli):
    sides = " ".join(f"--{n.replace('_', '-')} {save(n, v)}" for n, v in RUNNING.items())
    steps = [f"batchnorm {sides} --training", f"rmsnorm --residual {save('x', IMAGES)}"]
    _, outputs = run_to_arrays(cli, "chain", "x.npy", *steps)
    want = call("rmsnorm", call("batchnorm", IMAGES).y, residual=IMAGES)
    assert [bits(outputs[name]) for name in want._fields] == list(map(bits, want))
    np.savez("got.npz", **outputs)
    assert cli("chain", "x.npy", *steps, "--check", "got.npz").code == 0


def test_only_a_call_with_more_outputs_returns_a_longer_tuple():
    assert call("layernorm", X)._fields == ("y", "mean", "rstd")
    assert call("rmsnorm", X, weight=X[0], weight_offset=1)._fields == ("y", "rstd")
    assert call("batchnorm", IMAGES, **RUNNING)._fields == ("y", "mean", "rstd")
    assert type(call("layernorm", X, residual=X)) is tensorop_cli.AddedNormalized
    assert call("rmsnorm", X, residual=X)._fields == ("y", "rstd", "sum")
    assert call("batchnorm", IMAGES, **RUNNING, training=True)._fields[3:] == tuple(RUNNING)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_sum_is_the_nearest_with_ties_to_even(kernel, dtype):
    x, residual = (normal(40, 70, dtype=dtype, seed=seed) for seed in (0, 1))
    assert bits(call("rmsnorm", x, residual=residual, kernel=kernel).sum) == bits(x + residual)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_residual_far_below_the_last_place_of_x_is_normalised(kernel):
    y = call("layernorm", np.full(X.shape, 1e30, X.dtype), residual=X, kernel=kernel).y
    oracle.assert_accurate(y, oracle.expect("layernorm", X)["y"])


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        ("rmsnorm bf16[?,8] --residual f32[4,?]", {"y": [4, 8], "rstd": [4], "sum": [4, 8]}),
        ("layernorm-backward f32[...] --dy f32[?,8] --dsum f32[4,?]", {"dx": [4, 8]}),
        ("instancenorm f32[2,?,5] --bias f32[3]", {"y": [2, 3, 5], "mean": [2, 3], "rstd": [2, 3]}),
        (
            "batchnorm f32[?,5,?] --format nhwc --running-mean f32[?] --running-var f32[3]",
            {"y": [None, 5, 3], "mean": [3], "rstd": [3]},
        ),
        ("batchnorm f32[...] --weight f32[3]", {"y": None, "mean": [3], "rstd": [3]}),
        ("batchnorm f32[7] --like onnx", {"y": [7], "mean": [1], "rstd": [1]}),
        ("permute f32[2,?,4] --like onnx", {"y": [4, None, 2]}),
        ("permute f32[...] --like onnx", {"y": None}),
    ],
)
def test_inference_with_no_data(cli, line, outputs):
    found = cli(*line.split(), "--json").record["outputs"]
    assert {name: each["shape"] for name, each in found.items()} == outputs


@pytest.mark.parametrize(
    ("op", "x", "keywords", "said"),
    [
        ("layernorm", X, {"residual": X[0]}, r"residual has shape \(40,\)"),
        ("rmsnorm_backward", X, {"dy": X, "dsum": X.T}, "dsum has shape"),
        ("rmsnorm", X, {"weight_offset": 1}, "no weight"),
        ("rmsnorm", X, {"weight": X[0], "weight_offset": np.inf}, "out of range"),
        ("batchnorm", IMAGES, {"running_var": normal(3)}, "running_var was given alone"),
        ("batchnorm", IMAGES, RUNNING | {"running_mean": normal(4)}, "running_mean has shape"),
        ("batchnorm", IMAGES, RUNNING | {"running_var": np.array([1, -2.0, 3])}, r"-2 at \[1\]"),
        ("batchnorm_backward", IMAGES, RUNNING | OF_IMAGES | {"running_var": -np.ones(3)}, "-1 at"),
        ("batchnorm", IMAGES, {"momentum": 1.5}, "out of range"),
        ("batchnorm", normal(1, 3), RUNNING | {"training": True}, "1 value in each channel"),
        ("batchnorm", X[0], {}, "batchnorm needs a sample axis"),
        ("instancenorm", X[0], {}, "instancenorm needs a sample axis"),
        ("layernorm", normal(2, 3, 6), {"weight": normal(3, 1, 6), "like": "onnx"}, "broadcast"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, op, x, keywords, said):
    with pytest.raises(InputError, match=said):
        call(op, x, **keywords)
    argv = command(op, x, **keywords)
    before = set(Path().iterdir())
    assert cli(*argv, "-o", "out.h5").code == 2
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("like", [None, "torch", "megengine", "onnx", "ascend"])
@pytest.mark.parametrize("momentum", [None, 0.25])
def test_each_frameworks_update(like, momentum):
    taken = 0.1 if momentum is None else 0.75 if like in ("onnx", "megengine") else 0.25
    got = call("batchnorm", IMAGES, **RUNNING, training=True, momentum=momentum, like=like)
    wide = IMAGES.astype(float)
    new = wide.mean((0, 2, 3)), wide.var((0, 2, 3), ddof=int(like != "onnx"))
    for found, old, batch in zip(got[3:], RUNNING.values(), new, strict=True):
        np.testing.assert_allclose(found, (1 - taken) * old.astype(float) + taken * batch, 2e-7)


@pytest.mark.parametrize("memory", [1024, "1MiB"])
@pytest.mark.parametrize("shape", [(2, 1, 6), (3, 6), (2, 3, 1)])
def test_onnx_broadcasts_a_weight_to_x(shape, memory):
    x, dy, weight = normal(2, 3, 6), normal(2, 3, 6, seed=1), normal(*shape, seed=2)
    flags = {"weight": weight, "like": "onnx", "memory": memory}
    h = oracle.expect("layernorm", x)["y"].value
    np.testing.assert_allclose(call("layernorm", x, **flags).y, (h * weight).astype(float), 2e-7)
    got = call("layernorm_backward", x, dy=dy, **flags)
    dx = oracle.expect("layernorm_backward", x, dy=dy.astype(float) * weight)["dx"]
    oracle.assert_accurate(got.dx, dx)
    shared = tuple(axis for axis, size in enumerate((1, *shape)[-3:]) if size == 1)
    np.testing.assert_allclose(got.dweight, (h * dy).sum(shared).astype(float).reshape(shape), 2e-7)


@pytest.mark.parametrize("like", [None, "torch", "onnx"])
def test_onnx_gives_rmsnorm_the_dtype_of_its_scale(like):
    x, weight = X.astype(np.float16), normal(40)
    out_dtype = "float32" if like == "onnx" else None
    want = oracle.expect("rmsnorm", x, weight=weight, out_dtype=out_dtype)["y"]
    oracle.assert_accurate(call("rmsnorm", x, weight=weight, eps=1e-5, like=like).y, want)
    assert call("rmsnorm", x, weight=weight, like=like, out_dtype="f64").y.dtype == np.float64


def test_a_probe_has_further_inputs_only_when_asked(cli):
    def inputs(*flags):
        return set(cli("probe", *flags, "-f", "--json").record["probes"][0]["inputs"])

    assert inputs("rmsnorm", "--weight-offset", 1) == {"x", "weight"}
    assert inputs("rmsnorm", "--with", "residual") == {"x", "weight", "residual"}
    assert "no further input 'dsum'" in cli("probe", "rmsnorm", "--with", "dsum").stderr


@pytest.mark.parametrize(
    ("op", "count"), [("batchnorm", "3 of 3 channels"), ("instancenorm", "15 of 15 groups")]
)
def test_a_mismatch_counts_what_the_op_normalises(cli, op, count):
    np.save("x.npy", IMAGES)
    assert count in cli(op, "x.npy", "--check", "x.npy").stdout
