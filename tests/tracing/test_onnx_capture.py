"""`tensorop capture`, on graphs that are named as PyTorch's exporter names them."""

import os
import resource

import h5py
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper, parser
from store_support import snapshot, start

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


def written(graph, opset, more="", weights=()):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {graph}')
    if more:
        header = f'<domain: "own", opset_import: ["": {opset}]>'
        model.functions.append(parser.parse_function(header + more))
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in dict(weights).items())
    onnx.save(model, "m.onnx")


def output_of(cli, x, model="m.onnx"):
    np.save("x.npy", x)
    done = cli("capture", model, "--input", "x=x.npy", "-o", "t.h5")
    assert done.code == 0, done.stderr
    with h5py.File("t.h5") as file:
        return file["calls/000000/outputs/y"][()]


# More nodes than run at once, so that what is made before them crosses to another part.
FILLER = "\n".join(f"unused{n} = Neg(x)" for n in range(20))


@pytest.mark.parametrize(
    "name", ["FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ", "BFLOAT16", "INT4", "STRING", "INT64"]
)
@pytest.mark.parametrize("x", [[-2, 1, 3], -2, []], ids=str)
def test_a_value_of_any_dtype_crosses_between_parts(cli, name, x):
    to, x = getattr(TensorProto, name), np.array(x, np.float32)
    body = f"narrow = Cast<to={to}>(x) {FILLER} y = Cast<to=1>(narrow)"
    written(f"g (float[] x) => (float[] y) {{ {body} }}", 21)
    np.testing.assert_array_equal(output_of(cli, x), x, strict=True)
    if name != "STRING" and x.size:
        np.save("x.npy", x.astype(np.int8) if "INT" in name else x)
        assert cli("compare", "t.h5:calls/000001/outputs/0", "x.npy", "--atol=0").code == 0


@pytest.mark.parametrize(
    ("make", "take"),
    [("SequenceConstruct", "ConcatFromSequence<axis=0>"), ("Optional", "OptionalGetElement")],
)
def test_sequences_and_optionals_cross_between_parts(cli, make, take):
    written(
        f"g (float[] x) => (float[] y) {{ n = Neg(x) s = {make}(n) {FILLER} y = {take}(s) }}", 21
    )
    np.testing.assert_array_equal(output_of(cli, X), -X)


def test_a_bfloat16_input_and_narrow_weights_behind_links(cli):
    codes, halves = np.arange(-8, 8).astype(ml_dtypes.int4), GAIN.astype(ml_dtypes.bfloat16)
    body = "a = Cast<to=1>(x) b = DequantizeLinear(q, s) c = Cast<to=1>(h) y = Sum(a, b, c)"
    weights = {"q": codes, "s": np.float32(0.5), "h": halves}
    written(f"g (bfloat16[16] x) => (float[16] y) {{ {body} }}", 21, weights=weights)
    os.mkdir("snapshot")
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "data"}
    onnx.save(onnx.load("m.onnx"), "blob", **external)
    os.rename("data", "other blob")
    os.symlink("../blob", "snapshot/m.onnx")
    halves.tofile("x.bin")
    words = "capture", "snapshot/m.onnx", "--input", "x=x.bin@bf16:16", "-o", "t.h5"
    done = cli(*words)
    assert done.code == 2 and "cannot read q of" in done.stderr
    os.symlink("../other blob", "snapshot/data")
    assert cli(*words).code == 0
    with h5py.File("t.h5") as file:
        want = 2 * halves.astype(np.float32) + np.arange(-8, 8) / 2
        np.testing.assert_array_equal(file["calls/000000/outputs/y"], want)


BATCHNORM = "BatchNormalization{}(x, w, b, m, v)"


@pytest.mark.parametrize(
    ("opset", "node", "shape", "op"),
    [
        (12, "y, a, c, d, e = " + BATCHNORM.format(""), (4,), "batchnorm"),
        (12, "y = " + BATCHNORM.format(""), (4,), "batchnorm"),
        (15, "y, a, c = " + BATCHNORM.format("<training_mode=1>"), (4,), "batchnorm"),
        (7, "y = " + BATCHNORM.format("<spatial=0>"), (4, 4), None),
        (17, "y = own.LayerNormalization(x, w)", (4,), None),
        (17, "y = LayerNormalization<axis=1>(x, w, b)", (4, 4), "layernorm"),
        (23, "y = RMSNormalization<epsilon=0.5>(x, w)", (4,), "rmsnorm"),
        (21, "y = GroupNormalization<num_groups=2>(x, w, b)", (4,), "groupnorm"),
        (7, "y = InstanceNormalization(x, w, b)", (4,), "instancenorm"),
        (11, "y = LogSoftmax(x)", (4,), None),
    ],
)
def test_an_honest_node_is_replayed_as_what_it_is_or_not_at_all(cli, opset, node, shape, op):
    weights = {name: RANDOM.uniform(0.5, 1.5, shape).astype(np.float32) for name in "wbmv"}
    graph = f"g (float[5,4,4] x) => (float[] y) {{ {node} z = Softmax<axis=2>(x) }}"
    own = "LayerNormalization (x, w) => (y) { y = Mul(x, w) }" * ("own." in node)
    written(graph, opset, own, weights)
    output_of(cli, X.reshape(5, 4, 4))
    report = audit("t.h5")
    assert report.match and not report.record["warnings"], report
    assert [each["op"] for each in report.record["layers"]] == [op, "softmax", None]


@pytest.mark.parametrize("room", [0.02, 0.9])
def test_a_full_disk_gives_one_line_and_keeps_the_old_trace(cli, room):
    """A limit on file size stands in for a full disk."""
    limit, before = int(room * os.path.getsize(captured(cli, "m"))), snapshot()
    job = start(
        *("capture", "m.onnx", "--input", "x=x.npy", "-fo", "m.h5"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert job.communicate()[1] == b"error: cannot write m.h5: File too large\n"
    assert job.returncode == 3 and snapshot() == before


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_rms", [False, True])
def test_a_skip_normalization_is_replayed_on_its_sum(cli, is_rms, dtype):
    kind = "SkipSimplifiedLayerNormalization" if is_rms else "SkipLayerNormalization"
    names = ["x", "skip", "gain", *["shift"] * (not is_rms), "bias"]
    held = {"skip": X[None, ::-1], "gain": GAIN, "shift": X[0], "bias": X[1]}
    weights = [numpy_helper.from_array(held[name].astype(dtype), name) for name in names[1:]]
    node = helper.make_node(kind, names, ["y"], domain="com.microsoft", epsilon=0.01)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = ([helper.make_tensor_value_info(n, element, (1, *X.shape))] for n in "xy")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "skip", x, y, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "m.onnx")
    np.save("x.npy", X[None].astype(dtype))
    assert cli("capture", "m.onnx", "--input", "x=x.npy", "-o", "t.h5").code == 0
    layer = audit("t.h5").record["layers"][0]
    assert (layer["op"], layer["verdict"]) == ("rmsnorm" if is_rms else "layernorm", "ok")


def test_an_export_is_audited_against_its_live_model(cli):
    torch = pytest.importorskip("torch")

    class Blocks(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x

    layers = ((torch.nn.Linear(16, 16, False), torch.nn.LayerNorm(16)) for _ in MATRICES)
    model = Blocks(*(torch.nn.Sequential(*each) for each in layers)).requires_grad_(False)
    for (linear, norm), matrix in zip(model, MATRICES, strict=True):
        linear.weight.copy_(torch.tensor(matrix.T))
        norm.weight.copy_(torch.tensor(GAIN))
    audit(captured(cli, "honest"), model).assert_match()
    found = audit(captured(cli, "faulty", eps_at=2, turned_at=7), model).record["layers"]
    assert [each["layer"] for each in found if each["causes"]] == ["2.1", "7.0"]
