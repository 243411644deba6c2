"""A damaged file gives values or an error of ours: no traceback, hang or huge allocation."""

import io
import json
import os
import random
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy
from store_support import in_tmp_path, values  # noqa: F401
from test_onnx_and_gguf import branch, constant, graph_of, save_gguf, save_model, sparse

from tensorop_cli.core.errors import InputError
from tensorop_cli.store.reader import Reader

ROUNDS = int(os.environ.get("TENSOROP_FUZZ_ROUNDS", 200))
X = values(2, 32)
EXTREMES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff" * 8, b"\xff" * 7 + b"\x3f", b"9" * 12]


def save_torch(path, as_zip):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3)
    tensors = {"a": [x.T, torch.nn.Parameter(x)], "b": x.to(torch.float8_e5m2), "n": (1, "t")}
    tensors |= {"numpy": X[:, :2].T, "max": x.max(0)} if as_zip else {}
    torch.save(tensors, path, _use_new_zipfile_serialization=as_zip)
    if not as_zip:  # Its storages are named by their addresses.
        data = Path(path).read_bytes()
        for number, each in enumerate((x, tensors["b"])):
            data = data.replace(
                b"%d" % (key := each.untyped_storage()._cdata), b"%0*d" % (len(str(key)), number)
            )
        Path(path).write_bytes(data)


def save_index(path):
    safetensors.numpy.save_file({"a": X}, "s.safetensors")
    Path(path).write_text(json.dumps({"weight_map": {"a": "s.safetensors"}}))


def save_tensor(path):
    onnx.save_tensor(onnx.helper.make_tensor("x", onnx.TensorProto.FLOAT16, (2, 3), X[:, :3]), path)


def save_graph(path):
    packed = onnx.numpy_helper.from_array(np.arange(3).astype("int4"), "q")
    inner = graph_of(constant(value_ints=[1, 2]), weights=[packed])
    graph = graph_of(branch(inner), sparse_initializer=[sparse(X[:, :2], True)])
    onnx.save(onnx.helper.make_model(graph), path)


Q8 = gguf.GGMLQuantizationType.Q8_0
SAVERS = {
    "zip.pt": lambda path: save_torch(path, True),
    "pickle.pt": lambda path: save_torch(path, True),
    "stream.pt": lambda path: save_torch(path, False),
    "x.pb": save_tensor,
    "m.onnx": lambda path: save_model(
        {"a": X[0, :2], "b": X}, save_as_external_data=True, size_threshold=99, location="d"
    ),
    "graph.onnx": save_graph,
    "m.gguf": lambda path: save_gguf({"a": (X[0, :2], None), "q": (gguf.quantize(X, Q8), Q8)}),
    "m.index.json": save_index,
    "a.safetensors": lambda path: safetensors.numpy.save_file({"a": X[0, :2], "b": X[1, :1]}, path),
    "a.npz": lambda path: np.savez(path, a=X[0, :2], b=X[1, :1]),
    "z.npz": lambda path: np.savez_compressed(path, a=X[0, :2]),
    "a.npy": lambda path: np.save(path, X[0, :2]),
}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice(
            [rng.randbytes(1), rng.randbytes(1), rng.choice(EXTREMES), data[other:][:8]]
        )
        data[at : at + rng.choice([len(new)] * 6 + [0, 3, len(data)])] = new
    return bytes(data)


def with_mutated_pickle(data, rng):
    """With a checksum to match, or the parser would never see it."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(made := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, mutated(old.read(name), rng) if name.endswith("pkl") else old.read(name)
            )
    return made.getvalue()


def tensors_read(path):
    count = 0
    with suppress(InputError), Reader(1 << 20) as reader:
        listing = reader.listing(path)
        for entry in listing.entries if listing else [None]:
            with suppress(InputError):
                tensor = (listing.open(entry) if listing else reader.open(path)).tensor
                tensor.tile(tuple((max(0, n - 2), min(n, 2)) for n in tensor.layout.shape)).load()
                count += 1
    return count


@pytest.mark.parametrize("path", SAVERS)
def test_damage(path):
    SAVERS[path](path)
    whole, rng, counts = Path(path).read_bytes(), random.Random(path), set()
    assert (intact := tensors_read(path))
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            Path(path).write_bytes(
                (with_mutated_pickle if "pickle" in path else mutated)(whole, rng)
            )
            counts.add(tensors_read(path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert min(counts) < intact
