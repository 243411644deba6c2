"""`tensorop capture`, on graphs that are named as PyTorch's exporter names them."""

import os

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorop_cli.testing import audit, capture

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 16), np.float32)
MATRICES = RANDOM.standard_normal((10, 16, 16), np.float32) / 4
GAIN = RANDOM.uniform(0.5, 1.5, 16).astype(np.float32)


def saved(path, eps_at=None, turned_at=None):
    """Ten blocks of a matrix and a layernorm, then x added, with its nodes out of order."""
    nodes, weights, last = [], {"gain": GAIN}, "x"
    for n, matrix in enumerate(MATRICES):
        weights[f"w{n}"] = matrix.T if n == turned_at else matrix
        name, eps = f"/{n}/{n}.1/LayerNormalization", 0.1 if n == eps_at else 1e-5
        nodes += [
            helper.make_node("MatMul", [last, f"w{n}"], [f"h{n}"], f"/{n}/{n}.0/MatMul"),
            helper.make_node("LayerNormalization", [f"h{n}", "gain"], [f"n{n}"], name, epsilon=eps),
        ]
        last = f"n{n}"
    nodes.insert(0, helper.make_node("Add", [last, "x"], ["y"], "add"))
    x, y = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", 16])] for n in "xy")
    held = [numpy_helper.from_array(each, name) for name, each in weights.items()]
    graph = helper.make_graph(nodes, "blocks", x, y, held)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return path


def captured(cli, name, **faults):
    np.save("x.npy", X)
    done = cli("capture", saved(f"{name}.onnx", **faults), "--input", "x=x.npy", "-o", f"{name}.h5")
    assert done.code == 0, done.stderr
    return f"{name}.h5"


def test_the_trace_holds_the_run_and_replays(cli):
    trace = captured(cli, "m")
    (want,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})
    with h5py.File(trace) as file:
        np.testing.assert_allclose(file["calls/000000/outputs/y"], want, atol=1e-5)
    layers = audit(trace).record["layers"]
    assert [each["op"] for each in layers if each["verdict"] == "ok"] == ["layernorm"] * 10


def test_a_float16_node_is_replayed_on_what_it_read(cli):
    nodes = [helper.make_node("Mul", ["x", "x"], ["s"]), helper.make_node("Softmax", ["s"], ["y"])]
    x, y = ([helper.make_tensor_value_info(n, TensorProto.FLOAT16, X.shape)] for n in "xy")
    graph, opsets = helper.make_graph(nodes, "half", x, y), [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "m.onnx")
    np.save("x.npy", (7 + X / 8).astype(np.float16))
    assert cli("capture", "m.onnx", "--input", "x=x.npy", "-o", "t.h5").code == 0
    assert audit("t.h5").match


def test_an_lp_normalization_is_replayed(cli):
    nodes = [helper.make_node("LpNormalization", ["x"], ["y"], axis=0, p=1)]
    x, y = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, X.shape)] for n in "xy")
    graph, opsets = helper.make_graph(nodes, "lp", x, y), [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "m.onnx")
    np.save("x.npy", X)
    assert cli("capture", "m.onnx", "--input", "x=x.npy", "-o", "t.h5").code == 0
    report = audit("t.h5")
    assert report.match and "1 replayed" in str(report)


def test_two_graphs_pair_by_node(cli):
    reference = captured(cli, "reference")
    first = audit(captured(cli, "port", turned_at=8), reference).record["first_fault"]
    assert (first["layer"], first["causes"][0]["id"]) == ("/8/8.0/MatMul", "weight-transposed")


def test_an_export_pairs_with_its_pytorch_model_by_module(cli):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    blocks = (
        nn.Sequential(nn.Linear(16, 16, False), nn.LayerNorm(16, bias=False)) for _ in MATRICES
    )
    model = nn.Sequential(*blocks).requires_grad_(False)
    for (linear, norm), matrix in zip(model, MATRICES, strict=True):
        linear.weight[:], norm.weight[:] = torch.tensor(matrix.T), torch.tensor(GAIN)
    model.register_forward_hook(lambda _, given, y: y + given[0])
    with capture(model, "torch.h5"):
        model(torch.tensor(X))
    assert audit(captured(cli, "honest"), "torch.h5").match
    first = audit(captured(cli, "port", eps_at=7), "torch.h5").record["first_fault"]
    assert (first["layer"], first["causes"][0]["id"]) == ("7.1", "eps-value")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m.onnx"], "needs the input 'x'"),
        (["m.onnx", "--input", "z=x.npy"], "has no input 'z'"),
        (["m.onnx", "--input", "x=x.npy[:,:3]"], "the model takes float32 (?, 16)"),
        (["m.onnx", "--input", "x.npy"], "is not NAME=REF"),
        (["x.npy", "--input", "x=x.npy"], "is not an ONNX model"),
        (["gone.onnx"], "cannot read gone.onnx"),
    ],
)
def test_bad_usage_is_refused_and_writes_nothing(cli, words, message):
    np.save("x.npy", X)
    saved("m.onnx")
    done = cli("capture", *words, "-o", "t.h5")
    assert done.code == 2 and message in done.stderr
    assert sorted(os.listdir()) == ["m.onnx", "x.npy"]
