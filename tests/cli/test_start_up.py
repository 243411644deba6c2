"""Heavy libraries stay out of the commands that have no need of them."""

import json
import shlex
import subprocess
import sys

import numpy as np

from tensorop_cli.ops import OPS

OPTIONAL = {"h5py", "hdf5plugin", "ml_dtypes", "dask", "distributed", "zarr", "cupy", "matplotlib"}
OPTIONAL |= {"scipy", "threadpoolctl"}

ON_LAYOUTS = [
    "layernorm f32[8,768] --weight f32[768] --bias f32[768]",
    "rmsnorm bf16[?,768] --like torch",
    "groupnorm f16[2,32,8,8] --groups 8 --json",
    "layernorm-backward f32[8,768] --dy f32[8,768]",
    "rmsnorm-backward f32[...] --dy f32[8,768]",
    "instancenorm f32[?,?,4] --weight f32[3]",
    "instancenorm-backward f32[2,3,4] --dy f32[...]",
    "batchnorm f32[2,3,4] --running-mean f32[3] --running-var f32[3] --training",
    "batchnorm-backward f32[2,3] --dy f32[2,3] --running-mean f32[3] --running-var f32[?]",
    "groupnorm-backward f32[2,32] --dy f32[2,32] --dry-run -o grads.h5",
    "norm f32[1000000,1000000] --p 0 --like megengine",
    "normalize f32[?,768] --like torch",
    "softmax bf16[...] --scale 0.125",
    "logsoftmax f32[8,768] --dim 0",
    "softmax-backward f32[8,768] --dy f32[8,768]",
    "logsoftmax-backward f32[?,768] --dy f32[8,?]",
    "attention bf16[?,32,2048,128] --k bf16[1,8,?,128] --v bf16[...] --causal",
    "attention-backward f32[8,16] --k f32[9,16] --v f32[9,4] --dy f32[8,4]",
    "rope f16[2,?,8,64] --format bshd",
    "matmul f32[...] --weight i8[512,64] --weight-scale f32[4,64]",
    "gelu f32[8,768] --up f32[8,?]",
    "silu f32[...]",
    "cross-entropy bf16[?,50257] --target i64[8]",
    "cross-entropy-backward f32[2,8,100] --target i64[2,8]",
    "broadcast '{2(3),3(1) Float32}' --to-from i64[3]",
    "reshape f32[1,32,12,64]:(24576,64,2048,1) --to 1,32,768",
    "permute f32[4,6][::-1] --dims 1,0",
    "chain f32[4,6] 'permute --dims 1,0' 'reshape --to -1' norm",
    "inspect f32[4,3]:(1,1)",
]

SCRIPT = """
import json, sys
from tensorop_cli.cli.main import run
codes = [run(argv) for argv in json.loads(sys.argv[1])]
print(json.dumps([codes, list(sys.modules)]))
"""


def packages_loaded(lines, folder):
    """By one fresh process that runs all these commands."""
    commands = json.dumps([shlex.split(line) for line in lines])
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, commands], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    codes, modules = json.loads(done.stdout.splitlines()[-1])
    assert codes == [0] * len(lines), done.stderr
    return {module.partition(".")[0] for module in modules}


def test_layouts_alone_need_neither_numpy_nor_h5py(tmp_path):
    assert {line.split()[0] for line in ON_LAYOUTS} == {*OPS, "chain", "inspect"}
    assert packages_loaded(ON_LAYOUTS, tmp_path) & {"numpy", *OPTIONAL} == set()


def test_help_needs_no_heavy_library(tmp_path):
    loaded = packages_loaded(["--help", "--version", "layernorm --help"], tmp_path)
    assert loaded & {"numpy", *OPTIONAL} == set()


def test_an_npy_job_needs_numpy_alone(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 6), np.float16))
    lines = ["layernorm x.npy -o y.npy --json", "norm x.npy@bf16 -o z.npy -q"]
    assert packages_loaded(lines, tmp_path) & {"numpy", "rich", *OPTIONAL} == {"numpy"}
