"""`probe`: its inputs show every fault, and its commands run as printed."""

import shlex

import device_kernels as device
import h5py
import numpy as np
import pytest
import trials
from device_kernels import BF16, F16, F32, Kernel


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "flags"),
    [
        ("layernorm", BF16, "4,1024", {}),
        ("layernorm", F32, "2,3,8", {}),
        ("rmsnorm", F16, "4,512", {}),
        ("groupnorm", F16, "2,4,4,16", {"groups": 4, "format": "nhwc"}),
        ("layernorm-backward", F32, "4,64", {}),
        ("norm", F16, "8,256", {"p": 2}),
        ("norm", BF16, "8,8", {"p": -np.inf}),
    ],
    ids=str,
)
def test_every_fault_is_named_on_some_probe(tmp_path, op, dtype, shape, flags):
    probes = list(trials.probe_problems(tmp_path, op, dtype, shape, flags))
    assert probes[0][1].tensors["x"].shape == tuple(map(int, shape.split(",")))
    assert all(problem.tensors["x"].dtype == dtype for _, problem in probes)
    assert not list(trials.causes_on_probes(tmp_path, probes, Kernel(form="cast early")))
    for fault in trials.probe_faults(op, dtype, flags):
        kernel = Kernel(fault=fault, detail=1)
        assert fault in trials.causes_on_probes(tmp_path, probes, kernel), fault


def test_the_printed_commands_check_the_results(cli):
    made = cli("probe", "layernorm", "--shape=3,40", "--normalized-shape=40", "--eps=1e-6")
    commands = [line for line in made.stdout.splitlines() if line.startswith("tensorop ")]
    with h5py.File("probes.h5") as probes, h5py.File("results.h5", "w") as results:
        assert len(commands) == len(probes) > 4
        for name, group in probes.items():
            tensors = {key: values[...] for key, values in group.items()}
            results[f"{name}/y"] = device.run(Kernel(), "layernorm", tensors, {"eps": 1e-6})["y"]
    assert [cli(*shlex.split(line)[1:]).code for line in commands] == [0] * len(commands)


def test_the_values_do_not_depend_on_the_budget(cli):
    for name, memory in (("a.h5", "16KiB"), ("b.safetensors", "1GiB")):
        assert cli("probe", "rmsnorm", "--shape=9,70", "-o", name, "--memory", memory).code == 0
    assert cli("compare", "a.h5", "b.safetensors", "--ulps=0").code == 0


def test_it_says_what_no_input_can_show(cli):
    # A float16 sum of magnitudes overflows only when the result does.
    record = cli("probe", "norm", "--p=1", "--dtype=f16", "--json").record
    assert record["not_shown"] == ["half-overflow"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mish", "not an op"),
        ("layernorm --groups 2", "has no --groups"),
        ("layernorm --shape 0,8", "holds no values"),
        ("layernorm --dtype i8", "not a float dtype"),
        ("layernorm -o x.npy", "takes one tensor"),
        ("groupnorm --groups 5", "does not divide"),
        ("norm -o taken.h5", "exists"),
    ],
)
def test_bad_usage(cli, words, message):
    cli("probe", "permute", "--dims=1,0", "-o", "taken.h5")
    result = cli("probe", *words.split())
    assert result.code == 2 and message in result.stderr
