"""Sound kernels pass, faulty ones are named, and corruption is not blamed on anything."""

import device_kernels as device
import numpy as np
import peer_kernels as peers
import pytest
import trials
from device_kernels import BF16, F16, F32, FORMS, ORDERS, Kernel
from trials import BACKWARD, FORWARD, Problem, check, pick

OPS = (*FORWARD, *BACKWARD, "norm")
WIDTHS = (8, 13, 100, 250, 768, 1000)


def problems(op, dtypes):
    rng = np.random.default_rng(len(op))
    for dtype in dtypes:
        yield trials.real_problem(rng, op, dtype)
        yield trials.any_problem(rng, op, dtype, WIDTHS)
    yield trials.any_problem(rng, op, F32, (8192,))


def assert_all_match(folder, problem, outputs, flags=()):
    for name, found in check(folder, problem, outputs, *flags).items():
        assert found["match"] and not found["causes"], f"{name} of {problem}"


def causes(folder, op, tensors, fault, detail=0, add=device.by_a_warp, name="y", **flags):
    outputs = device.run(Kernel(add, fault=fault, detail=detail), op, tensors, flags)
    return check(folder, Problem(op, tensors, flags), {name: outputs[name]})[name]["causes"]


def normal(shape, mean=0, spread=1, dtype=F32):
    return np.random.default_rng(0).normal(mean, spread, shape).astype(dtype)


@pytest.mark.parametrize("op", OPS)
def test_pytorch_raises_no_alarm(tmp_path, op):
    pytest.importorskip("torch")
    for problem in problems(op, peers.TORCH_DTYPES):
        assert_all_match(tmp_path, problem, *peers.by_torch(problem))


@pytest.mark.parametrize("op", peers.ONNX_DTYPES)
def test_onnx_runtime_raises_no_alarm(tmp_path, op):
    for problem in problems(op, peers.ONNX_DTYPES[op]):
        problem = problem._replace(flags={"p": 2}) if op == "norm" else problem
        assert_all_match(tmp_path, problem, *peers.by_onnx_runtime(problem))


@pytest.mark.parametrize("op", OPS)
def test_no_order_of_sums_raises_an_alarm(tmp_path, op):
    rng = np.random.default_rng(1)
    for add in ORDERS:
        problem = trials.any_problem(rng, op, pick(rng, trials.DTYPES), WIDTHS)
        if op in BACKWARD and rng.random() < 0.5:
            problem = trials.with_saved_statistics(problem)
        assert_all_match(tmp_path, problem, device.run(Kernel(add, pick(rng, FORMS)), *problem))


@pytest.mark.parametrize("op", ["layernorm", "rmsnorm", "norm"])
def test_sums_whose_roundings_all_go_one_way_raise_no_alarm(tmp_path, op):
    x = np.stack([np.full(8192, 0.1), normal(8192, 1000, 0.01), normal(8192, 0, 0.2)]).astype(F32)
    x[2, 0] = 1695
    problem = Problem(op, {"x": x}, {"p": 2} if op == "norm" else {})
    assert_all_match(tmp_path, problem, device.run(Kernel(device.left_to_right), *problem))


@pytest.mark.parametrize("fault", trials.FAULTS)
def test_visible_faults_are_flagged_and_named(tmp_path, fault):
    rng, visible = np.random.default_rng(7), 0
    while visible < 3:
        widths = WIDTHS if visible else (3001, 8192)
        problem, kernel, outputs = trials.faulty_trial(rng, fault, widths)
        ((name, got),) = outputs.items()
        # One row cannot tell a fault in its statistics from any other factor.
        if got.shape[:-1] != (1,) and trials.fault_size(problem, name, got) > trials.VISIBLE:
            visible += 1
            found = check(tmp_path, problem, outputs)[name]["causes"]
            assert [cause["id"] for cause in found[:1]] == [fault], f"{problem} {kernel}"
            assert found[0]["evidence"] and found[0]["fix"]


@pytest.mark.parametrize("kind", trials.CORRUPTIONS)
def test_corruption_is_unknown(tmp_path, kind):
    """Every trial counts. It may pass only if it is no larger than a sound kernel's error."""
    rng = np.random.default_rng(3)
    for _ in range(3):
        problem, outputs = trials.corrupted_trial(rng, kind, WIDTHS)
        ((name, found),) = check(tmp_path, problem, outputs).items()
        if found["match"]:
            assert trials.fault_size(problem, name, outputs[name]) < 2, str(problem)
        else:
            assert [cause["id"] for cause in found["causes"]] == ["unknown"], str(problem)


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize(("detail", "eps"), [(0, 1e-3), (1, 1e-6), (6, 3e-4)])
def test_eps_is_estimated_within_its_uncertainty(tmp_path, dtype, detail, eps):
    x = normal((16, 256), 0, np.geomspace(1e-3, 0.1, 16)[:, None], dtype)
    (cause,) = causes(tmp_path, "layernorm", {"x": x}, "eps-value", detail)
    assert abs(cause["estimate"] - eps) <= cause["uncertainty"] < eps / 20
    assert f"--eps {eps:g} " in cause["fix"] and not cause["tie"]


def test_causes_that_one_row_cannot_separate_are_a_tie(cli):
    # Dividing this variance by n - 1 adds 1e-3 - 1e-5 to it.
    x = normal((1, 100)).astype(float)
    x = (x / x.std() * np.sqrt(99 * (1e-3 - 1e-5))).astype(F32)
    found = causes(".", "layernorm", {"x": x}, "unbiased-variance")
    assert [(c["id"], c["tie"]) for c in found] == [
        ("unbiased-variance", True),
        ("eps-value", True),
    ]
    report = cli("layernorm", "x.npy", "--check", "got_y.npy").stdout
    assert "cannot tell unbiased-variance and eps-value apart" in report
    found = causes(".", "layernorm", {"x": np.vstack([x, 3 * x])}, "unbiased-variance")
    assert [(c["id"], c["tie"]) for c in found] == [("unbiased-variance", False)]


@pytest.mark.parametrize(
    ("x", "fault"),
    [
        (np.array([-300, -100, 100, 300], F16), "half-overflow"),
        (np.array([30001, 30002, 30003], F32), "one-pass-variance"),
        (np.array([-0.002, 0.002], F32), "eps-outside-sqrt"),
        (np.array([2, 4, 9], F32), "unbiased-variance"),
        (normal(4096, dtype=BF16), "half-accumulation"),
    ],
)
def test_a_single_row_is_enough_for_a_plain_fault(tmp_path, x, fault):
    assert causes(tmp_path, "layernorm", {"x": x}, fault, add=ORDERS[0])[0]["id"] == fault


@pytest.mark.parametrize(
    ("op", "name", "fault"),
    [
        ("layernorm", "mean", "half-accumulation"),
        ("layernorm", "mean", "padding-counted"),
        ("layernorm", "rstd", "eps-value"),
        ("layernorm", "rstd", "unbiased-variance"),
        ("layernorm-backward", "dweight", "eps-value"),
        ("layernorm-backward", "dweight", "mean-not-subtracted"),
        ("layernorm-backward", "dbias", "half-accumulation"),
    ],
)
def test_statistics_and_gradients_are_diagnosed_too(tmp_path, op, name, fault):
    tensors = {"x": normal((2000, 50), 0.3, 0.1), "weight": normal(50, 1, 0.1)}
    tensors |= {"dy": normal((50, 2000), 0.1).T} if op in BACKWARD else {}
    assert causes(tmp_path, op, tensors, fault, 1, ORDERS[0], name)[0]["id"] == fault


def test_a_loop_that_drops_the_end_of_each_row(tmp_path):
    x = normal((6, 100))
    y = np.zeros_like(x)
    y[:, :96] = device.run(Kernel(), "layernorm", {"x": x[:, :96]}, {})["y"]
    (cause,) = check(tmp_path, Problem("layernorm", {"x": x}, {}), {"y": y})["y"]["causes"]
    assert cause["id"] == "tail-unwritten" and "last 4 of each row's 100" in cause["evidence"]


def test_the_one_pass_variance_of_onnx_s_groupnorm_is_caught(tmp_path):
    """ONNX defines GroupNormalization by other ops, as E[x^2] - mean^2."""
    x, ones = normal((2, 8, 16, 16), 300), np.ones(8, F32)
    y = peers.onnx_node("GroupNormalization", [x, ones, 0 * ones], num_groups=4)
    found = check(tmp_path, Problem("groupnorm", {"x": x}, {"groups": 4}), y)["y"]
    assert found["causes"][0]["id"] == "one-pass-variance"


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(("mean", "expected"), [(0.5, []), (9, ["half-accumulation"])])
def test_half_precision_statistics_pass_until_the_mean_is_large(tmp_path, dtype, mean, expected):
    x, weight = normal((64, 768), mean, dtype=dtype), normal(768, 1, 0.3, dtype)
    tensors, wide = (
        {"x": x, "weight": weight, "bias": normal(768, 0, 0.3, dtype)[::-1]},
        x.astype(F32),
    )
    centre, rstd = wide.mean(1)[:, None], (wide.var(1)[:, None] + 1e-5) ** -0.5
    y = (x - centre.astype(dtype)) * rstd.astype(dtype) * weight + tensors["bias"]
    found = check(tmp_path, Problem("layernorm", tensors, {}), {"y": y.astype(dtype)})["y"]
    assert [cause["id"] for cause in found["causes"]] == expected
