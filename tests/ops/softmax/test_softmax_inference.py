"""Inference, `--like`, bad input, chains and batches, for softmax, its relatives and normalize."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from op_support import assert_near_peer, bits, call, normal, run_to_arrays, save


def inferred(cli, *argv):
    record = cli(*argv, "--json").record
    (output,) = record["outputs"].values()
    return output["dtype"], output["shape"], record["params"]["dim"]


@pytest.mark.parametrize(
    ("argv", "wanted"),
    [
        (["softmax", "bf16[?,7]"], ("bfloat16", [None, 7], 1)),
        (["logsoftmax", "f16[...]", "--dim", -2], ("float16", None, -2)),
        (["softmax", "int32[2,3]", "--dim", 0], ("float64", [2, 3], 0)),
        (["softmax-backward", "f32[?,7]", "--dy", "f16[5,?]"], ("float32", [5, 7], 1)),
        (["softmax", "f32[2,3,4]", "--like", "torch"], ("float32", [2, 3, 4], 2)),
        (["softmax", "f32[2,3,4]", "--like", "megengine"], ("float32", [2, 3, 4], 0)),
        (["softmax", "f32[2,3,4,5]", "--like", "megengine"], ("float32", [2, 3, 4, 5], 1)),
        (["normalize", "f32[?,3,4]"], ("float32", [None, 3, 4], [2])),
        (["normalize", "f32[2,3,4]", "--like", "torch"], ("float32", [2, 3, 4], [1])),
    ],
)
def test_inference_with_no_data(cli, argv, wanted):
    assert inferred(cli, *argv) == wanted


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["softmax", "x.npy", "--dim", 2], "out of range for x of rank 2"),
        (["softmax", "x.npy", "--dim", "0,1"], "--dim"),
        (["softmax", "x.npy", "--scale", "inf"], "finite"),
        (["logsoftmax", "x.npy", "--scale", "nan"], "not a number"),
        (["softmax", "complex64[2,3]"], "complex"),
        (["softmax-backward", "x.npy"], "needs --dy"),
        (["logsoftmax-backward", "x.npy", "--dy", "x.npy[:1]"], "the shape of y is (2, 3)"),
        (["normalize", "x.npy", "--eps", "-1"], "from 0 up"),
        (["normalize", "x.npy", "--dim", "1,-1"], "twice"),
        (["normalize", "x.npy[0]", "--like", "torch"], "out of range"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, tmp_path, argv, words):
    save("x", normal(2, 3))
    outcome = cli(*argv, "-o", "y.npy")
    assert outcome.code == 2 and words in " ".join(outcome.stderr.split())
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("kernel", ["auto", "array"])
def test_like_onnx_has_no_eps_and_keeps_zero_rows(kernel):
    x = np.float32([[0, 0], [3e-20, 4e-20]])
    np.testing.assert_allclose(call("normalize", x, kernel=kernel), x * 1e12, rtol=1e-6)
    y = call("normalize", x, like="onnx", kernel=kernel)
    np.testing.assert_allclose(y, [[0, 0], [0.6, 0.8]], rtol=1e-6)


def test_like_torch_normalizes_as_pytorch_does_by_default():
    torch, x = pytest.importorskip("torch"), normal(2, 3, 4)
    peer = torch.nn.functional.normalize(torch.from_numpy(x)).numpy()
    assert_near_peer(call("normalize", x, like="torch"), peer)


@pytest.mark.parametrize(
    ("op", "node"),
    [("softmax", "Softmax"), ("logsoftmax", "LogSoftmax"), ("normalize", "LpNormalization")],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_onnx_node_tests(op, node):
    package = pytest.importorskip("onnx.backend.test.case.node")
    importlib.import_module(f"{package.__name__}.{node.lower()}")
    nodes = ((case, case.model.graph.node) for case in package._NodeTestCases)
    cases = [(case, first) for case, (first, *more) in nodes if first.op_type == node and not more]
    assert len(cases) >= 5
    for case, first in cases:
        ((x,), (want,)), names = case.data_sets[0], {"axis": "dim", "p": "p"}
        got = call(op, x, **{names[each.name]: each.i for each in first.attribute}, like="onnx")
        np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name, strict=True)


def test_a_chain_gives_the_bits_of_its_steps_and_passes_its_check(cli):
    x, dy = normal(30, 70), normal(70, 30, seed=1)
    steps = ["normalize", "permute --dims 1,0", "softmax --scale 9"]
    argv = ["chain", save("x", x), *steps, f"softmax-backward --scale 9 --dy {save('dy', dy)}"]
    y = call("softmax", call("normalize", x).T.copy(), scale=9)
    dx = call("softmax_backward", y, dy=dy, scale=9)
    assert bits(run_to_arrays(cli, *argv)[1]["dx"]) == bits(dx)
    assert cli(*argv, "--check", save("dx", dx)).code == 0
    assert cli(*argv, "--check", save("dx", dx * np.float32(1.001))).code == 1


def test_rows_split_over_a_dask_cluster_and_a_batch(cli):
    distributed = pytest.importorskip("distributed")
    x = normal(2, 30_000)
    save("x", x)
    lines = [
        "logsoftmax x.npy -o y.npy --memory 256KiB",
        "logsoftmax-backward y.npy --dy x.npy -o dx.npy --memory 256KiB",
        "normalize x.npy -o unit.npy --memory 256KiB",
    ]
    Path("jobs.txt").write_text("\n".join(lines))
    assert cli("batch", "jobs.txt").code == 0
    options = {"n_workers": 1, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(**options, protocol="tcp://", host="127.0.0.1") as cluster:
        for words in map(str.split, lines):
            path = words[words.index("-o") + 1]
            local = np.load(path)
            assert cli(*words, "--force", "--scheduler", cluster.scheduler_address).code == 0
            assert bits(np.load(path)) == bits(local)
