"""`tensorop backends`."""

import sys

import pytest
from standin_device import Machine

from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs import selftest
from tensorop_cli.native.cpu import library
from tensorop_cli.native.cuda.programs import VARIANTS
from tensorop_cli.ops.normalise.kernels.cpu import CpuNormalise


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_what_cannot_run_has_a_reason_and_is_no_failure(cli, no_cupy):
    outcome = cli("backends", "--json")
    kernels = {(each["backend"], each["kernel"]): each for each in outcome.record["kernels"]}
    assert outcome.code == 0 and outcome.record["gpus"] == []
    assert [key for key, each in kernels.items() if each["available"]] == [
        ("numpy", name) for name in (*library.runnable(), "array")
    ]
    assert kernels["cupy", "cuda"]["reason"] == "CuPy is not installed"
    report = cli("backends").stdout
    assert "cannot run: CuPy is not installed" in report and "tensorop-cli[cuda12]" in report
    assert report.count("(default)") == 1


def test_asking_for_a_backend_that_cannot_run_fails(cli, no_cupy):
    assert cli("backends", "--backend", "cupy").code == 3
    assert cli("backends", "--backend", "numpy", "--device", 0).code == 2


def test_each_gpu_is_listed(standin, cli):
    assert [gpu["device"] for gpu in cli("backends", "--json").record["gpus"]] == [0, 1]
    report = cli("backends", "--device", 1).stdout
    assert "GPU 1  Stand-in, 80 GiB, compute capability 9.0" in report
    assert "GPU 0" not in report and "numpy" not in report


def test_every_cpu_build_passes(cli):
    outcome = cli("backends", "--test", "--backend", "numpy", "--json")
    *builds, reference = outcome.record["kernels"]
    assert outcome.code == 0 and reference["test"] is None
    for each in builds:
        passed = {"cases": len(selftest.CASES), "failed": 0, "failures": []}
        assert each["test"] == (passed if each["available"] else None)


def test_the_cases_try_every_cuda_variant(standin):
    assert selftest.check_kernels([Settings.read({"backend": "cupy"})]) == [[]]
    assert VARIANTS.keys() <= {each.kind for each in Machine.log}


def test_both_kernels_of_the_chosen_gpu_are_tested(standin, cli, monkeypatch):
    monkeypatch.setattr(selftest, "CASES", selftest.CASES[:1])
    outcome = cli("backends", "--test", "--device", 1)
    assert outcome.code == 0 and outcome.stdout.count("passed 1 case") == 2
    assert {each.device for each in Machine.log} == {1}


@pytest.mark.parametrize("spoil", [lambda y: y * (1 + 2.0**-21), lambda y: float("nan")])
def test_a_kernel_that_is_a_little_wrong_is_caught(cli, monkeypatch, spoil):
    normalise = CpuNormalise.normalise

    def spoilt(self, how, x, weight, bias, frame, y, statistics, *skip):
        normalise(self, how, x, weight, bias, frame, y, statistics, *skip)
        if self.device.name == "portable":
            y.flat[-1] = spoil(y.flat[-1])

    case = next(each for each in selftest.CASES if each.dtype.short == "f32")
    monkeypatch.setattr(selftest, "CASES", [case])
    monkeypatch.setattr(CpuNormalise, "normalise", spoilt)
    outcome = cli("backends", "--test", "--backend", "numpy")
    assert outcome.code == 1 and outcome.stdout.count("FAILED") == 1
    assert "numpy portable  layernorm f32 (9, 768): y is off by" in outcome.stdout
