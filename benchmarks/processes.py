"""Times whole processes, from file to file, beside cp and NumPy scripts."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

GIB = 1 << 30
TENSOROP = str(Path(sys.executable).with_name("tensorop"))

_WIDTH = 4096
_NUMPY_LAYERNORM = """
import sys, numpy as np
x = np.load(sys.argv[1])
d = x - x.mean(-1, keepdims=True)
np.save(sys.argv[2], d / np.sqrt((d * d).mean(-1, keepdims=True) + 1e-5))
"""
_NUMPY_TRANSPOSE = "import sys, numpy as np; np.save(sys.argv[2], np.load(sys.argv[1]).T.copy())"
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Compared(NamedTuple):
    job: str
    seconds: float
    peak_mib: float
    peer: str
    peer_seconds: float


def start_up(folder: Path) -> Iterator[Compared]:
    x, y = folder / "small.npy", folder / "y.npy"
    np.save(x, np.random.default_rng(0).standard_normal((32, 768), np.float32))
    script = [sys.executable, "-c", _NUMPY_LAYERNORM, x, y]
    ours = {
        "layernorm of a 32 x 768 file": ["layernorm", x, "-o", y],
        "reshape of a layout alone": ["reshape", "f32[8,12,64]:(768,1,12)", "--to", "8,768"],
    }
    for job, words in ours.items():
        yield _compare(job, words, "NumPy script", script, [y], rounds=30)


def streaming(folder: Path, gib: int, layouts: tuple[str, ...]) -> Iterator[Compared]:
    """`layouts` are among NPY, HDF5 and one row."""
    for layout in layouts:
        suffix = ".h5" if layout == "HDF5" else ".npy"
        x, y = folder / f"x{suffix}", folder / f"y{suffix}"
        _write(x, (gib * GIB // 4 // _WIDTH, _WIDTH))
        words = ["layernorm", x, "-o", y, *(["--axis", "0"] if layout == "one row" else [])]
        copy = ["cp", "--reflink=never", x, y]
        job = f"layernorm of {gib} GiB, {layout}"
        yield _compare(job, words, "cp", copy, [y], rounds=5 if gib <= 2 else 1)
        x.unlink()


def permuting(folder: Path) -> Iterator[Compared]:
    x, y = folder / "x.npy", folder / "y.npy"
    for shape in [(16384, 16384), (20000, 13422)]:
        _write(x, shape)
        script = [sys.executable, "-c", _NUMPY_TRANSPOSE, x, y]
        job = f"permute of 1 GiB, {shape[0]} x {shape[1]}"
        yield _compare(
            job, ["permute", x, "--dims", "1,0", "-o", y], "NumPy script", script, [y], 2
        )
    x.unlink()


def _compare(
    job: str, words: list[object], peer: str, command: list[object], made: list[Path], rounds: int
) -> Compared:
    ours, theirs = [], []
    for _ in range(rounds):
        theirs.append(measure(command, made))
        ours.append(measure([TENSOROP, *words], made))
    return Compared(job, min(ours)[0], max(peak for _, peak in ours), peer, min(theirs)[0])


def measure(command: list[object], made: list[Path]) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    # The allocator settings of the in-memory benchmark are not what a user's shell has.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    measuring = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    seconds, peak = map(float, subprocess.check_output(measuring, env=environment).split())
    for path in made:
        path.unlink(missing_ok=True)
    return seconds, peak


def _write(path: Path, shape: tuple[int, int]) -> None:
    block = np.random.default_rng(0).standard_normal((1000, shape[1]), np.float32)
    starts = range(0, shape[0], len(block))
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("x", shape, np.float32)
            for start in starts:
                dataset[start : start + len(block)] = block[: shape[0] - start]
    else:
        with path.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for start in starts:
                file.write(block[: shape[0] - start].data)
    os.sync()
