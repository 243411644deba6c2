"""An op on a gzip-chunked HDF5 dataset against h5py's own read of it, whichever axis is reduced.

Both run in this process, in turn, on a file in the page cache. A figure is the ratio of their best
times. Exits 1 if any is past the target.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import h5py
import numpy as np

from tensorop_cli.cli.main import run

TARGET = 1.3
COLUMNS = 4096

# The chunk shape (True leaves it to h5py; None is the whole axis), and the shuffle filter.
CHUNKINGS = {
    "h5py's choice": (True, False),
    "h5py's, shuffled": (True, True),
    "rows": ((16, None), False),
    "columns": ((None, 16), False),
    "small squares": ((32, 32), False),
    "uneven": ((100, 300), False),
    "large squares": ((1024, 1024), False),
}
OPS = {
    "norm 0": ["norm", "--dim", "0"],
    "norm 1": ["norm", "--dim", "1"],
    "norm all": ["norm", "--dim", "all"],
    "layernorm": ["layernorm"],
    "ln axis 0": ["layernorm", "--axis", "0"],
    "groupnorm": ["groupnorm", "--groups", "8"],
}


def write_input(path, x, chunks, shuffle):
    if chunks is not True:
        chunks = tuple(min(c or size, size) for c, size in zip(chunks, x.shape, strict=True))
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=chunks, compression="gzip", shuffle=shuffle)


def time_h5py(path):
    start = perf_counter()
    with h5py.File(path) as file:
        file["x"][()]
    return perf_counter() - start


def time_tensorop(path, op, flags):
    start = perf_counter()
    if run([op[0], str(path), *op[1:], *flags, "--quiet"]) != 0:
        sys.exit(f"{' '.join(op)} failed")
    return perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=32, help="size of the float32 tensor")
    parser.add_argument("--memory", default="32MiB", help="tensorop's budget")
    parser.add_argument("--threads", default="1", help="tensorop's workers; h5py has one")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    flags = ["--threads", args.threads, "--memory", args.memory]
    shape = ((args.mib << 20) // 4 // COLUMNS, COLUMNS)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)

    print(f"float32 {shape}, {' '.join(flags)}; time as a multiple of h5py's read")
    print(f"{'chunks':18}{'h5py':>8}" + "".join(f"{name:>11}" for name in OPS))
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.h5")
        for name, (chunks, shuffle) in CHUNKINGS.items():
            write_input(path, x, chunks, shuffle)
            rounds = [
                [time_h5py(path), *(time_tensorop(path, op, flags) for op in OPS.values())]
                for _ in range(args.runs)
            ]
            peer, *ours = np.min(rounds, axis=0)
            worst = max(worst, max(ours) / peer)
            ratios = "".join(f"{seconds / peer:11.2f}" for seconds in ours)
            print(f"{name:18}{peer * 1e3:5.0f} ms{ratios}", flush=True)
    print(f"worst {worst:.2f}, target {TARGET}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
