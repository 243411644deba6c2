"""What the store's tests share: reading and writing through the product, and real processes."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5s, h5t

from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.targets import resolve_targets
from tensorop_cli.store.transaction import Transaction

MEMORY = 64 << 20
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tensorop_cli"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
PROVENANCE = {"op": "layernorm", "params": {"axis": 1, "eps": 1e-5}, "version": "9.9"}


def values(*shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 50).astype(dtype)


def bfloat16_bits(array):
    return (np.asarray(array, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def float_type(size, fields, bias, base=h5t.IEEE_F32LE):
    made = base.copy()
    made.set_fields(*fields)
    made.set_precision(8 * size)
    made.set_size(size)
    made.set_ebias(bias)
    return made


def store_bits(file, key, stored, bits, **settings):
    dataset = file.create_dataset(key, bits.shape, h5py.Datatype(stored.copy()), **settings)
    dataset.id.write(h5s.ALL, h5s.ALL, bits, stored)


def make_virtual(path, sources, rows=20):
    layout = h5py.VirtualLayout((rows * len(sources), 300), "f4")
    for index, source in enumerate(sources):
        layout[index * rows : (index + 1) * rows] = h5py.VirtualSource(source, "x", (rows, 300))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def read(ref):
    """The input, and all its values."""
    with Reader(MEMORY) as reader:
        opened = reader.open(str(ref))
        return opened, opened.tensor.load()


def load(ref):
    return read(ref)[1]


def load_plainly(ref):
    """Through the format's own library."""
    path, _, key = ref.partition(":")
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return np.asarray(file[key][()])
    if path.endswith(".npz"):
        with np.load(path) as file:
            return file[key]
    if path.endswith(".safetensors"):
        return pytest.importorskip("safetensors.numpy").load_file(path)[key]
    if path.endswith(".zarr"):
        return np.asarray(pytest.importorskip("zarr").open_group(path, mode="r")[key][...])
    return np.load(path)


def save_plainly(path, arrays, **settings):
    """A container, through the format's own library."""
    if str(path).endswith(".h5"):
        with h5py.File(path, "w", **settings) as file:
            file.update(arrays)
    elif str(path).endswith(".npz"):
        np.savez(path, **arrays)
    else:
        pytest.importorskip("safetensors.numpy").save_file(arrays, path)


def load_all_plainly(path):
    if str(path).endswith(".h5"):
        with h5py.File(path) as file:
            file.visit((keys := []).append)
            return {key: file[key][()] for key in keys if isinstance(file[key], h5py.Dataset)}
    if str(path).endswith(".npz"):
        with np.load(path) as file:
            return dict(file)
    return pytest.importorskip("safetensors.numpy").load_file(path)


def listed(ref):
    with Reader(MEMORY) as reader:
        return {entry.key: entry for entry in reader.listing(str(ref)).entries}


def refusal(ref):
    with pytest.raises(InputError) as caught:
        read(ref)
    return str(caught.value)


def assert_same(got, want):
    """The same dtype but for byte order, the same shape and the same bits."""
    want = np.asarray(want)
    want = want.astype(want.dtype.newbyteorder("="))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


def begin(specs, arrays, dtype=None, **options):
    """A transaction over `arrays`, by output name, and its targets."""
    targets = resolve_targets([str(spec) for spec in specs], list(arrays))
    outputs = [
        (t, Layout.dense(DTYPES[dtype or arrays[t.name].dtype.name], arrays[t.name].shape))
        for t in targets
    ]
    options = {"force": False, "in_place": False, "compress": None, **options}
    return Transaction(outputs, provenance=PROVENANCE, **options), targets


def fill(transaction, targets, arrays):
    for target in targets:
        tensor = transaction.create(target, None)
        tensor.storage.write(tensor.layout, arrays[target.name])


def write(spec, array, dtype=None, **options):
    """Write one tensor. Returns the warnings."""
    transaction, targets = begin([spec], {"y": array}, dtype, **options)
    with transaction:
        warnings = transaction.check()
        fill(transaction, targets, {"y": array})
        transaction.commit()
    return warnings


def snapshot(folder="."):
    """Every name under the folder, with the bytes of those that are files."""
    return {str(p): p.read_bytes() if p.is_file() else None for p in Path(folder).rglob("*")}


def bytes_read(action):
    """What this process reads meanwhile, through any library."""
    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("needs Linux's count of the bytes read")
    before = int(counters.read_text().split()[1])
    action()
    return int(counters.read_text().split()[1]) - before


def start(*args, **settings):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **settings}
    # Under a limit on file size, Python would leave bytecode that is cut short.
    env = ENVIRONMENT | ({"PYTHONDONTWRITEBYTECODE": "1"} if "preexec_fn" in settings else {})
    return subprocess.Popen([*COMMAND, *map(str, args)], env=env, **settings)


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
