"""Files that torch.save wrote, against what torch.load gives."""

import collections
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from store_support import assert_same, in_tmp_path, listed, load, read, refusal  # noqa: F401

torch = pytest.importorskip("torch")

DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
DTYPES += " complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
X = torch.arange(120.0).reshape(4, 5, 6)


@pytest.fixture(params=["zip", "stream", "zip 4", "stream 5"])
def save(request):
    kind, _, protocol = request.param.partition(" ")
    return lambda value: torch.save(
        value,
        "a.pt",
        pickle_protocol=int(protocol or 2),
        _use_new_zipfile_serialization=kind == "zip",
    )


def repack(change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, change(name.partition("/")[2], old.read(name)))


def with_pickle(data):
    with zipfile.ZipFile("b.pt", "w") as archive:
        archive.writestr("b/data.pkl", data)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Subclass(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "first second")


def test_every_dtype(save):
    tensors = {name: X.to(getattr(torch, name)) for name in DTYPES.split()}
    save(tensors)
    assert list(listed("a.pt")) == list(tensors)
    for name, tensor in tensors.items():
        opened, got = read(f"a.pt:{name}")
        assert (opened.layout.dtype.name, got.shape) == (name, (4, 5, 6))
        assert got.tobytes() == tensor.view(torch.uint8).numpy().tobytes()


def test_views_of_one_storage_keep_their_strides_and_offsets(save):
    views = [X.permute(2, 0, 1), X[1:, ::2, 3], X[2, 1].expand(3, 6), X[1, 1, 1], X.unfold(2, 3, 1)]
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape, strides = rng.integers(1, 5, 3).tolist(), rng.integers(0, 12, 3).tolist()
        views.append(X.as_strided(shape, strides, int(rng.integers(9))))
    save({"v": views, "empty": X[:0]})
    for index, view in enumerate(views):
        opened, got = read(f"a.pt:v/{index}")
        assert opened.layout[2:] == (view.stride(), view.storage_offset())
        assert_same(got, view.numpy())
    assert load("a.pt:empty").shape == (0, 5, 6)


def test_an_op_on_a_view(save, cli):
    save(X.permute(2, 0, 1)[1:])
    assert cli("layernorm", "a.pt", "-o", "y.npy", "--memory", "4KiB").code == 0
    want = torch.layer_norm(X.permute(2, 0, 1)[1:].double(), (5,))
    np.testing.assert_allclose(np.load("y.npy"), want, atol=2e-7)


def test_parameters_subclasses_and_state_dicts(save):
    tagged = torch.nn.Parameter(X.clone())
    tagged.note = "kept"
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3))
    plain = collections.defaultdict(list, {3: (X, X + 1)})
    save({"m": model.state_dict(), "p": tagged, "s": X.as_subclass(Subclass), "d": plain})
    assert list(listed("a.pt:m/0")) == ["m/0.weight", "m/0.bias"]
    assert_same(load("a.pt:m/0.weight"), model[0].weight.detach().numpy())
    for key in ("p", "s", "d/3/0"):
        assert_same(load(f"a.pt:{key}"), X.numpy())


def test_no_code_runs_and_the_tensors_beside_it_open(save):
    loop = [X]
    loop.append(loop)
    others = {"module": torch.nn.ReLU(), "sparse": X.to_sparse(), "losses": [0.5] * 9, "step": 3}
    save({"bad": Runs(), "x": X, "loop": loop, "conj": (X * 1j).conj(), **others})
    what = {key: entry.problem for key, entry in listed("a.pt").items()}
    assert "mkdir" in what["bad"] and "ReLU" in what["module"] and "sparse" in what["sparse"]
    assert (what["losses"], what["step"]) == ("a Python list of 9 values", "a Python int")
    assert "resolve_conj" in what["conj"] and "what holds it" in what["loop/1"]
    assert_same(load("a.pt:x"), X.numpy())
    assert "never unpickles" in refusal("a.pt:bad")
    assert not os.path.exists("ran")


def test_named_tuples_are_keyed_by_position(save):
    save({"pair": Pair(X, Pair(3, [X + 1])), "max": X.max(0)})
    assert list(listed("a.pt")) == ["pair/0", "pair/1/0", "pair/1/1/0", "max/0", "max/1"]
    assert_same(load("a.pt:pair/1/1/0"), X.numpy() + 1)
    assert_same(load("a.pt:max/1"), X.max(0).indices.numpy())


def test_the_lists_and_dicts_of_libtorch():
    """This is C++'s torch::pickle_save."""
    Path("a.pt").write_bytes(torch._C._pickle_save({"a": [X, X + 1], "b": [-X]}))
    assert list(listed("a.pt")) == ["a/0", "a/1", "b/0"]
    assert_same(load("a.pt:a/1"), X.numpy() + 1)
    Path("b.pt").write_bytes(torch._C._pickle_save(([{"x": X}], [1, 2])))
    assert_same(load("b.pt:0/0/x"), X.numpy())


def test_numpy_arrays(save):
    x = X.numpy()
    arrays = {"c": x, "f": x.T, "big": x.astype(">i2"), "empty": x[:0], "bool": x[::2] > 9}
    save({"x": X, "words": np.array(["a"]), **arrays})
    for key, array in arrays.items():
        assert_same(load(f"a.pt:{key}"), array)
    assert "never unpickles" in refusal("a.pt:words")


def test_the_bits_of_e8m0(save):
    save({"s": X.to(torch.uint8).view(torch.float8_e8m0fnu)[1:, ::2]})
    assert_same(load("a.pt:s@u8"), X.to(torch.uint8)[1:, ::2].numpy())
    assert "e8m0" in refusal("a.pt:s") and "a.pt:s@u8" in refusal("a.pt:s")


def test_compare_skips_an_object_only_if_it_holds_no_tensor(save, cli):
    for other, code in ((torch.nn.ReLU(), 0), (torch.nn.Linear(2, 2), 1), (X.to_sparse(), 1)):
        save({"x": X, "other": other})
        assert cli("compare", "a.pt", "a.pt").code == code


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_named_and_its_conversion_works():
    layer = torch.nn.Linear(2, 3)
    torch.jit.trace(layer, torch.ones(2)).save("a.pt")
    message = refusal("a.pt:weight")
    assert "TorchScript" in message
    exec(message[message.index("torch.save(") : message.index(". From C++")])
    assert_same(load("weights.pt:weight"), layer.weight.detach().numpy())


@pytest.mark.parametrize(("first", "what"), [("sys_info", "torch.load("), ("x.npy", "Unpack")])
def test_a_tar_file_is_named(first, what):
    """PyTorch still reads its first format, but no longer writes it."""
    with tarfile.open("a.pt", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo(first))
    assert " tar " in refusal("a.pt") and what in refusal("a.pt")


def test_a_cuda_storage_big_endian_bytes_and_a_repacked_file():
    def change(name, data):
        if name == "data/0":
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name == "byteorder" else data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")

    torch.save({"x": X[1:]}, "a.pt")
    repack(change, zipfile.ZIP_DEFLATED)
    assert_same(load("b.pt:x"), torch.load("b.pt", map_location="cpu")["x"].numpy())


def test_a_view_must_lie_within_its_storage():
    torch.save({"first": X[0], "last": X[3]}, "a.pt")
    repack(lambda name, data: data[:-4] if name == "data/0" else data)
    assert_same(load("b.pt:first"), X[0].numpy())
    assert "reaches byte 480 of 476" in refusal("b.pt:last")


def test_checksums_are_tested_unless_the_saver_left_them_out():
    torch.save(X, "a.pt")
    data = Path("a.pt").read_bytes()
    Path("a.pt").write_bytes(data.replace(np.float32(119).tobytes(), bytes(4)))
    assert "CRC" in refusal("a.pt[0]")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(X, "b.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load("b.pt"), X.numpy())


def test_nesting_and_sharing_are_limited(monkeypatch):
    monkeypatch.setattr("tensorop_cli.formats.base.pickle_keys._MAX_KEYS", 5000)
    doubling = {"a": 1}
    for _ in range(50):
        doubling = [doubling, doubling]
    with_pickle(pickle.dumps(doubling, 2))
    assert "more keys than the limit" in refusal("b.pt")
    with_pickle(b"\x80\x02}" + b"\x85" * 50_000 + b".")
    assert "nested past the limit" in refusal("b.pt")
    # A memo index of 2^31, and bytes that claim 2^62.
    with_pickle(b"\x80\x02Nr\xff\xff\xff\x7f\x8e" + (1 << 62).to_bytes(8, "little") + b".")
    assert "pickle cannot be read" in refusal("b.pt")
