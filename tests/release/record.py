"""Record the last release in observe.RELEASES: `python tests/release/record.py CHECKOUT`.

Give it a built checkout of that commit, never the code under test. In the release's folder it
rewrites journal.sql, recorded.jsonl, and all of stored/ but kernels.py. It needs PyTorch.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import observe

RELEASE = observe.RELEASES[-1]
OUTPUTS = {
    **{
        f"out.{end}": f"layernorm in.npz:bf16@bf16 -f -o out.{end}"
        for end in ("npy", "npz", "safetensors", "zarr")
    },
    "out.h5": "layernorm in.npz:bf16@bf16 -f -o out.h5 --compress gzip",
    "onnx.h5": "capture model.onnx --input x=x.npy -o onnx.h5",
    "failure.npz": "verify rmsnorm kernels.py:one_plus --dtype f32 --width 8 -o failure.npz",
}
BATCH = ["done.npy", "done.h5"]


def save_onnx_model():
    import onnx
    from onnx import helper, numpy_helper

    nodes = [
        helper.make_node("Mul", ["x", "w"], ["h"], "scale"),
        helper.make_node("LayerNormalization", ["h", "w"], ["n"], "norm"),
        helper.make_node("Softmax", ["n"], ["y"], "softmax"),
    ]
    x, y = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 4, 6])] for n in "xy")
    weight = numpy_helper.from_array(np.load("in.npz")["w"], "w")
    graph, opsets = helper.make_graph(nodes, "model", x, y, [weight]), [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "model.onnx")
    return ["model.onnx"]


def save_traces():
    """A reference, an honest port in bfloat16, and two faulty ones."""
    import torch
    from torch import nn

    from tensorop_cli.testing import capture

    names = ["reference.h5", "bf16.h5", "one-plus.h5", "transposed.h5"]
    for name in names:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.RMSNorm(16, 1e-5), nn.GELU(), nn.LayerNorm(16))
        x, (linear, norm, *_) = torch.randn(6, 16), model.requires_grad_(False)
        norm.weight.uniform_(0.5, 1.5)
        if name == "bf16.h5":
            model, x = model.bfloat16(), x.bfloat16()
        elif name == "one-plus.h5":
            norm.forward = lambda x, w=norm.weight: torch.rms_norm(x, (16,), 1 + w, 1e-5)
        elif name == "transposed.h5":
            linear.weight.copy_(linear.weight.T.clone())
        with capture(model, name):
            model(x)
    return names


def save_dumps():
    """The outputs of faulty kernels on dumps.npz:x, under the name of their cause."""
    x = np.load("dumps.npz")["x"]
    powers = np.exp(x)
    np.savez(
        "more.npz",
        **{
            "softmax": powers / powers.sum(-1, keepdims=True),
            "wrong-axis": powers / powers.sum(0),
            "wrong-temperature": powers**2 / (powers**2).sum(-1, keepdims=True),
            "partial-sum": x / np.sqrt((x * x)[:, :16].sum(-1, keepdims=True) / 20 + 1e-5),
        },
        variance=np.linspace(0.5, 2, 4, dtype="f4"),
    )
    return ["more.npz"]


def store_files():
    with observe.fresh_folder(RELEASE):
        for name in [*OUTPUTS, *BATCH]:
            shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink(missing_ok=True)
        names = [*save_onnx_model(), *save_traces(), *save_dumps(), *OUTPUTS, *BATCH]
        for command in [*OUTPUTS.values(), "batch done.txt --jobs 1 --journal journal"]:
            assert observe.run(command)["exit"] == command.startswith("verify"), command
        (RELEASE / "journal.sql").write_text(observe.read_journal("journal"))
        for name in names:
            shutil.rmtree(RELEASE / "stored" / name, ignore_errors=True)
            shutil.move(name, RELEASE / "stored" / name)


if __name__ == "__main__":
    sys.path.insert(0, checkout := str(Path(sys.argv[1]).resolve()))
    import tensorop_cli

    assert tensorop_cli.__file__.startswith(checkout)
    store_files()
    with (RELEASE / "recorded.jsonl").open("w") as file:
        for case in observe.cases(RELEASE):
            seen = observe.observe(RELEASE, case)
            print(json.dumps([case, seen], separators=(",", ":")), file=file)
