"""Each convention that `--like` selects, and the default that holds for the other frameworks."""

import math

import numpy as np
import oracle
import pytest
from accuracy_values import DTYPES
from op_support import KERNELS, bits, call, command, normal, run_to_arrays

from tensorop_cli import TensorOpError

LIKES = [None, "torch", "megengine", "onnx", "ascend"]
every_like = pytest.mark.parametrize("like", LIKES)
every_kernel = pytest.mark.parametrize("kernel", KERNELS)

X = normal(2, 3, 4)
IMAGES = normal(2, 6, 5)


@every_like
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", [None, "f16", "f64"])
def test_layernorm_statistics(like, dtype, weight_dtype):
    x = X.astype(DTYPES[dtype])
    keywords = {"axis": 1}
    if weight_dtype:
        keywords |= dict.fromkeys(["weight", "bias"], normal(3, 4, dtype=DTYPES[weight_dtype]))
    shape = (2, 1, 1) if like in ("torch", "onnx", "ascend") else (2,)
    special = {"megengine": "f32", "onnx": "f32", "ascend": weight_dtype or dtype}
    expected = oracle.expect("layernorm", x, **keywords)
    for name in ("mean", "rstd"):
        want = expected[name]
        kind = DTYPES[special[like]] if like in special else want.dtype
        expected[name] = want._replace(value=want.value.reshape(shape), dtype=kind, slack=0.0)
    oracle.assert_outputs(call("layernorm", x, **keywords, like=like), expected)


@every_like
@pytest.mark.parametrize("op", ["layernorm", "rmsnorm", "groupnorm"])
def test_backward_takes_the_statistics_that_forward_gave(like, op):
    saved = call(op, X, eps=0.1, like=like)._asdict()
    del saved["y"]
    dy = normal(*X.shape, seed=1)
    got = call(f"{op}_backward", X, dy=dy, eps=0.1, **saved, like=like).dx
    want = oracle.expect(f"{op}_backward", X, dy=dy, eps=0.1)["dx"].value
    # The saved statistics were rounded to float32.
    np.testing.assert_allclose(got, want.astype(np.float64), rtol=0, atol=1e-6)


@every_like
@pytest.mark.parametrize("given", ["weight", "bias"])
@pytest.mark.parametrize(("op", "size"), [("layernorm", 4), ("groupnorm", 3)])
def test_megengine_alone_needs_both_weight_and_bias(like, given, op, size):
    keywords = {given: normal(size)}
    if like == "megengine":
        with pytest.raises(TensorOpError, match="both"):
            call(op, X, **keywords, like=like)
    else:
        want = oracle.expect(op, X, **keywords)["y"]
        oracle.assert_accurate(call(op, X, **keywords, like=like).y, want)


def assert_affine_means(op, x, like, allowed, stored, meant, **flags):
    """With `stored` as weight and bias, the op uses `meant`, or else refuses."""
    if like not in allowed:
        with pytest.raises(TensorOpError, match="weight"):
            call(op, x, weight=stored, bias=stored, **flags, like=like)
        return
    want = oracle.expect(op, x, weight=meant, bias=meant, **flags)["y"]
    oracle.assert_accurate(call(op, x, weight=stored, bias=stored, **flags, like=like).y, want)


@every_like
@pytest.mark.parametrize("shape", [(4,), (3, 1), (1, 4), (1,), ()])
def test_onnx_broadcasts_the_layernorm_weight(like, shape):
    weight = normal(*shape)
    meant = np.broadcast_to(weight, (3, 4))
    assert_affine_means("layernorm", X, like, ["onnx"], weight, meant, axis=1)


@every_like
def test_onnx_takes_a_groupnorm_weight_for_each_group(like):
    weight = normal(2)
    assert_affine_means("groupnorm", IMAGES, like, ["onnx"], weight, weight.repeat(3), groups=2)


@every_like
@pytest.mark.parametrize("shape", [(12,), (4, 3), (2, 1, 6), (15,), (4, 4)])
@pytest.mark.filterwarnings("ignore:.*the first 12 are used")
def test_ascend_takes_any_weight_that_is_long_enough(like, shape):
    weight = normal(*shape)
    meant = weight.ravel()[:12].reshape(3, 4)
    assert_affine_means("layernorm", X, like, ["ascend"], weight, meant, axis=1)


@pytest.mark.parametrize("count", [11, 12, 15])
def test_ascend_warns_of_a_long_weight_and_refuses_a_short_one(cli, count):
    argv = command("layernorm", X, axis=1, weight=normal(count), like="ascend")
    outcome = cli(*argv, "--json")
    if count < 12:
        assert outcome.code == 2
        assert "11" in outcome.record["error"]["message"]
    else:
        assert outcome.code == 0
        assert ["15" in warning for warning in outcome.record["warnings"]] == [True] * (count > 12)


def test_ascend_refuses_a_long_weight_in_backward():
    flags = {"dy": X, "axis": 1, "like": "ascend"}
    assert call("layernorm_backward", X, weight=normal(2, 6), **flags).dweight.shape == (2, 6)
    with pytest.raises(TensorOpError, match="15 values, of which only 12"):
        call("layernorm_backward", X, weight=normal(15), **flags)


def test_ascend_uses_only_the_length_of_the_normalized_shape():
    with pytest.warns(UserWarning, match=r"\(3, 4\) is used"):
        result = call("layernorm", X, normalized_shape=(7, 7), like="ascend")
    oracle.assert_accurate(result.y, oracle.expect("layernorm", X, axis=1)["y"])


@pytest.mark.parametrize(("shape", "axis"), [((2, 1, 4), 2), ((2, 3, 4), 1), ((2, 4, 1), 1)])
def test_ascend_reports_begin_norm_axis(cli, shape, axis):
    argv = command("layernorm", normal(*shape), normalized_shape=shape[1:], like="ascend")
    record, _ = run_to_arrays(cli, *argv)
    assert record["params"]["begin_norm_axis"] == axis


@every_like
@every_kernel
@pytest.mark.parametrize("memory", [1024, "1MiB"])
def test_megengine_keeps_the_variance_in_groupnorms_rstd(like, kernel, memory):
    # A variance far below eps cannot be recovered from a rounded rstd.
    x = IMAGES * np.float32(1e-9)
    flags = {"groups": 2, "like": like, "kernel": kernel, "memory": memory}
    expected = oracle.expect("groupnorm", x, groups=2)
    if like == "megengine":
        variance = oracle.widen(x).reshape(2, 2, -1).var(-1)
        expected["rstd"] = oracle.Expected(variance, x.dtype, oracle.root_mean_square(variance))
    oracle.assert_outputs(call("groupnorm", x, **flags), expected)

    dy, mean, stored = normal(*x.shape, seed=1), normal(2, 2), normal(2, 2, seed=1) ** 2
    rstd = 1 / np.sqrt(oracle.widen(stored) + 0.25) if like == "megengine" else stored
    keywords = {"dy": dy, "mean": mean, "eps": 0.25}
    oracle.assert_outputs(
        call("groupnorm_backward", IMAGES, rstd=stored, **keywords, **flags),
        oracle.expect("groupnorm_backward", IMAGES, rstd=rstd, groups=2, **keywords),
    )


@every_like
@every_kernel
def test_megengine_norms(like, kernel):
    x = np.array([[-8, -2, -4, -8], [-4, 0, 2.0**-20, 1]], np.float32)
    ours = {math.inf: [8, 4], -math.inf: [2, 0], 0: [4, 3], -1: [1, 0], 1: [22, 5 + 2.0**-20]}
    theirs = ours | {math.inf: [-2, 1], -math.inf: [-8, -4], 0: [0, 1], -1: [0, 1], 9e-6: [0, 1]}
    for p, want in (theirs if like == "megengine" else ours).items():
        flags = {"p": p, "keepdims": False, "like": like, "kernel": kernel}
        assert call("norm", x, dim=1, **flags).tolist() == want, p
        assert call("norm", x.T.copy(), dim=0, **flags).tolist() == want, p


@every_kernel
def test_megengine_counts_from_the_float32_nearest_its_threshold(kernel):
    threshold = np.float32(1e-5)
    assert float(threshold) < 1e-5
    x = np.array([np.nextafter(threshold, 0), threshold, np.nextafter(threshold, 1)])
    assert call("norm", x, p=0, like="megengine", kernel=kernel).tolist() == [2]


@every_like
def test_norm_defaults(like):
    defaults = {"torch": {"dim": "all", "keepdims": False}, "onnx": {"dim": "all"}}.get(like, {})
    for given in ({}, {"dim": 1}, {"keepdims": True}, {"keepdims": False}):
        oracle.check("norm", X, defaults | given, call("norm", X, **given, like=like))


@every_like
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_rmsnorm_default_eps(like, dtype):
    # PyTorch computes in float32 for the halves, and takes that dtype's epsilon.
    machine = float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)
    x = (X * math.sqrt(machine)).astype(dtype)
    for given, eps in [({}, machine if like == "torch" else 1e-5), ({"eps": 1e-5}, 1e-5)]:
        want = oracle.expect("rmsnorm", x, eps=eps)["y"]
        oracle.assert_accurate(call("rmsnorm", x, **given, like=like).y, want)


@every_like
@pytest.mark.parametrize(
    ("owner", "to", "shape"),
    [("torch", (2, -1, 6), (2, 3, 6)), ("onnx", (2, 1, 6), (2, 3, 6)), ("onnx", (6,), (3, 6))],
)
def test_broadcast(like, owner, to, shape):
    x = normal(3, 1)
    if like == owner:
        assert bits(call("broadcast", x, to=to, like=like)) == bits(np.broadcast_to(x, shape))
    else:
        with pytest.raises(TensorOpError):
            call("broadcast", x, to=to, like=like)


@every_like
def test_zero_in_a_reshape(like):
    empty = normal(3, 0)
    if like == "onnx":
        assert bits(call("reshape", X, to=(0, -1), like=like)) == bits(X.reshape(2, 12))
        assert call("reshape", empty, to=(0, 3), allowzero=True, like=like).shape == (0, 3)
        refused = empty, (0, 3)
    else:
        assert call("reshape", empty, to=(0, 3), like=like).shape == (0, 3)
        refused = X, (0, -1)
    with pytest.raises(TensorOpError):
        call("reshape", refused[0], to=refused[1], like=like)


@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("layernorm f32[2,4] --like torch", "keep the normalised axes"),
        ("layernorm f64[2,4] --like megengine", "statistics are float32"),
        ("layernorm f16[2,4] --like ascend", "statistics are float16"),
        ("layernorm f32[2,1,4] --axis 1 --like ascend", "begin_norm_axis is 2"),
        ("layernorm f32[2,4] --weight f32[2,2] --like ascend", "(2, 2) is read as (4,)"),
        ("layernorm f32[2,4] --weight f32[1] --like onnx", "(1,) is broadcast to (4,)"),
        ("groupnorm f32[2,4] --groups 2 --weight f32[2] --like onnx", "for each group"),
        ("groupnorm f32[2,4] --like megengine", "rstd holds the variance"),
        ("groupnorm-backward f32[2,4] --dy f32[2,4] --like megengine", "holds the variance"),
        ("norm f32[2,4] --p -inf --like megengine", "signed minimum"),
        ("norm f32[2,4] --p -1 --like megengine", "counts the values"),
        ("norm f32[2,4] --like torch", "axes are dropped"),
        ("norm f32[2,4] --like onnx", "all axes"),
        ("rmsnorm f16[2,4] --like torch", "machine epsilon of float32"),
        ("broadcast f32[2,1] --to -1,3 --like torch", "-1 keeps"),
        ("broadcast f32[3,1] --to 2,1,6 --like onnx", "(2, 3, 6)"),
        ("reshape f32[2,4] --to 0,2,2 --like onnx", "0 copies"),
    ],
)
def test_the_report_says_what_changed(cli, line, change):
    *_, like = words = line.split()
    lines = cli(*words).stdout.splitlines()
    assert any(f"--like {like}: " in each and change in each for each in lines), lines
