"""--check, compare and inspect --stats beside layernorm itself, PyTorch and NumPy. Prints Markdown.

python benchmarks/large_checks.py [--only 'bf16 rows of 3'] [--mib 256] [--rounds 3]
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch.nn.functional import layer_norm

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WIDTHS = {"rows of 2048": 2048, "rows of 3": 3, "one row": 0}
RATIOS = [
    ("match", "layernorm"),
    ("match", "PyTorch"),
    ("mismatch", "layernorm"),
    ("equal", "NumPy, equal"),
    ("different", "NumPy, different"),
    ("stats", "layernorm"),
]
_ALLCLOSE = """
import sys, numpy as np
a, b = map(np.load, sys.argv[1:])
if a.itemsize == 2:
    a, b = ((each.astype(np.uint32) << 16).view(np.float32) for each in (a, b))
sys.exit(not np.allclose(a, b))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Time ratio (seconds) |", *(f"{ours} / {other} |" for ours, other in RATIOS))
    print("|---" * (1 + len(RATIOS)) + "|")
    for dtype, rows in itertools.product(DTYPES, WIDTHS):
        if re.search(options.only, f"{dtype} {rows}"):
            size = (options.mib << 20) // DTYPES[dtype].itemsize
            width = WIDTHS[rows] or size
            with tempfile.TemporaryDirectory() as folder:
                times = measure(Path(folder), dtype, (size // width, width), options.rounds)
            cells = (f"{times[a] / times[b]:.2f} ({times[a]:.2f}) |" for a, b in RATIOS)
            print(f"| {dtype} {rows} |", *cells, flush=True)


def measure(folder: Path, dtype: str, shape: tuple[int, int], rounds: int) -> dict[str, float]:
    """The best time of each. The dumps are PyTorch's, and the wrong one has too large an eps."""
    torch.manual_seed(0)
    x = torch.randn(shape).add_(0.5).to(DTYPES[dtype])
    y, wrong = (layer_norm(x.double(), shape[1:], eps=eps).to(x.dtype) for eps in (1e-5, 0.1))
    paths = {name: folder / f"{name}.npy" for name in ("x", "y", "copy", "wrong")}
    for path, values in zip(paths.values(), (x, y, y, wrong), strict=True):
        np.save(path, (values if dtype == "f32" else values.view(torch.uint16)).numpy())
    ref = {name: f"{path}{'@bf16' * (dtype == 'bf16')}" for name, path in paths.items()}
    tensorop, numpy = [sys.executable, "-m", "tensorop_cli"], [sys.executable, "-c", _ALLCLOSE]
    output = folder / "out.safetensors"
    commands = {
        "layernorm": (0, [*tensorop, "layernorm", ref["x"], "-o", output]),
        "match": (0, [*tensorop, "layernorm", ref["x"], "--check", ref["y"]]),
        "mismatch": (1, [*tensorop, "layernorm", ref["x"], "--check", ref["wrong"]]),
        "equal": (0, [*tensorop, "compare", ref["copy"], ref["y"]]),
        "different": (1, [*tensorop, "compare", ref["wrong"], ref["y"]]),
        "NumPy, equal": (0, [*numpy, paths["copy"], paths["y"]]),
        "NumPy, different": (1, [*numpy, paths["wrong"], paths["y"]]),
        "stats": (0, [*tensorop, "inspect", "--stats", ref["x"]]),
    }
    laps: dict[str, list[float]] = {name: [] for name in (*commands, "PyTorch")}
    for _ in range(rounds):
        for name, (code, words) in commands.items():
            start = perf_counter()
            done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
            laps[name].append(perf_counter() - start)
            if (
                done.returncode != code
                or done.stderr
                or (name == "mismatch" and "eps" not in done.stdout)
            ):
                sys.exit(f"{name} went wrong:\n{done.stdout}{done.stderr}")
            output.unlink(missing_ok=True)
        start = perf_counter()
        torch.testing.assert_close(y, layer_norm(x.double(), shape[1:]).to(y.dtype))
        laps["PyTorch"].append(perf_counter() - start)
    return {name: min(each) for name, each in laps.items()}


if __name__ == "__main__":
    main()
