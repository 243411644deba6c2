"""`--check` and `verify` of the formulas: faults are named, and sound kernels pass."""

from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from reference_kernels import BF16, F16, F32, Draw, cut, flash_backward, gradients  # noqa: E402
from transformer_kernels import FAULTS, KERNELS, flash  # noqa: E402

from tensorop_cli.testing import assert_correct, check, verify  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the smallest piece")
IN_PIECES = {"top left", "tiled", "stale", "from 0", "edge", "strides", "first scales", "all rows"}


@pytest.mark.parametrize(
    ("op", "fault", "cause", "inputs"), FAULTS, ids=[f"{f[0]} {f[1]}" for f in FAULTS]
)
def test_a_fault_is_named_first(op, fault, cause, inputs):
    given = inputs(Draw(BF16, 1))
    x = given.pop("x")
    for memory in (None, "1500KiB")[: 1 + (fault in IN_PIECES)]:
        assert_correct(op, x, got=KERNELS[op](x, **given), memory=memory, **given)
        report = check(op, x, got=KERNELS[op](x, **given, fault=fault), memory=memory, **given)
        assert [each.id for each in report.causes][:1] == [cause]


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_pytorch_passes(dtype):
    r = Draw(dtype, 0, outliers=True)
    q, k, v, dy = r(1, 4, 70, 32), r(1, 2, 70, 32), r(1, 2, 70, 32), r(1, 4, 70, 32)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_correct("attention", q, k=k, v=v, causal=True, got=sdpa(q, k, v))
    got = gradients(sdpa, 3)(q, k, v, dy)
    assert_correct("attention-backward", q, k=k, v=v, dy=dy, causal=True, got=got)
    x, weight, bias, target = r(33, 700, scale=2), r(40, 700), r(40), r.ints(0, 700, 33)
    got = F.linear(x, weight, bias)
    assert_correct("matmul", x, weight=weight, bias=bias, transposed=True, got=got)
    for approximate in ("none", "tanh"):
        assert_correct("gelu", x, approximate=approximate, got=F.gelu(x, approximate=approximate))
    assert_correct("silu", x, up=x.flip(0), got=F.silu(x) * x.flip(0))
    for reduction in ("none", "mean", "sum"):
        # PyTorch's sum for the smoothing overflows float16.
        smoothing = 0.1 * (dtype != F16 or reduction == "none")
        flags = {"target": target, "reduction": reduction, "label_smoothing": smoothing}
        loss = partial(F.cross_entropy, **flags)
        assert_correct("cross-entropy", x, got=loss(x), **flags)
        dy = r(*loss(x).shape)
        assert_correct("cross-entropy-backward", x, dy=dy, got=gradients(loss, 1)(x, dy), **flags)


@pytest.mark.parametrize("dtype", ["bfloat16"])
def test_jax_passes(dtype):
    jax = pytest.importorskip("jax")
    rng = np.random.default_rng(0)
    q, k, v = (jax.numpy.asarray(rng.normal(size=(1, 70, h, 32)), dtype) for h in (4, 2, 2))
    got = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(8, 0))
    assert_correct("attention", q, k=k, v=v, window=9, format="bshd", got=got)
    assert_correct("gelu", q, approximate="tanh", got=jax.nn.gelu(q))
    assert_correct("gelu", q, got=jax.nn.gelu(q, approximate=False))
    assert_correct("silu", q, got=jax.nn.silu(q))
    assert_correct("matmul", k, weight=v.mT, got=k @ v.mT)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_onnx_runtime_passes(dtype):
    from onnx import helper
    from onnxruntime import InferenceSession

    def run(op, *inputs, **attributes):
        named = {f"i{number}": each for number, each in enumerate(inputs)}
        kinds = {n: helper.np_dtype_to_tensor_dtype(each.dtype) for n, each in named.items()}
        graph = helper.make_graph(
            [helper.make_node(op, list(named), ["y"], **attributes)],
            op,
            [helper.make_tensor_value_info(n, kinds[n], each.shape) for n, each in named.items()],
            [helper.make_tensor_value_info("y", kinds["i0"], None)],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
        return InferenceSession(model.SerializeToString()).run(None, named)[0]

    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, h, 70, 32)).astype(dtype) for h in (4, 2, 2))
    assert_correct(
        "attention", q, k=k, v=v, causal=True, got=run("Attention", q, k, v, is_causal=1)
    )
    cos, sin, at = np.cos(k[0, 0, :, :16]), np.sin(k[0, 0, :, :16]), rng.permutation(70)[None]
    assert_correct(
        "rope", q, cos=cos, sin=sin, positions=at, got=run("RotaryEmbedding", q, cos, sin, at)
    )
    assert_correct("matmul", k, weight=v.mT, got=run("MatMul", k, v.mT.copy()))
    assert_correct("gelu", q * 3, got=run("Gelu", q * 3))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_flash_attention_passes_in_any_order(dtype):
    r = Draw(dtype, 0)
    q, k, v = r(1, 2, 70, 64, scale=2), r(1, 2, 200, 64, scale=2), r(1, 2, 200, 64)
    flags = {"causal": True, "align": "bottom-right"}
    for block, order in ((16, reversed), (64, list), (8, np.random.default_rng(0).permutation)):
        got = flash(q, k, v, **flags, block=block, order=order)
        assert_correct("attention", q, k=k, v=v, got=got, **flags)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_gradients_that_are_sums_of_pieces(dtype):
    q, k, v, dy = (Draw(dtype, seed)(1, 1, 150, 16) for seed in range(4))
    judged = partial(check, "attention-backward", q, k=k, v=v, dy=dy, causal=True, memory="2MiB")
    dq, dk, dv = flash_backward(q, k, v, dy)
    assert judged(got=(dq, dk, dv)).match
    assert [each.id for each in judged(got={"dk": dk * 1.02}).causes] == ["wrong-constant"]
    unmasked = gradients(F.scaled_dot_product_attention, 3)(q, k, v, dy)[2]
    assert [each.id for each in judged(got={"dv": unmasked}).causes] == ["mask-misplaced"]


def test_precision_allows_what_it_states():
    x, weight = Draw(F32, 0)(40, 300), Draw(F32, 1)(300, 50)
    got = (cut(x, 11).double() @ cut(weight, 11).double()).float()
    assert check("matmul", x, weight=weight, got=got).causes[0].id == "rounded-early"
    assert check("matmul", x, weight=weight, got=got, precision="tf32").match
    got = x.bfloat16().float() @ weight
    assert not check("matmul", x, weight=weight, got=got, precision="tf32").match


def test_a_kernel_may_have_had_its_inputs_rounded():
    x = Draw(F32, 0)(40, 300, scale=3)
    report = check("silu", x, got=F.silu(x.bfloat16()))
    assert report.match
    assert report.record["check"]["y"]["inputs_rounded_to"] == "bfloat16"


@pytest.mark.parametrize("op", KERNELS)
def test_verify_passes_a_sound_kernel(op):
    report = verify(
        op, KERNELS[op], framework="torch", dtypes=["f16"], isolate=False, max_elements=40_000
    )
    assert report.match, report


@pytest.mark.parametrize(
    ("op", "fault", "cause"),
    [each[:3] for each in FAULTS if each[1] in ("tiled", "from 0", "first scales", "one dy")],
)
def test_verify_finds_a_fault_unaided_and_saves_it(cli, op, fault, cause):
    kernel = partial(KERNELS[op], fault=fault)
    flags = {"dtypes": ["f32"], "isolate": False, "max_elements": 50_000, "output": "failure.h5"}
    report = verify(op, kernel, framework="torch", **flags)
    assert report.causes[0].id == cause
    repeated = cli(*report.record["saved"]["command"].split()[1:], "--json")
    assert next(iter(repeated.record["check"].values()))["causes"][0]["id"] == cause


def test_verify_takes_a_loss_in_the_dtype_of_the_logits():
    def kernel(x, target):
        return F.cross_entropy(x, target)

    assert verify("cross-entropy", kernel, framework="torch", dtypes=["bf16"], isolate=False).match
    x, target = Draw(BF16, 0)(24, 256), torch.arange(24)
    assert not check("cross-entropy", x, target=target, got=kernel(x, target) * 23 / 24).match


def test_verify_tries_only_the_stated_sizes():
    seen = set()

    def kernel(x, weight):
        seen.add(x.shape[1])
        return x @ weight

    assert verify("matmul", kernel, dtypes=["f32"], sizes={"K": [32, 48]}, isolate=False).match
    assert seen == {32, 48}


def test_verify_takes_operands_of_other_names_in_order():
    flags = {"dtypes": ["f32"], "isolate": False, "sizes": {"K": [32], "M": [8], "N": [8]}}
    assert verify("matmul", lambda a, b: a @ b, **flags).match
    assert not verify("matmul", lambda a, b: a @ b * 2, **flags).match


def test_nan_is_explained_by_a_mask_only_where_that_fits():
    x, target = Draw(F32, 0)(24, 300, scale=4), torch.arange(100, 124)
    x[:, :64] = -torch.inf
    report = check("cross-entropy", x, target=target, got=torch.tensor(torch.nan))
    assert "values are masked" in report.causes[0].evidence
    q = Draw(F32, 0)(1, 2, 50, 16)
    report = check("attention", q, k=q, v=q, causal=True, got=q * torch.nan)
    assert report.causes[0].id == "tail-unwritten"


def test_a_causal_mask_that_was_not_asked_for_is_named():
    q, k = Draw(F32, 0)(1, 2, 5, 16), Draw(F32, 1)(1, 2, 40, 16)
    got = flash(q, k, k, causal=True, align="bottom-right")
    assert "--causal --align bottom-right" in check("attention", q, k=k, v=k, got=got).causes[0].fix


@pytest.mark.parametrize("dtype", [F32, F16])
def test_silu_may_lose_its_far_tail_and_no_more(dtype):
    x = Draw(dtype, 0)(20, 500, scale=5)
    assert_correct("silu", x, got=x * (1 / (1 + torch.exp(-x))))
    assert_correct("silu", x, got=(x.float() * (1 + torch.tanh(x.float() / 2)) / 2).to(dtype))
    assert not check("silu", x, got=F.silu(x) * (x > -5))
    assert check("silu", x, got=F.gelu(x)).causes[0].id == "wrong-function"
