"""What the tests of batches and clusters share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

TENSOROP = [sys.executable, "-m", "tensorop_cli"]
JOURNAL = ".tensorop-jobs.txt.journal"


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(0.5, 2, shape).astype(dtype)


def save_inputs(*names, shape=(4, 6)):
    arrays = [normal(*shape, seed=seed) for seed in range(len(names))]
    for name, array in zip(names, arrays, strict=True):
        np.save(name, array)
    return arrays


def write_lines(lines):
    Path("jobs.txt").write_text("".join(f"{line}\n" for line in lines))


def batch(cli, lines, *flags):
    """The exit code and the records. With `lines` None, the file is left as it is."""
    if lines is not None:
        write_lines(lines)
    outcome = cli("batch", "jobs.txt", "--json", *flags)
    return outcome.code, [json.loads(line) for line in outcome.stdout.splitlines()]


def outcomes(records):
    return [each["skip"]["reason"] if "skip" in each else each["status"] for each in records]


def load(ref):
    """With the format's own library."""
    path, _, key = str(ref).partition(":")
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return file[key][()]
    if path.endswith(".zarr"):
        import zarr

        return zarr.open_array(path, path=key, mode="r")[...]
    if path.endswith(".safetensors"):
        from safetensors.numpy import load_file

        return load_file(path)[key]
    if key:
        with np.load(path) as archive:
            return archive[key]
    return np.load(path)


def contents(folder="."):
    """All that a folder holds but the journal. HDF5 counts by its tensors and their attributes."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".h5":
            with h5py.File(path) as file:
                keys = []
                file.visit(keys.append)
                for key in keys:
                    if isinstance(node := file[key], h5py.Dataset):
                        found[f"{name}:{key}"] = node.shape, node[()].tobytes(), dict(node.attrs)
        elif name != JOURNAL:
            found[name] = path.read_bytes() if path.is_file() else None
    return found


def start(*words, **options):
    """A real process, in a group of its own, whose records can be read as they come."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*TENSOROP, *words], text=True, start_new_session=True, **pipes)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def open_files():
    return len(os.listdir("/dev/fd"))
