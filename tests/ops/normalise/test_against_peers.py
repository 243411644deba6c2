"""`--check` passes PyTorch and ONNX Runtime on residual norms, batchnorm and instancenorm."""

import numpy as np
import pytest
from accuracy_values import DTYPES
from op_support import command, normal, save

torch = pytest.importorskip("torch")
F = torch.nn.functional

TORCH = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
every_dtype = pytest.mark.parametrize("dtype", TORCH)


def drawn(dtype, *shape, seed=0, mean=0.0):
    return torch.from_numpy(normal(*shape, dtype=np.float64, seed=seed) + mean).to(TORCH[dtype])


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    short = next(name for name, each in TORCH.items() if each == value.dtype)
    return value.detach().double().contiguous().numpy().astype(DTYPES[short])


def checked(cli, op, x, got, **keywords):
    argv = command(op, as_numpy(x), **{name: as_numpy(each) for name, each in keywords.items()})
    for name, values in got.items():
        argv += ["--check", f"{name}={save(f'got_{name}', as_numpy(values))}"]
    return cli(*argv, "--json").record["check"]


def assert_passes(cli, op, x, got, **keywords):
    found = checked(cli, op, x, got, **keywords)
    assert list(found) == list(got)
    assert {name: each["causes"] for name, each in found.items() if not each["match"]} == {}
    return found


def first_cause(found):
    (verdict,) = found.values()
    assert not verdict["match"]
    return verdict["causes"][0]


def normalised(op, total, weight):
    function = F.layer_norm if op == "layernorm" else F.rms_norm
    return function(total, total.shape[-1:], weight, eps=1e-5)


@every_dtype
@pytest.mark.parametrize("op", ["layernorm", "rmsnorm"])
@pytest.mark.parametrize("mean", [0, 30])
def test_add_then_normalise_passes_as_a_rounded_sum(cli, dtype, op, mean):
    x, residual = drawn(dtype, 24, 384), drawn(dtype, 24, 384, seed=1, mean=mean)
    weight, dy, dsum = drawn(dtype, 384), *(drawn(dtype, 24, 384, seed=each) for each in (2, 3))
    total = x.requires_grad_() + residual
    y = normalised(op, total, 1 + weight.requires_grad_())
    given = {"residual": residual, "weight": weight, "weight_offset": 1}
    found = assert_passes(cli, op, x, {"y": y, "sum": total}, **given)
    assert found["y"].get("residual_sum") == (None if dtype == "f64" else "rounded")
    dx, dweight = torch.autograd.grad((y, total), (x, weight), (dy, dsum))
    got = {"dx": dx, "dweight": dweight}
    assert_passes(cli, f"{op}_backward", x, got, dy=dy, dsum=dsum, **given)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("op", ["layernorm", "rmsnorm"])
def test_a_fused_kernel_passes_as_an_exact_sum(cli, dtype, op):
    x, residual = drawn(dtype, 24, 384), drawn(dtype, 24, 384, seed=1)
    y = normalised(op, x.float() + residual.float(), None).to(x.dtype)
    assert assert_passes(cli, op, x, {"y": y}, residual=residual)["y"]["residual_sum"] == "exact"
    zeros, y = torch.zeros_like(x), normalised(op, x, None)
    assert assert_passes(cli, op, x, {"y": y}, residual=zeros)["y"]["residual_sum"] == "either"


def test_the_causes_see_through_the_residual_and_the_offset(cli):
    x, residual = drawn("f32", 8, 96) / 100, drawn("f32", 8, 96, seed=1) / 100
    given = {"residual": residual, "weight": drawn("f32", 96), "weight_offset": 1}
    y = F.layer_norm(x + residual, (96,), 1 + given["weight"], eps=1e-6)
    assert first_cause(checked(cli, "layernorm", x, {"y": y}, **given))["id"] == "eps-value"
    y = F.layer_norm(x + residual, (96,))
    assert first_cause(checked(cli, "layernorm", x, {"y": y}, **given))["id"] == "weight-ignored"


def batch(dtype, shape, mean=0.0):
    names = ("weight", "bias", "running_mean", "running_var")
    sides = {name: drawn(dtype, shape[1], seed=seed) for seed, name in enumerate(names)}
    sides["running_mean"] += mean
    sides["running_var"] = sides["running_var"].abs() + 0.01
    return drawn(dtype, *shape, mean=mean), sides


@every_dtype
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("shape", "format", "mean"),
    [((8, 6, 28, 28), "nchw", 0), ((8, 20, 9, 9), "nhwc", 20), ((300, 19), "nchw", 0)],
)
def test_pytorchs_batchnorm_passes(cli, dtype, training, shape, format, mean):
    x, sides = batch(dtype, shape, mean)
    dy = drawn(dtype, *shape, seed=1)
    if format == "nhwc":
        x, dy = (each.contiguous(memory_format=torch.channels_last) for each in (x, dy))
    stored = (lambda t: t.movedim(1, -1)) if format == "nhwc" else (lambda t: t)
    running = {name: sides[name].clone() for name in ("running_mean", "running_var")}
    leaves = x.requires_grad_(), sides["weight"].requires_grad_(), sides["bias"].requires_grad_()
    y = F.batch_norm(x, *running.values(), *leaves[1:], training)
    flags = {"training": training, "format": format, "like": "torch"}
    got = {"y": stored(y)} | (running if training else {})
    assert_passes(cli, "batchnorm", stored(x), got, **sides, **flags)
    dx, dweight, dbias = torch.autograd.grad(y, leaves, dy)
    del sides["bias"]
    got = {"dx": stored(dx), "dweight": dweight, "dbias": dbias}
    assert_passes(cli, "batchnorm_backward", stored(x), got, dy=stored(dy), **sides, **flags)


@every_dtype
def test_pytorchs_instancenorm_passes(cli, dtype):
    (x, sides), dy = batch(dtype, (3, 6, 20, 20), 20), drawn(dtype, 3, 6, 20, 20, seed=1)
    x, weight, bias = (each.requires_grad_() for each in (x, sides["weight"], sides["bias"]))
    y = F.instance_norm(x, weight=weight, bias=bias)
    assert_passes(cli, "instancenorm", x, {"y": y}, weight=weight, bias=bias)
    gradients = torch.autograd.grad(y, (x, weight, bias), dy)
    got = dict(zip(("dx", "dweight", "dbias"), gradients, strict=True))
    assert_passes(cli, "instancenorm_backward", x, got, dy=dy, weight=weight)


def onnx_outputs(kind, inputs, count, **attributes):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    inputs = {name: as_numpy(each) for name, each in inputs.items()}
    element = helper.np_dtype_to_tensor_dtype(inputs["x"].dtype)
    outputs = [f"output{number}" for number in range(count)]
    ends = (
        [helper.make_tensor_value_info(n, element, None) for n in each]
        for each in (inputs, outputs)
    )
    graph = helper.make_graph([helper.make_node(kind, inputs, outputs, **attributes)], kind, *ends)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return runtime.InferenceSession(model.SerializeToString()).run(None, inputs)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("mean", [0, 20])
def test_onnx_runtime_passes(cli, dtype, mean):
    x, sides = batch(dtype, (8, 6, 28, 28), mean)
    (y,) = onnx_outputs("BatchNormalization", {"x": x, **sides}, 1)
    assert_passes(cli, "batchnorm", x, {"y": y}, **sides, like="onnx")
    copies = {name: each.clone() for name, each in sides.items()}
    outputs = onnx_outputs("BatchNormalization", {"x": x, **copies}, 3, training_mode=1)
    got = dict(zip(("y", "running_mean", "running_var"), outputs, strict=True))
    assert_passes(cli, "batchnorm", x, got, **sides, training=True, like="onnx")
    affine = {name: sides[name] for name in ("weight", "bias")}
    (y,) = onnx_outputs("InstanceNormalization", {"x": x, **affine}, 1)
    assert_passes(cli, "instancenorm", x, {"y": y}, **affine, like="onnx")


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize(("op", "kind"), [("layernorm", "Layer"), ("rmsnorm", "SimplifiedLayer")])
def test_onnx_runtimes_fused_norms_pass(cli, dtype, op, kind):
    x = drawn(dtype, 2, 12, 384)
    sides = {"residual": drawn(dtype, 2, 12, 384, seed=1), "weight": drawn(dtype, 384)}
    flags = {"domain": "com.microsoft", "epsilon": 1e-5}
    (y,) = onnx_outputs(f"Skip{kind}Normalization", {"x": x, **sides}, 1, **flags)
    assert_passes(cli, op, x, {"y": y}, **sides)


def test_onnx_runtime_broadcasts_a_scale_to_x_as_we_do(cli):
    x, sides = drawn("f32", 2, 3, 6), {"weight": drawn("f32", 2, 1, 6), "bias": drawn("f32", 3, 1)}
    (y,) = onnx_outputs("LayerNormalization", {"x": x, **sides}, 1)
    assert_passes(cli, "layernorm", x, {"y": y}, **sides, like="onnx")


def wrong_batchnorms(x, weight, bias, running_mean, running_var):
    running, misread = (running_mean, running_var), x.reshape(4, 6, 6, 8).movedim(-1, 1)
    y = F.batch_norm(misread, *running, weight, bias).movedim(1, -1).reshape(x.shape)
    yield "wrong-format", False, y
    yield "eps = 1.0", False, F.batch_norm(x, *running, weight, bias, eps=1e-3)
    yield "bias-ignored", False, F.batch_norm(x, *running, weight)
    yield "batch's statistics", False, F.batch_norm(x, None, None, weight, bias, True)
    yield "running statistics, not", True, F.batch_norm(x, *running, weight, bias)
    yield "each sample alone", True, F.instance_norm(x, weight=weight, bias=bias)
    spread = (x.var((0, 2, 3), keepdim=True) + 1e-5).sqrt()
    h = (x - x.mean((0, 2, 3), keepdim=True)) / spread
    yield "unbiased-variance", True, h * weight[:, None, None] + bias[:, None, None]


def test_a_wrong_batchnorm_has_its_cause(cli):
    x, sides = batch("f32", (4, 8, 6, 6))
    for said, training, y in wrong_batchnorms(x, **sides):
        cause = first_cause(checked(cli, "batchnorm", x, {"y": y}, **sides, training=training))
        assert said in f"{cause['id']}: {cause['evidence']}"


@pytest.mark.parametrize(
    ("like", "momentum", "said"),
    [("onnx", 0.1, "unbiased-variance"), ("torch", 0.9, "swapped"), ("torch", 0.0, "old ones")],
)
def test_a_wrong_update_has_its_cause(cli, like, momentum, said):
    x, sides = batch("f32", (4, 8, 6, 6))
    variance = sides["running_var"].clone()
    F.batch_norm(x, sides["running_mean"].clone(), variance, training=True, momentum=momentum)
    got = {"running_var": variance}
    cause = first_cause(checked(cli, "batchnorm", x, got, **sides, training=True, like=like))
    assert said in f"{cause['id']}: {cause['evidence']}"


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_biased_running_variance_is_named_in_half_precision(cli, dtype):
    x, sides = batch(dtype, (7, 300))
    old = sides["running_var"]
    got = {"running_var": (0.9 * old.float() + 0.1 * x.float().var(0, correction=0)).to(old.dtype)}
    cause = first_cause(checked(cli, "batchnorm", x, got, **sides, training=True))
    assert (cause["id"], cause["count"]) == ("wrong-count", 7)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_gradient_of_training_in_inference(cli, dtype):
    (x, sides), dy = batch(dtype, (13, 77)), drawn(dtype, 13, 77).flip(0)
    del sides["bias"]
    rstd = (sides["running_var"].double() + 1e-5).rsqrt()
    h, g = (x.double() - sides["running_mean"]) * rstd, dy.double() * sides["weight"]
    dx = (rstd * (g - g.mean(0) - h * (g * h).mean(0))).to(x.dtype)
    cause = first_cause(checked(cli, "batchnorm-backward", x, {"dx": dx}, **sides, dy=dy))
    assert (cause["id"], cause["stage"]) == ("gradient-term", "gradient")
