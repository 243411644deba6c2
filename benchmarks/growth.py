"""How time and memory grow with the keys of a container, and with the size of a .pt file.

Each case is a new process, at one size and at ten times it. Exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
from batch import MEASURE, MOST_TIME_GROWTH

BUDGET_MIB = 16
MOST_PT_MIB = 400
SUFFIXES = (".safetensors", ".npz", ".h5")
X = np.random.default_rng(0).standard_normal((32, 768), np.float32)


def measure(*words):
    """Seconds, and peak MiB."""
    command = [sys.executable, "-c", MEASURE, "-m", "tensorop_cli", *words]
    seconds, peak = map(float, subprocess.check_output(command).splitlines()[-1].split())
    return seconds, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def save(path, keys):
    arrays = {f"layer{number}": X[0, :64] + number for number in range(keys)}
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    elif path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        safetensors.numpy.save_file(arrays, path)


def run_batch(lines):
    Path("jobs.txt").write_text("\n".join(lines))
    return measure("batch", "jobs.txt", "--quiet")


def read(suffix, keys):
    save(f"in{suffix}", keys)
    return run_batch(f"norm in{suffix}:layer{number}" for number in range(keys))


def write(suffix, jobs):
    np.save("x.npy", X)
    return run_batch(f"layernorm x.npy -o {jobs}{suffix}:y{number}" for number in range(jobs))


def compare(suffix, keys):
    save(f"got{suffix}", keys)
    shutil.copy(f"got{suffix}", f"want{suffix}")
    return measure("compare", f"got{suffix}", f"want{suffix}", "--json", f"--memory={BUDGET_MIB}M")


def large_pt():
    import torch

    # Pages that are never written take no memory here.
    torch.save({"x": torch.from_numpy(np.zeros((1 << 18, 1 << 12), np.float32))}, "large.pt")
    seconds, peak = measure("norm", "large.pt:x", "-o", "y.npy", "--quiet")
    print(f"norm of a 4 GiB tensor in a .pt file: {seconds:.1f} s, {peak:.0f} MiB")
    return [f"a .pt file took more than {MOST_PT_MIB} MiB"] * (peak > MOST_PT_MIB)


CASES = {"read": (read, 200), "write": (write, 50), "compare": (compare, 2000)}


def growth(name):
    (case, size), missed = CASES[name], []
    for suffix in SUFFIXES:
        (seconds, peak), (more_seconds, more_peak) = case(suffix, size), case(suffix, 10 * size)
        print(
            f"{name:8}{suffix:13}{size:6,}: {seconds:5.2f} s {peak:4.0f} MiB   "
            f"{10 * size:6,}: {more_seconds:5.2f} s {more_peak:4.0f} MiB",
            flush=True,
        )
        if more_seconds > MOST_TIME_GROWTH * seconds:
            missed.append(f"{name} {suffix}: time grew more than {MOST_TIME_GROWTH}x")
        if more_peak - peak > BUDGET_MIB:
            missed.append(f"{name} {suffix}: memory grew by more than {BUDGET_MIB} MiB")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "pt"], default=[*CASES, "pt"])
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in parser.parse_args().cases:
            missed += large_pt() if name == "pt" else growth(name)
    sys.exit("\n".join(f"missed, {text}" for text in missed) or 0)


if __name__ == "__main__":
    main()
