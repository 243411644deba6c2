"""Every op gives the values that the plain file gives, however its inputs are stored."""

import os
import shlex

import h5py
import hdf5plugin
import numpy as np
import oracle
import pytest
import softmax_oracle
from store_support import (
    assert_same,
    bytes_read,
    in_tmp_path,  # noqa: F401
    load_all_plainly,
    python,
    save_plainly,
    values,
)

from tensorop_cli.ops import OPS

SHAPE = (3, 8, 10, 12)
X, DY = values(*SHAPE), values(*SHAPE, seed=1)
BY_CHANNEL, BY_PIXEL = values(8, seed=2), values(10, 12, seed=3)
ARITHMETIC = [
    ("layernorm", {"axis": 2, "weight": BY_PIXEL, "bias": -BY_PIXEL}),
    ("layernorm", {"axis": 0}),
    ("rmsnorm", {"axis": 2, "weight": BY_PIXEL}),
    ("groupnorm", {"groups": 4, "weight": BY_CHANNEL, "bias": -BY_CHANNEL}),
    ("groupnorm", {"groups": 3, "format": "nhwc"}),
    ("layernorm-backward", {"axis": 2, "dy": DY, "weight": BY_PIXEL}),
    ("rmsnorm-backward", {"axis": 2, "dy": DY, "weight": BY_PIXEL}),
    ("groupnorm-backward", {"groups": 2, "dy": DY, "weight": BY_CHANNEL}),
    ("norm", {"dim": 0}),
    ("norm", {"dim": 2, "p": 3}),
    ("layernorm", {"axis": 2, "residual": DY}),
    ("instancenorm", {"weight": BY_CHANNEL}),
    ("instancenorm-backward", {"dy": DY, "weight": BY_CHANNEL}),
    ("batchnorm", {"running_mean": BY_CHANNEL, "running_var": abs(BY_CHANNEL)}),
    ("batchnorm-backward", {"dy": DY, "weight": BY_CHANNEL}),
]
ONE_OUTPUT = [
    ("softmax", {"dim": 1}),
    ("logsoftmax", {}),
    ("softmax-backward", {"dy": DY}),
    ("logsoftmax-backward", {"dim": 0, "dy": DY}),
    ("normalize", {"dim": 2}),
]
MOVES = {
    "reshape --to 24,120": X.reshape(24, 120),
    "reshape --to 3,2,4,10,12": X.reshape(3, 2, 4, 10, 12),
    "permute --dims 3,1,0,2": X.transpose(3, 1, 0, 2),
    "broadcast --to 2,3,8,10,12": np.broadcast_to(X, (2, *SHAPE)),
}


def in_npy(change):
    def store(name, array):
        np.save(f"{name}.npy", change(array))
        return f"{name}.npy"

    return store


def in_hdf5(chunks, dtype="<f4", **settings):
    def store(name, array):
        with h5py.File(f"{name}.h5", "w") as file:
            own = tuple(map(min, chunks[-array.ndim :], array.shape))
            file.create_dataset("t", data=array, dtype=dtype, chunks=own, **settings)
        return f"{name}.h5"

    return store


def in_npz(name, array):
    np.savez_compressed(f"{name}.npz", t=np.asfortranarray(array))
    return f"{name}.npz"


def in_safetensors(name, array):
    save_plainly(f"{name}.safetensors", {"t": array, "other": X})
    return f"{name}.safetensors:t"


def as_raw(name, array):
    array.tofile(f"{name}.bin")
    return f"{name}.bin@f32:{array.shape}"


def as_slice(name, array):
    wide = np.repeat(array[::-1], 2, axis=-1) if array.ndim > 1 else array[::-1]
    ref = in_hdf5((2, 3, 4, 5), compression="gzip")(name, wide)
    return ref + ("[::-1,...,1::2]" if array.ndim > 1 else "[::-1]")


STORES = {
    "Fortran": in_npy(np.asfortranarray),
    "big-endian": in_npy(lambda array: array.astype(">f4")),
    "chunked": in_hdf5((2, 3, 4, 5)),
    "gzip big-endian": in_hdf5((2, 8, 10, 12), ">f4", compression="gzip", shuffle=True),
    "zstd columns": in_hdf5((3, 8, 10, 1), **hdf5plugin.Zstd()),
    "npz": in_npz,
    "safetensors": in_safetensors,
    "raw": as_raw,
    "slice": as_slice,
}


def outputs(cli, *argv):
    outcome = cli(*argv, "-o", "out.npz", "-q")
    assert outcome.code == 0, outcome.stderr
    found = load_all_plainly("out.npz")
    os.remove("out.npz")
    return found


def test_every_op_is_here():
    arithmetic = {op for op, _ in ARITHMETIC + ONE_OUTPUT}
    arithmetic |= {name for name, op in OPS.items() if op.formula}  # These have their own tests.
    assert arithmetic | {move.split()[0] for move in MOVES} == set(OPS)


@pytest.mark.parametrize("memory", ["256MiB", "64KiB"])
@pytest.mark.parametrize("store", STORES)
def test_every_op(cli, store, memory):
    x = STORES[store]("x", X)

    def run(op, keywords):
        flags = []
        for name, value in keywords.items():
            given = STORES[store](name, value) if isinstance(value, np.ndarray) else value
            flags.append(f"--{name.replace('_', '-')}={given}")
        return outputs(cli, op, x, *flags, "--memory", memory)

    for op, keywords in ONE_OUTPUT:
        (got,) = run(op, keywords).values()
        oracle.assert_accurate(got, softmax_oracle.expect(op.replace("-", "_"), X, **keywords), op)
    for op, keywords in ARITHMETIC:
        got = run(op, keywords)
        for name, want in oracle.expect(op.replace("-", "_"), X, **keywords).items():
            if want is not None:
                oracle.assert_accurate(got[name], want, f"{op} {name}")
    for move, want in MOVES.items():
        op, *flags = shlex.split(move)
        assert_same(outputs(cli, op, x, *flags, "--memory", memory)["y"], want)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Eight mebibytes in each format."""
    folder, x = tmp_path_factory.mktemp("large"), values(512, 4096).round()
    for name in ("x.h5", "x.npz", "x.safetensors"):
        save_plainly(folder / name, {"x": x})
    np.save(folder / "x.npy", x)
    np.save(folder / "fortran.npy", np.asfortranarray(x))
    x.tofile(folder / "x.bin")
    with h5py.File(folder / "gzip.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(64, 256), compression=1)
    return folder, x


@pytest.mark.parametrize(
    ("name", "index"),
    [
        *((name, "100:103") for name in ("x.npy", "x.h5", "x.npz", "x.safetensors")),
        ("x.bin@f32:512,4096", "::128"),
        ("x.npy", ":,7:9"),
        ("fortran.npy", ":,::-1000"),
        ("gzip.h5", "70:75,300:600"),
    ],
)
def test_a_slice_reads_only_what_it_needs(cli, large, monkeypatch, name, index):
    # Below this size, a slice of an NPZ member reads all of it for the checksum.
    monkeypatch.setattr("tensorop_cli.formats.base.archive.ALWAYS_CHECKED_BYTES", 1 << 20)
    folder, x = large
    want = eval(f"x[{index}]", {"x": x})
    argv = ["reshape", f"{folder / name}[{index}]", "--to", want.shape]
    assert_same(outputs(cli, *argv)["y"], want)
    assert bytes_read(lambda: outputs(cli, *argv)) < x.nbytes / 30


@pytest.mark.parametrize("op", ["norm --dim 0", "norm --dim 1", "permute --dims 1,0 -o y.npy -f"])
def test_each_chunk_is_read_once(cli, large, op):
    path, (name, *flags) = large[0] / "gzip.h5", op.split()
    argv = [name, path, *flags, "--memory", "2MiB"]
    assert cli(*argv).code == 0
    assert bytes_read(lambda: cli(*argv)) < 1.1 * path.stat().st_size


@pytest.mark.parametrize("op", ["groupnorm --groups 8", "reshape --to 512,8,512 -o y.npy -f"])
def test_a_split_out_of_step_with_the_chunks_is_read_once_within_the_budget(cli, large, op):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=large[1], chunks=(64, 300), compression="lzf")
    name, *flags = op.split()
    outcome = cli(name, "x.h5", *flags, "--memory", "2MiB", "--json")
    assert outcome.record["warnings"] == []
    assert outcome.record["plans"][0]["tile"][1] % 300 == 0


def test_bfloat16_makes_the_round_trip_without_ml_dtypes():
    bits = (X.view("u4") >> 16).astype("u2")
    bits.tofile("x.bin")
    script = (
        "import sys; from tensorop_cli.cli.main import run\n"
        "for source, target in zip(sys.argv[1:], sys.argv[2:]):\n"
        "    assert run(['reshape', source, '--to', '-1', '-o', target.split('@')[0]]) == 0\n"
        "assert run(['layernorm', target]) == run(['inspect', target, '--stats']) == 0\n"
        "assert 'ml_dtypes' not in sys.modules"
    )
    refs = ["x.bin@bf16:2880", "a.h5", "a.safetensors", "a.npy@bf16", "a.npz:y@bf16"]
    advice = python(script, *refs, "y.bin@bf16:2880").stderr
    assert all(ref in advice for ref in ("a.npy@bf16", "a.npz:y@bf16", "y.bin@bf16:2880"))
    assert_same(np.fromfile("y.bin", "u2"), bits.ravel())
