"""Small things that the tests of the ops share."""

import json
from pathlib import Path

import h5py
import numpy as np
from accuracy_values import DTYPES

import tensorop_cli
from tensorop_cli.native.cpu.library import runnable

KERNELS = (*runnable(), "array")
CASES_FOLDER = Path(__file__).parents[1] / "cases"


def recorded(name):
    text = (CASES_FOLDER / name).read_text()
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in text.splitlines()]
    return json.loads(text)


def call(op, x, **keywords):
    return getattr(tensorop_cli, op)(x, **keywords)


def outputs_of(result):
    named = result._asdict() if isinstance(result, tuple) else {"y": result}
    return {name: array for name, array in named.items() if array is not None}


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0.5, 2, shape).astype(dtype)


def save(name, array):
    """Write NAME.npy in the working directory, and return the reference that reads it."""
    np.save(f"{name}.npy", array)
    return f"{name}.npy@bf16" if array.dtype == DTYPES["bf16"] else f"{name}.npy"


def command(op, x, **keywords):
    """The command line that means the same as the Python call."""
    argv = [op.replace("_", "-"), save("x", x)]
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [f"--{flag}", save(name, value) if isinstance(value, np.ndarray) else value]
    return argv


def run_to_arrays(cli, *argv):
    """Run a command that must succeed; return its record and every output."""
    outcome = cli(*argv, "-o", "out.h5", "--json")
    assert outcome.code == 0, outcome.stderr
    with h5py.File("out.h5") as file:
        outputs = {name: file[name][()] for name in file}
    Path("out.h5").unlink()
    return outcome.record, outputs


def assert_near_peer(got, peer, name=""):
    """A peer's float32 arithmetic loses a few bits, relative to the size of the whole output."""
    assert (got.dtype, got.shape) == (peer.dtype, peer.shape), name
    relative = 16 * np.finfo(peer.dtype).eps
    scale = np.sqrt(np.square(peer, dtype=np.float64).sum() / max(peer.size, 1))
    np.testing.assert_allclose(got, peer, rtol=relative, atol=relative * scale, err_msg=name)
