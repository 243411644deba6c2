"""`--check` as a command: references, outputs, tolerances, layouts, chains and large tensors."""

import json
import tracemalloc
from pathlib import Path

import device_kernels as device
import h5py
import numpy as np
import pytest
from device_kernels import BF16, F16, F32, Kernel
from trials import BACKWARD, FORWARD, SAMPLES, Problem, arguments, check, random_problem, saved

HARD_INPUTS = json.loads((Path(__file__).parents[1] / "cases/hard_inputs.json").read_text())


def problem_of(op="layernorm", dtype=F32, width=96, seed=0, **more):
    return random_problem(np.random.default_rng(seed), op, dtype, width, affine=True, **more)


def rows_of(shape, dtype=F32):
    return np.random.default_rng(0).normal(1, 2, shape).astype(dtype)


def layernorm(x, kernel=Kernel()):  # noqa: B008
    return device.run(kernel, "layernorm", {"x": x}, {})["y"]


def ids(found):
    return [cause["id"] for cause in found["causes"]]


def block(number):
    source = f"{SAMPLES}/distilgpt2.h5:block{number}"
    return ["layernorm", f"{source}/x", f"--weight={source}/weight", f"--bias={source}/bias"]


def test_the_sample_is_explained(cli):
    result = cli(*block(3), "--check", SAMPLES / "block3_device.npy")
    assert result.code == 1
    assert "half-overflow: row [0,0] equals the bias; x[0,0,447] = 1695," in result.stdout
    assert "convert to float32 before squaring" in result.stdout


def test_a_match_says_what_the_input_could_not_show(cli):
    hidden = {}
    for number in (0, 3):
        cli(*block(number), "-fo", "y.npy")
        result = cli(*block(number), "--check", "y.npy", "--json")
        assert (result.code, result.record["status"]) == (0, "ok")
        hidden[number] = set(result.record["check"]["y"]["not_shown"])
    assert hidden[0] == {"one-pass-variance", "half-overflow"}
    assert hidden[3] == {"one-pass-variance", "eps-value"}
    assert "not shown by this input: eps-value, one-" in cli(*block(3), "--check=y.npy").stdout


@pytest.mark.parametrize("op", [*FORWARD, *BACKWARD, "norm"])
def test_one_wrong_value_in_any_output_is_found(tmp_path, op):
    problem = problem_of(op, seed=3)
    right = device.run(Kernel(), *problem)
    assert all(found["match"] for found in check(tmp_path, problem, right).values())
    wrong = {name: values.copy() for name, values in right.items()}
    for values in wrong.values():
        values.flat[values.size // 2] += 0.002 * np.abs(values).max()
    verdicts = check(tmp_path, problem, wrong)
    assert list(verdicts) == list(right)
    for name, found in verdicts.items():
        at = np.unravel_index(right[name].size // 2, right[name].shape)
        assert (found["mismatches"], found["max_abs"]["index"]) == (1, list(at)), name


@pytest.mark.parametrize("case", HARD_INPUTS, ids=lambda case: case["kind"])
def test_the_reference_is_right_on_hard_inputs(cli, case):
    np.save("x.npy", np.array(case["x"], case["dtype"]))
    right = np.array(case["y"], case["dtype"]).reshape(
        -1 if case["op"] == "norm" else np.shape(case["x"])
    )
    np.save("right.npy", right)
    np.save("wrong.npy", -right + 2 * (right == 0).astype(right.dtype))
    command = (case["op"], "x.npy", *case["args"], "--check")
    assert cli(*command, "right.npy").code == 0
    assert cli(*command, "right.npy", "--ulps", 4).code == 0
    assert cli(*command, "wrong.npy", "--ulps", 4).code == 1


@pytest.mark.parametrize(
    "flags",
    [
        "layernorm --axis 1 --like torch",
        "layernorm --out-dtype f16",
        "groupnorm --groups 2 --like megengine",
        "groupnorm-backward --groups 3 --format nhwc --dy x.npy",
        "rmsnorm --eps 0",
        "norm --p 0 --dim 0,2",
        "norm --p -1.5 --dim all --no-keepdims",
        "norm --p=-inf --like megengine",
        "norm --p 100 --dim 1",
    ],
)
@pytest.mark.parametrize("values", ["plain", "non-finite", "integers", "empty"])
def test_its_own_outputs_match(cli, flags, values):
    x = rows_of((3, 4, 6) if values != "empty" else (0, 4, 6))
    if values == "non-finite":
        x[0, 0, 0], x[1, 2, 3], x[2, 3] = np.nan, np.inf, 0
    np.save("x.npy", x.astype(np.int16) if values == "integers" else x)
    op, *words = flags.split()
    if cli(op, "x.npy", *words, "-o", "out.h5").code == 0:
        result = cli(op, "x.npy", *words, "--check", "out.h5", "--json")
        if values == "empty" and "--dim 0" not in flags:
            assert result.code == 2 and "nothing to check" in result.stdout
            return
        assert result.code == 0 and list(result.record["check"]) == list(result.record["outputs"])
    else:
        assert (op, values) == ("norm", "empty")


def test_references_are_as_for_outputs(cli):
    np.save("x.npy", rows_of((4, 16)))
    cli("layernorm", "x.npy", "-o", "out.h5:ln/", "-o", "rstd=r.npy", "-o", "one.npz:any")

    def checked(*specs):
        result = cli("layernorm", "x.npy", *(f"--check={each}" for each in specs), "--json")
        return list(result.record["check"]) if result.code == 0 else result.stderr

    assert checked("out.h5:ln") == ["y", "mean", "rstd"]
    assert checked("rstd=r.npy", "out.h5:ln/y") == ["y", "rstd"]
    assert checked("mean=out.h5:ln/") == ["mean"]
    assert checked("one.npz") == ["y"]
    assert "no output named 'var'" in checked("var=r.npy")
    assert "gives y twice" in checked("one.npz", "r.npy")
    assert "no values" in checked("f32[4,16]")
    assert cli("layernorm", "x.npy", "--rtol", 1).code == 2
    assert cli("layernorm", "x.npy", "--check", "one.npz", "--dry-run").code == 2


def test_tolerance_flags_override_the_bound(tmp_path):
    problem = problem_of()
    y = device.run(Kernel(), *problem)["y"]
    strict = check(tmp_path, problem, {"y": y}, "--ulps=0.5")["y"]
    assert ids(strict) == ["unknown"] and "sound kernel" in strict["causes"][0]["evidence"]
    unbiased = device.run(Kernel(fault="unbiased-variance"), *problem)["y"]
    loose = check(tmp_path, problem, {"y": unbiased}, "--atol=0.1")["y"]
    assert loose["match"] and "unbiased-variance" in loose["not_shown"]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_half_kernel_is_not_blamed_for_rounding_its_input(tmp_path, dtype):
    problem = problem_of(mean=30)
    narrow = {name: each.astype(dtype) for name, each in problem.tensors.items()}
    y = device.run(Kernel(), "layernorm", narrow, {})["y"]
    found = check(tmp_path, problem, {"y": y})["y"]
    assert found["match"] and found["inputs_rounded_to"] == dtype.name
    widened = check(tmp_path, problem, {"y": y.astype(F32)})["y"]
    assert ids(widened) == ["wrong-dtype"] and "--out-dtype" in widened["causes"][0]["fix"]
    assert check(tmp_path, problem, {"y": y.astype(F32)}, f"--out-dtype={dtype}")["y"]["match"]
    faulty = device.run(Kernel(fault="bias-ignored"), "layernorm", narrow, {})["y"]
    assert ids(check(tmp_path, problem, {"y": faulty})["y"]) == ["bias-ignored"]


def test_another_shape_is_a_mismatch_with_a_reason(cli):
    x = rows_of((4, 6))
    np.save("x.npy", x)
    cli("layernorm", "x.npy", "--like", "torch", "-o", "mean=kept.npy")
    np.save("columns.npy", np.linalg.norm(x, axis=0))
    for words, cause, fix in [
        ("layernorm --check mean=kept.npy", "wrong-shape", "--like torch"),
        ("norm --check columns.npy", "wrong-axis", "--dim 0"),
        ("rmsnorm --check columns.npy", "unknown", "this op"),
    ]:
        result = cli(*words.split(), "x.npy", "--json")
        (found,) = result.record["check"].values()
        assert result.code == 1 and ids(found) == [cause] and fix in found["causes"][0]["fix"]
        assert "the dump has shape" in cli(*words.split(), "x.npy").stdout


def test_layout_ops_must_be_exact(cli):
    x = rows_of((2, 3, 4))
    np.save("x.npy", x)

    def verdict(words, got):
        command = (*words.split(), "x.npy", "--check", saved(".", "got", got))
        assert "MATCH" in cli(*command).stdout
        return ids(cli(*command, "--json").record["check"]["y"])

    moved = x.transpose(2, 0, 1)
    assert verdict("permute --dims 2,0,1", moved) == []
    assert verdict("permute --dims 2,0,1", moved.astype(F16)) == []
    assert verdict("permute --dims 2,0,1", np.nextafter(moved, 9)) == ["unknown"]
    assert verdict("permute --dims 2,0,1", x.reshape(4, 2, 3)) == ["transposed"]
    assert verdict("reshape --to 6,4", x.reshape(6, 4)) == []
    assert verdict("broadcast --to 2,2,3,4", np.stack([x, x])) == []
    assert verdict("broadcast --to 2,2,3,4", np.stack([x, 0 * x])) == ["tail-unwritten"]


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_chains_carry_each_step_s_rounding(cli, dtype):
    x = rows_of((5, 8, 24), dtype)
    np.save("x.npy", x)

    def verdict(steps, got):
        result = cli("chain", "x.npy", *steps, "--check", saved(".", "got", got), "--json")
        return ids(result.record["check"]["y"])

    steps = ("permute --dims 1,0,2", "layernorm", "permute --dims 2,0,1", "reshape --to 24,40")
    for fault in (None, "unbiased-variance"):
        y = layernorm(x.transpose(1, 0, 2), Kernel(fault=fault)).transpose(2, 0, 1).reshape(24, 40)
        assert verdict(steps, y)[:1] == [fault] * bool(fault)
    twice = layernorm(layernorm(x).swapaxes(1, 2))
    steps = ("layernorm", "permute --dims 0,2,1", "layernorm", "norm --p 3")
    lengths = device.run(Kernel(), "norm", {"x": twice}, {"p": 3})["y"]
    assert verdict(steps[:3], twice) == verdict(steps, lengths) == []
    assert verdict(steps[:3], twice * dtype.type(1.1)) and verdict(steps, lengths * dtype.type(1.2))


@pytest.mark.parametrize("op", ["layernorm", "groupnorm-backward"])
def test_rows_split_over_tiles_give_the_same_verdict(tmp_path, op):
    problem = problem_of(op, width=250, seed=4)
    outputs = device.run(Kernel(fault="unbiased-variance"), *problem)
    whole, split = (check(tmp_path, problem, outputs, f"--memory={m}") for m in ("1GiB", "64KiB"))
    for name, found in whole.items():
        assert found["match"] == (name in ("mean", "dbias")) == split[name]["match"]
        assert (
            ids(found)[:1] == ids(split[name])[:1] == ["unbiased-variance"] * (not found["match"])
        )
        assert split[name]["max_abs"]["index"] == found["max_abs"]["index"]


def test_a_large_tensor_is_judged_in_full_within_the_budget(cli):
    x = rows_of((8192, 256))
    x[5001, 17] = 1000
    problem = Problem("layernorm", {"x": x.astype(F16)}, {})
    y = device.run(Kernel(device.as_a_tree, fault="half-overflow"), *problem)["y"]
    words = arguments(".", problem, {})
    with h5py.File("y.h5", "w") as file:
        file.create_dataset("y", data=y, chunks=(64, 64))
    tracemalloc.start()
    found = cli(*words, "--check=y.h5", "--memory=16MiB", "--json").record["check"]["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["mismatched_rows"] == 1 and ids(found) == ["half-overflow"]
    assert "x[5001,17] = 1000" in found["causes"][0]["evidence"]
    assert peak < 16 << 20


def test_it_owns_up_to_rows_whose_bound_checks_little(cli):
    np.save("x.npy", (rows_of((3, 256)) + np.array([[0], [1e6], [10]])).astype(F32))
    cli("layernorm", "x.npy", "-o", "y.npy")
    assert "in 1 row the mean so dwarfs" in cli("layernorm", "x.npy", "--check=y.npy").stdout
    assert "dwarfs" not in cli("layernorm", "x.npy", "--check=y.npy", "--atol=1e-5").stdout
