"""Record what a built checkout does: `python tests/release/record.py CHECKOUT`.

Give it the release, never the code under test. It rewrites stored/, journal.sql and recorded.jsonl.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import observe
from ml_dtypes import bfloat16

BATCHES = {
    "jobs.txt": """\
# Comments, blank lines and a leading tensorop are allowed.

tensorop layernorm x.npy --weight in.npz:w -o a.h5:ln/
norm a.h5:ln/y --p inf -o a.npy
chain a.npy 'permute --dims 2,1,0' \\
    rmsnorm -o a.h5:chain
""",
    "mixed.txt": """\
inspect in.npz:w --stats
compare in.npz:f16 x.npy
layernorm dumps.npz:x --check dumps.npz:unbiased-variance
norm absent.npy -o a.npy
norm a.npy
norm x.npy --pp 2
norm x.npy | cat
probe norm
norm x.npy -o b.npy
""",
    "done.txt": """\
norm x.npy --p 3 -o done.npy
rmsnorm x.npy --weight in.npz:w -o done.h5:rms/
""",
}
OUTPUTS = [
    *(f"layernorm in.npz:bf16@bf16 -o out.{end}" for end in ("npy", "npz", "safetensors", "zarr")),
    "layernorm in.npz:bf16@bf16 -o out.h5 --compress gzip",
    "layernorm x.npy -o out.bin",
]


def inputs(random):
    x = random.normal(0.5, 2, (2, 4, 6))
    odd = x.astype("f4")
    odd[0, 0, 0], odd[0, 1, 1], odd[1, 0] = np.nan, np.inf, 0
    floats = {"dy": x.shape, "w": 6, "b": 6, "c": 4, "big": (24, 100)}
    return {name: random.normal(1, 1, shape).astype("f4") for name, shape in floats.items()} | {
        "f16": x.astype("f2"),
        "bf16": x.astype(bfloat16).view("V2"),
        "f32": x.astype("f4"),
        "f64": x,
        "i32": (x * 10).astype("i4"),
        "u8": np.abs(x * 10).astype("u1"),
        "i64": (x * 2**56).astype("i8"),
        "bool": x > 0,
        "c64": (x + 1j * x[::-1]).astype("c8"),
        "odd": odd,
        "shape": np.array([8, 6]),
    }


def dumps(random):
    """Inputs, and the outputs of simulated kernels under the name of their fault."""
    import device_kernels

    def kernel(fault, x, op="layernorm", flags=None, detail=0, **tensors):
        faulty = device_kernels.Kernel(fault=fault, detail=detail)
        return device_kernels.run(faulty, op, {"x": x} | tensors, flags or {})

    shapes = {"x": (6, 20), "dy": (6, 20), "w": 20, "b": 20}
    shapes |= dict.fromkeys(["image", "image-dy"], (2, 4, 3, 3))
    found = {name: random.normal(0.5, 1, shape).astype("f4") for name, shape in shapes.items()}
    x, dy, image, affine = found["x"], found["dy"], found["image"], {"weight": found["w"]}
    found |= {"tiny": x * 3e-3, "offset": x + 1000, "half": x.astype("f2")}
    found["large"] = (x * 120).astype("f2")
    for fault in "sound", "weight-ignored", "bias-ignored", "one-plus-weight":
        found[fault] = kernel(fault, x, bias=found["b"], **affine)["y"]
    faults = ["unbiased-variance", "mean-not-subtracted", "padding-counted", "wrong-axis"]
    on = dict.fromkeys([*faults, "tail-unwritten", "transposed", "half-accumulation"], "x")
    on |= {"eps-value": "tiny", "eps-outside-sqrt": "tiny", "one-pass-variance": "offset"}
    on |= {"half-overflow": "large"}
    found |= {fault: kernel(fault, found[name])["y"] for fault, name in on.items()}
    for fault in "wrong-groups", "wrong-format":
        found[fault] = kernel(fault, image, "groupnorm", {"groups": 2})["y"]
    gradients = kernel(None, x, "layernorm-backward", dy=dy, **affine)
    return found | {
        **{f"grads/{name}": each for name, each in gradients.items()},
        "unknown": found["sound"] + random.normal(0, 0.1, x.shape).astype("f4"),
        "wrong-shape": kernel(None, x)["y"].reshape(3, 40),
        "wrong-dtype": kernel(None, found["half"])["y"],
        "rounded-inputs": kernel(None, found["half"])["y"],
        "rstd-is-variance": kernel("rstd-is-variance", x)["rstd"],
        "signed-extreme": kernel("signed-extreme", x, "norm", {"p": np.inf})["y"],
        "norm-overflow": kernel("half-overflow", found["large"], "norm", {"p": 2})["y"],
        "dx-unbiased": kernel("unbiased-variance", x, "layernorm-backward", dy=dy)["dx"],
        "dx-groups": kernel(
            "wrong-groups", image, "groupnorm-backward", {"groups": 2}, dy=found["image-dy"]
        )["dx"],
    }


def store_files():
    shutil.rmtree(observe.STORED, ignore_errors=True)
    observe.STORED.mkdir()
    random = np.random.RandomState(0)
    with contextlib.chdir(observe.STORED):
        arrays = inputs(random)
        np.savez("in.npz", **arrays)
        np.save("x.npy", arrays["f32"])
        np.savez("dumps.npz", **dumps(random))
        for name, text in BATCHES.items():
            Path(name).write_text(text)
        for command in [*OUTPUTS, "batch done.txt --jobs 1 --journal journal"]:
            assert observe.run(command)["exit"] == 0, command
        observe.JOURNAL.write_text(observe.read_journal("journal"))
        Path("journal").unlink()


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(checkout), str(checkout / "tests/analysis")]
    store_files()
    with observe.RECORDED.open("w") as file:
        for case in observe.cases():
            print(json.dumps([case, observe.observe(case)], separators=(",", ":")), file=file)
