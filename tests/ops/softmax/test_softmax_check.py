"""`--check` on softmax, its relatives and normalize: sound kernels pass, and faults are named."""

import math
import shlex
from functools import partial

import h5py
import numpy as np
import pytest
import softmax_kernels as kernels
import softmax_oracle
from accuracy_values import DTYPES
from op_support import command, save

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW = ("f32", "f16", "bf16")
in_each_dtype = pytest.mark.parametrize("dtype", NARROW)
with_and_without_log = pytest.mark.parametrize("op", ["softmax", "logsoftmax"])
each_op_and_each_dtype = pytest.mark.parametrize(
    ("op", "dtype"), [("softmax", "f32"), ("softmax", "bf16"), ("logsoftmax", "f16")]
)


def drawn(shape, dtype, mean=0.0, spread=3.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(mean, spread, shape).astype(DTYPES[dtype])


def verdict(cli, op, x, got, **keywords):
    outcome = cli(*command(op, x, **keywords), "--check", save("got", got), "--json")
    assert outcome.code in (0, 1), outcome.stderr
    (found,) = outcome.record["check"].values()
    return found


def first_cause(cli, op, x, got, **keywords):
    found = verdict(cli, op, x, got, **keywords)
    assert not found["match"]
    return found["causes"][0]


def masked(x):
    return np.where(np.tri(*x.shape, dtype=bool), x, np.array(-np.inf, x.dtype))


def hard_logits(dtype):
    yield drawn((9, 1000), dtype), 1
    yield drawn((40, 7), dtype, spread=20), 0.3
    yield drawn((3, 5000), dtype, mean=-300, spread=0.5), 1
    yield masked(drawn((33, 33), dtype)), 0.125


@each_op_and_each_dtype
def test_sound_kernels_match(cli, op, dtype):
    serial = partial(kernels.three_passes, lanes=1)
    sound = (
        serial,
        kernels.by_exp2,
        kernels.by_logsumexp,
        kernels.online,
        kernels.rounding_each_step,
    )
    for x, scale in hard_logits(dtype):
        for kernel in sound:
            got = kernel(x, op == "logsoftmax", scale)
            assert verdict(cli, op, x, got, scale=scale)["causes"] == [], (kernel, x.shape)
        dy = drawn(x.shape, dtype, 0.5, 1, seed=1)
        dx = kernels.gradient(got, dy, op == "logsoftmax", scale)
        assert verdict(cli, f"{op}-backward", got, dx, dy=dy, scale=scale)["causes"] == []


@pytest.mark.parametrize(
    ("dim", "dtype"), [(0, "bf16"), (0, "f32"), *((1, each) for each in DTYPES)]
)
def test_pytorch_matches(cli, dim, dtype):
    torch = pytest.importorskip("torch")
    own = getattr(torch, DTYPES[dtype].name)

    def to_torch(array):
        return torch.from_numpy(array.astype(np.float64)).to(own)

    def check(op, x, got, **keywords):
        got = got.detach().double().numpy().astype(x.dtype)
        assert verdict(cli, op, x, got, dim=dim, **keywords)["causes"] == [], (op, x.shape)
        return got

    for x, _ in hard_logits(dtype):
        x = x if dim else x.T.copy()
        dy = drawn(x.shape, dtype, 0.5, 1, seed=1)
        for op, function in (("softmax", torch.softmax), ("logsoftmax", torch.log_softmax)):
            leaf = to_torch(x).requires_grad_()
            y = function(leaf, dim)
            check(
                f"{op}-backward",
                check(op, x, y),
                *torch.autograd.grad(y, leaf, to_torch(dy)),
                dy=dy,
            )
    for p in (1, 2, 3):
        x = drawn((60, 500), dtype, 0.5)
        check("normalize", x, torch.nn.functional.normalize(to_torch(x), p, dim), p=p)


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
@pytest.mark.parametrize(
    ("op", "node"),
    [("softmax", "Softmax"), ("logsoftmax", "LogSoftmax"), ("normalize", "LpNormalization")],
)
def test_onnx_runtime_matches(cli, op, node, dtype):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    element = helper.np_dtype_to_tensor_dtype(DTYPES[dtype])
    ends = [[helper.make_tensor_value_info(name, element, None)] for name in "xy"]
    for dim, (x, _) in zip((0, 1, 1, 1), hard_logits(dtype), strict=True):
        graph = helper.make_graph([helper.make_node(node, ["x"], ["y"], axis=dim)], op, *ends)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        x = np.nan_to_num(x, neginf=0) if op == "normalize" else x
        (got,) = runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
        assert verdict(cli, op, x, got, dim=dim, like="onnx")["causes"] == [], x.shape


def stale(**how):
    return partial(kernels.online, **{"rescales": False, **how})


FAULTS = {
    "overflow": ("max-not-subtracted", kernels.no_maximum, {"spread": 40}),
    "underflow": ("max-not-subtracted", kernels.no_maximum, {"mean": -120}),
    "near the edge": ("max-not-subtracted", kernels.no_maximum, {"mean": 80}),
    "float16 exp": ("max-not-subtracted", partial(kernels.no_maximum, exp_in="f2"), {"mean": 4}),
    "blocks of 64": ("stale-maximum", stale(block=64), {}),
    "blocks of 37": ("stale-maximum", stale(block=37), {}),
    "one at a time": ("stale-maximum", stale(block=1), {}),
    "stored terms": ("stale-maximum", stale(rescales=True, recomputes=False), {}),
    "stored terms and sum": ("stale-maximum", stale(recomputes=False), {}),
    "threads": ("stale-maximum", kernels.threads_that_never_rescale, {}),
    "no log2(e)": ("wrong-temperature", partial(kernels.by_exp2, factor=np.float32(1)), {}),
    "zeros": ("padding-counted", kernels.padded_with_zeros, {"mean": -4, "spread": 1}),
    "odd zeros": ("padding-counted", partial(kernels.padded_with_zeros, block=96), {"mean": -5}),
    "columns": ("wrong-axis", lambda x, log: kernels.three_passes(x.T, log).T.copy(), {}),
}


@each_op_and_each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(cli, fault, op, dtype):
    name, kernel, values = FAULTS[fault]
    x = drawn((14, 300), dtype, **values)
    assert first_cause(cli, op, x, kernel(x, op == "logsoftmax"))["id"] == name


@each_op_and_each_dtype
@pytest.mark.parametrize(("meant", "used"), [(0.125, 1), (1, 0.37), (0.5, 0.5 * math.log(2))])
def test_the_temperature_is_recovered(cli, op, dtype, meant, used):
    x = masked(drawn((20, 20), dtype))
    cause = first_cause(cli, op, x, kernels.three_passes(x, op == "logsoftmax", used), scale=meant)
    assert (cause["id"], cause["scale"]) == ("wrong-temperature", pytest.approx(used, rel=0.01))


@with_and_without_log
def test_the_block_size_of_a_large_tensor_along_an_inner_axis(cli, op):
    x = drawn((2, 40, 3000), "f32")
    got = stale(block=700)(x, op == "logsoftmax")
    cause = first_cause(cli, op, *(each.swapaxes(1, 2).copy() for each in (x, got)), dim=1)
    assert cause["id"] == "stale-maximum" and "700" in cause["evidence"]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@with_and_without_log
def test_half_sums_and_a_gradient_without_its_scale(cli, op, dtype):
    x, log, half = drawn((16, 6000), dtype, spread=0.5), op == "logsoftmax", DTYPES[dtype]
    got = kernels.three_passes(x, log, lanes=1, accumulator=half)
    assert first_cause(cli, op, x, got)["id"] == "half-accumulation"
    y, dy = kernels.three_passes(x, log), drawn(x.shape, dtype, 1, 0.5, seed=1)
    got = kernels.gradient(y, dy, log, lanes=1, accumulator=half)
    assert first_cause(cli, f"{op}-backward", y, got, dy=dy)["id"] == "half-accumulation"
    cause = first_cause(cli, f"{op}-backward", y, kernels.gradient(y, dy, log), dy=dy, scale=0.125)
    assert (cause["id"], cause["scale"]) == ("wrong-temperature", 1)


def test_overflow_in_float16(cli):
    x = drawn((2, 80_000), "f16", spread=0.01)
    got = kernels.three_passes(x, lanes=1024, accumulator=np.float16)
    assert first_cause(cli, "softmax", x, got)["id"] == "half-overflow"
    x = drawn((6, 40), "f16") * np.float16([[1], [900], [1], [1], [1], [1]])
    got = kernels.rounding_each_step(x, scale=32)
    assert first_cause(cli, "softmax", x, got, scale=32)["id"] == "half-overflow"
    got = kernels.normalize(x, accumulator=np.float16)
    assert first_cause(cli, "normalize", x, got)["id"] == "half-overflow"


@in_each_dtype
def test_the_faults_of_normalize(cli, dtype):
    x = drawn((12, 3000), dtype, spread=1)
    assert verdict(cli, "normalize", x, kernels.normalize(x, lanes=1))["match"]
    half = DTYPES["f16" if dtype == "f32" else dtype]
    faults = {
        "half-accumulation": kernels.normalize(x, 1, half),
        "wrong-axis": kernels.normalize(x.T).T.copy(),
        "tail-unwritten": np.where(np.arange(3000) < 2944, kernels.normalize(x), x.dtype.type(0)),
    }
    assert {name: first_cause(cli, "normalize", x, got)["id"] for name, got in faults.items()} == {
        name: name for name in faults
    }
    small = (x[:, :64].astype(np.float32) * np.logspace(-5, -2, 12)[:, None]).astype(x.dtype)
    for divisor in (lambda norm: norm + 1e-5, lambda norm: np.sqrt(norm**2 + 1e-5)):
        cause = first_cause(cli, "normalize", small, kernels.normalize(small, divisor=divisor))
        assert (cause["id"], cause["estimate"]) == ("eps-value", 1e-5)


@pytest.mark.parametrize("memory", ["1GiB", "48KiB"])
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_normalize_where_the_norm_overflows_float64(cli, p, memory):
    x = np.random.default_rng(0).uniform(-1, 1, (3, 300)) * [[1.7e308], [1], [1e301]]
    right = softmax_oracle.expect("normalize", x, p=p).value.astype("f8")
    assert verdict(cli, "normalize", x, right, p=p, memory=memory)["match"]
    for factor in (0, 1 + 1e-9):
        wrong = right * [[factor], [1], [1]]
        assert not verdict(cli, "normalize", x, wrong, p=p, memory=memory)["match"]


@with_and_without_log
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    ("shape", "scale", "mean", "spread"),
    [((1, 32000), 1 / 0.7, 0, 3), ((8, 1000), 7, 0, 4), ((2, 20), 1.1, -60, 1)],
)
def test_logits_rounded_after_scaling_are_sound(cli, op, dtype, shape, scale, mean, spread):
    x, log = drawn(shape, dtype, mean, spread), op == "logsoftmax"
    as_torch = (x.astype("f4") * np.float32(scale)).astype(x.dtype)
    as_jax = x * x.dtype.type(scale)
    found = verdict(cli, op, x, kernels.online(as_torch, log), scale=scale)
    assert found["match"] and found["rounding"].startswith("the scaled logits rounded")
    assert verdict(cli, op, x, kernels.rounding_each_step(as_jax, log), scale=scale)["match"]


def test_a_bias_shows_beside_rounded_logits(cli):
    x = drawn((256, 128), "bf16")
    got = kernels.online((x.astype("f4") * 1.3).astype(x.dtype).astype("f4")) * 1.005
    bias = verdict(cli, "softmax", x, got.astype(x.dtype), scale=1.3)["bias"]
    assert bias == pytest.approx(0.005, rel=0.1)


@with_and_without_log
@pytest.mark.parametrize(
    ("dtype", "fill", "scale"), [("f32", -1e9, 1), ("f32", -3e38, 0.3), ("bf16", -1e4, 0.088)]
)
def test_a_row_masked_with_a_finite_value_is_checked(cli, op, dtype, fill, scale):
    x = drawn((4, 64), dtype)
    x[0] = x[1, 32:] = fill
    got = kernels.three_passes(x, op == "logsoftmax", scale)
    assert verdict(cli, op, x, got, scale=scale)["match"]
    for value in (0, 1, -3):
        got[0] = value
        assert not verdict(cli, op, x, got, scale=scale)["match"]


def test_an_overflow_of_exp_is_put_down_to_float32_where_that_explains_it(cli):
    x = np.full((1, 1), 122.5, DTYPES["bf16"])
    cause = first_cause(cli, "softmax", x, np.full_like(x, np.nan))
    assert "overflows in float32" in cause["evidence"]


@each_op_and_each_dtype
def test_softmax_and_logsoftmax_mistaken_for_each_other(cli, op, dtype):
    x = drawn((9, 77), dtype)
    cause = first_cause(cli, op, x, kernels.online(x, op == "softmax"))
    assert cause["stage"] == "affine" and cause["evidence"].endswith(f"softmax, not {op}")


def test_a_row_of_minus_infinity_may_be_nan_or_zeros_and_nothing_else(cli):
    x = drawn((4, 50), "f32")
    x[2] = -np.inf
    got = kernels.three_passes(x)
    for value, code, noted in ((np.nan, 0, False), (0, 0, True), (1 / 50, 1, False)):
        got[2] = value
        outcome = cli("softmax", save("x", x), "--check", save("got", got), "--json")
        assert (outcome.code, "all -inf" in str(outcome.record["warnings"])) == (code, noted)
    x[2, 0], got[2] = np.nan, 0
    assert not verdict(cli, "softmax", x, got)["match"]


@each_op_and_each_dtype
def test_each_fault_fails_some_probe_and_a_sound_kernel_none(cli, op, dtype):
    record = cli("probe", op, "--dtype", dtype, "-o", "probes.h5", "--json").record
    assert record["not_shown"] == []
    with h5py.File("probes.h5") as file:
        probes = [file[each["name"]]["x"][()].view(DTYPES[dtype]) for each in record["probes"]]
    log = op == "logsoftmax"
    assert all(verdict(cli, op, x, kernels.online(x, log))["match"] for x in probes)
    for name, kernel, _ in map(FAULTS.get, ("overflow", "blocks of 64", "zeros")):
        causes = (verdict(cli, op, x, kernel(x, log))["causes"][:1] for x in probes)
        assert any(each["id"] == name for first in causes for each in first), name


def test_the_probes_of_a_gradient_hold_the_forward_output(cli):
    record = cli("probe", "softmax-backward", "-o", "probes.h5", "--json").record
    for probe in record["probes"]:
        with h5py.File("probes.h5") as file:
            y = file[shlex.split(probe["command"])[2].partition(":")[2]][()]
        np.testing.assert_allclose(y.sum(-1), 1, rtol=1e-5)
