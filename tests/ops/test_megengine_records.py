"""Results recorded from MegEngine 1.13.0 on the CPU."""

import numpy as np
import pytest
from op_support import KERNELS, assert_near_peer, recorded, run_to_arrays, save


def tensor(entry):
    return np.array(entry["values"], np.float32).reshape(entry["shape"])


@pytest.mark.parametrize("kernel", dict.fromkeys([KERNELS[0], "array"]))
@pytest.mark.parametrize(
    "case", recorded("megengine_ops.json"), ids=lambda case: " ".join([case["op"], *case["args"]])
)
def test_ops(cli, case, kernel):
    refs = {name: save(name, tensor(entry)) for name, entry in case["inputs"].items()}
    argv = [case["op"], refs.pop("x"), *case["args"], "--like", "megengine", "--kernel", kernel]
    _, outputs = run_to_arrays(cli, *argv, *(f"--{name}={ref}" for name, ref in refs.items()))
    assert set(outputs) == set(case["outputs"])
    for name, entry in case["outputs"].items():
        assert_near_peer(outputs[name], tensor(entry), name)


def test_view_or_copy_verdicts(cli):
    for case in recorded("megengine_reshape.jsonl"):
        axes = ",".join(map("{}({})".format, case["shape"], case["strides"]))
        outcome = cli("reshape", f"{{{axes} Float32}}", "--to", case["to"], "--json")
        assert outcome.code == 0, (case, outcome.stderr)
        y = outcome.record["outputs"]["y"]
        assert y["shape"] == case["to"], case
        assert y["view"] == (case["view_strides"] is not None), case
        if y["view"]:
            # The stride of an axis of size 1 means nothing.
            strides = zip(y["shape"], y["strides"], case["view_strides"], strict=True)
            assert all(got == want for size, got, want in strides if size > 1), case
