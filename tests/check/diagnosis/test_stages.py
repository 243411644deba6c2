"""A fault is traced to its stage, and named if it has a name."""

import json
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import staged_kernels as staged
from device_kernels import F32
from trials import VISIBLE, check, run_command

CASES = Path(__file__).parents[2] / "cases"
with h5py.File(CASES / "faults.h5") as file:
    EXAMPLES = json.loads(file.attrs["cases"])


def visible_trial(names, **sizes):
    rng, faults = np.random.default_rng(13), [staged.FAULTS[name] for name in names]
    while (trial := staged.trial(rng, *faults, **sizes)).size <= VISIBLE:
        pass
    return trial, faults


def assert_traced(folder, trial, faults, *flags):
    (found,) = check(folder, trial, trial.outputs, *flags).values()
    causes = found["causes"][: len(faults)]
    for fault in faults:
        truths = {(fault.id or "unknown", stage) for stage in fault.stages}
        assert truths & {(cause["id"], cause["stage"]) for cause in causes}, f"{trial}: {causes}"
    assert all(cause["evidence"] and cause["fix"] for cause in causes)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["name"])
def test_an_example_of_each_kind(monkeypatch, example):
    monkeypatch.chdir(CASES)
    (found,) = run_command(*example["command"])["check"].values()
    assert found["match"] == example["match"]
    for field, right in (("id", example["ids"]), ("stage", example["stages"])):
        assert not right or found["causes"][0][field] in right


@pytest.mark.parametrize("name", staged.FAULTS)
def test_one_fault(tmp_path, name):
    assert_traced(tmp_path, *visible_trial([name], widths=(96, 256, 320), rows=(12, 32)))


@pytest.mark.parametrize("names", staged.PAIRS, ids=" and ".join)
def test_two_faults_are_both_reported(tmp_path, names):
    trial, faults = visible_trial(names, dtypes=(F32,), widths=(256,), rows=(32,))
    assert_traced(tmp_path, trial, faults)


@pytest.mark.parametrize(
    "name",
    [
        "x read with other strides",
        "partial statistics",
        "another row's statistics",
        "weight misplaced",
        "a term of dx",
        "rows left out of dweight",
    ],
)
def test_a_large_tensor_is_diagnosed_within_the_budget(tmp_path, name):
    trial, faults = visible_trial([name], dtypes=(F32,), widths=(1024,), rows=(1024,))
    tracemalloc.start()
    try:
        assert_traced(tmp_path, trial, faults, "--memory=16MiB")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_fault_without_a_name_gives_the_recovered_numbers(tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 200)).astype(F32)
    factors = np.array([1.02, 1.2, 1.31, 1.07, 1.11, 1.29, 1.05, 1.16, 1.24], F32)[:, None]
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * factors
    (cause,) = check(tmp_path, staged.Trial("rmsnorm", {"x": x}, {}, {}, 0), {"y": y})["y"][
        "causes"
    ]
    assert (cause["id"], cause["stage"]) == ("unknown", "statistics")
    assert "rstd, which is 1.02 to 1.31 times" in cause["evidence"]
