"""`inspect`: containers as trees, single layouts, and the values' statistics."""

import itertools
import resource

import h5py
import numpy as np
import pytest
from store_support import (
    ROOT,
    bytes_read,
    in_tmp_path,  # noqa: F401
    python,
    save_plainly,
    start,
    values,
)

X = values(4, 6)
TREE = """\
a.h5  HDF5, 4 tensors, 288 B; 3 other items
├─ block2/
│  ├─ lost  a dangling link to /nowhere
│  ├─ w     int16    (24,)   48 B  contiguous, big-endian
│  └─ x     float32  (4, 6)  96 B  contiguous
├─ block10/
│  └─ x     float32  (4, 6)  96 B  chunked (2, 6), shuffle+gzip
├─ near     int16    (24,)   48 B  contiguous, big-endian, link to /block2/w
├─ note     an array of strings
└─ null     a null dataspace, with no shape and no values
"""


@pytest.fixture
def container():
    with h5py.File("a.h5", "w") as file:
        file["block2/x"], file["block2/w"] = X, X.ravel().astype(">i2")
        file.create_dataset("block10/x", data=-X, chunks=(2, 6), compression="gzip", shuffle=True)
        file["block2/lost"], file["near"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/block2/w")
        file["note"], file["null"] = "words", h5py.Empty("f4")


def tensors(cli, *argv):
    outcome = cli("inspect", *argv, "--json")
    assert outcome.code == 0, outcome.stderr
    return outcome.record["tensors"]


def test_a_container_is_a_tree(cli, container):
    assert cli("inspect", "a.h5")[:3] == (0, TREE, "")


def test_the_record_of_a_container(cli, container):
    record = cli("inspect", "a.h5", "f32[?,3]", "--json").record
    assert [(each["kind"], each["format"]) for each in record["sources"]] == [
        ("container", "HDF5"),
        ("layout", None),
    ]
    assert record["resolved"] is False
    assert [each["key"] for each in record["others"]] == ["block2/lost", "note", "null"]
    assert record["tensors"][2] == {
        "ref": "a.h5:block10/x",
        "dtype": "float32",
        "shape": [4, 6],
        "strides": [6, 1],
        "offset": 0,
        "contiguous": True,
        "bytes": 96,
        "view": False,
        "key": "block10/x",
        "storage": "chunked",
        "chunks": [2, 6],
        "filters": ["shuffle", "gzip"],
        "big_endian": False,
        "link": None,
        "warnings": [],
        "source": 0,
    }


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("*/x", ["block2/x", "block10/x"]),
        ("block?", ["block2/w", "block2/x"]),
        ("block[0-9]/w", ["block2/w"]),
        ("/block2/", ["block2/w", "block2/x"]),
    ],
)
def test_groups_and_patterns(cli, container, pattern, keys):
    assert [each["key"] for each in tensors(cli, f"a.h5:{pattern}")] == keys


def test_a_pattern_takes_a_dtype(cli):
    np.savez("a.npz", a=np.array([0x3F80], "u2").view("V2"), b=np.array([0xC000], "u2"), wide=X)
    assert "opaque data of 2-byte elements, shape (1,)" in cli("inspect", "a.npz").stdout
    found = tensors(cli, "a.npz:?@bf16", "--stats")
    assert [(each["ref"], each["dtype"], each["stats"]["max"]) for each in found] == [
        ("a.npz:a@bf16", "bfloat16", 1),
        ("a.npz:b@bf16", "bfloat16", -2),
    ]
    assert [each["dtype"] for each in tensors(cli, "a.npz@bf16")] == ["bfloat16"] * 2 + ["float32"]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["a.h5:*/q"], "no key in a.h5 fits '*/q'"),
        (["a.h5:blok2/x"], "nearest first: block2/x"),
        (["a.h5", "b.h5"], "b.h5: no such file"),
        (["f32[2]", "--stats"], "leave out --stats"),
        (["f32[2]", "--risk", "f16"], "leave out --risk"),
        (["a.h5", "--memory", "lots"], "--memory"),
        ([], "REF"),
    ],
)
def test_refusals(cli, container, argv, words):
    outcome = cli("inspect", *argv)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert words in outcome.stderr


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.safetensors"])
def test_names_stay_text(cli, name):
    keys = ["w[red]", "x[/a]", "a:smile:b", "\x1b[2Jgone", "two\nlines", "重み", "p@f16", "*"]
    save_plainly(name, {key: X + n for n, key in enumerate(keys)})
    shown = cli("inspect", name).stdout
    for text in ("w[red]", "x[/", "a]", "a:smile:b", "\\x1b[2Jgone", "two\\nlines", "重み"):
        assert f"─ {text}" in shown
    for n, key in enumerate(keys):
        (tensor,) = tensors(cli, f"{name}:{key}", "--stats")
        assert (tensor["key"], tensor["stats"]["max"]) == (key, (X + n).max())
        spelt = f"{name}:{key}".replace("\x1b", "\\x1b").replace("\n", "\\n")
        assert spelt in cli("inspect", f"{name}:{key}").stdout
        assert spelt in cli("norm", f"{name}:{key}", "-o", f"{name}:{key}", "-f").stdout


def test_a_key_can_be_both_a_tensor_and_a_folder(cli):
    save_plainly("a.safetensors", dict.fromkeys(["a", "a/", "a/b", "/a", "a//b", ""], X))
    assert cli("inspect", "a.safetensors").stdout.count("float32") == 6


def test_a_listing_reads_headers_only(cli):
    for name in ("a.h5", "a.npz", "a.safetensors"):
        save_plainly(name, {f"x{n}": np.ones(1 << 19, "f4") for n in range(3)})
        cli("inspect", name)
        assert bytes_read(lambda name=name: cli("inspect", name)) < 100_000


def test_a_warning_that_many_share_is_given_once(cli):
    with h5py.File("a.h5", "w") as file:
        for n in range(50):
            file.create_dataset(f"x{n}", (3,), "f4")
    (warning,) = cli("inspect", "a.h5").stderr.splitlines()
    assert "never written" in warning and "likewise 49 more" in warning


def test_more_files_than_a_process_may_hold_open():
    for n in range(80):
        np.save(f"{n}.npy", X)
    job = start(
        "inspect",
        *(f"{n}.npy" for n in range(80)),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)),
    )
    assert job.communicate()[0].count(b"float32") == 80


def test_statistics(cli):
    x = values(50, 70).astype("f8")
    x[0, :3], x[1, :2], x[2, :5] = np.nan, [np.inf, -np.inf], 0
    finite = x[np.isfinite(x)]
    np.save("x.npy", np.asfortranarray(x))
    stats = tensors(cli, "x.npy", "--stats", "--memory", "4KiB")[0]["stats"]
    assert [stats[name] for name in ("elements", "nan", "inf", "zero")] == [3500, 3, 2, 5]
    assert (stats["min"], stats["max"]) == (finite.min(), finite.max())
    assert (stats["mean"], stats["std"]) == pytest.approx((finite.mean(), finite.std()), 1e-12)
    assert stats["histogram"]["counts"] == np.histogram(finite, 16)[0].tolist()
    assert "3 NaN, 2 infinite, 5 zero" in cli("inspect", "x.npy", "--stats").stdout


def test_statistics_go_on_past_a_damaged_tensor(cli):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("bad", (8,), "f4", compression="gzip").id.write_direct_chunk((0,), b"?")
        file["empty"], file["good"], file["nan"] = np.zeros((0, 2)), [1, 1, 1, 17], [np.nan]
    outcome = cli("inspect", "a.h5", "--stats")
    assert "a.h5:bad is damaged" in outcome.stderr
    for words in ("cannot be read", "no values", "min 1, max 17, mean 5", "|█              ▃|"):
        assert words in outcome.stdout
    assert "1 NaN, 0 infinite, 0 zero" in outcome.stdout
    assert cli("inspect", "a.h5:bad", "--stats").code == 2


def test_risk_finds_the_activation_whose_square_overflows(cli):
    ref = f"{ROOT}/samples/distilgpt2.h5:*/x"
    assert [each["risk"]["at_risk"] for each in tensors(cli, ref, "--risk", "f16")] == [False, True]
    assert "square-overflow" in cli("inspect", ref, "--risk", "f16").stdout


def test_layouts_against_numpy(cli):
    storage = np.arange(200)
    for shape in ((2, 3, 2), (1, 4, 3)):
        for strides in itertools.product((-6, 0, 1, 2), (-1, 0, 2, 3), (1, 6)):
            view = np.lib.stride_tricks.as_strided(storage[50:], shape, np.multiply(strides, 8))
            (got,) = tensors(cli, f"i64{list(shape)}:{strides}+50")
            assert got["storage_indices"] == view.ravel().tolist()
            assert got["contiguous"] == view.flags.c_contiguous
            assert got["fortran_contiguous"] == view.flags.f_contiguous
            assert got["bounds"] == [view.min(), view.max() + 1]
            assert got["span_bytes"] == np.diff(np.lib.array_utils.byte_bounds(view))
            steps = [np.diff(view, axis=axis) for axis in range(3)]
            for kind, test in (("broadcast", np.equal), ("reversed", np.less)):
                assert got[f"{kind}_axes"] == [a for a in range(3) if test(steps[a], 0).any()]
            rest = view[tuple(0 if a in got["broadcast_axes"] else slice(None) for a in range(3))]
            assert bool(got["overlapping_axes"]) == (np.unique(rest).size < rest.size)
            short = got["collapsed"]
            again = np.ndarray(short["shape"], int, storage, 400, [8 * n for n in short["strides"]])
            assert again.ravel().tolist() == view.ravel().tolist()


def test_the_report_of_a_small_layout(cli):
    assert cli("inspect", "f16[2,2,3]:(0,1,-2)+8").stdout.splitlines()[5:] == [
        "contiguous  no",
        "collapsed   shape (2, 2, 3), strides (0, 1, -2)",
        "span        12 bytes, over storage elements 4 to 9",
        "broadcast   axis 0: stride 0, so every index reads the same element",
        "reversed    axis 2: a negative stride",
        "looks like  a contiguous tensor with axes 1 and 2 swapped, and axis 2 reversed, "
        "and axis 0 broadcast",
        "",
        "The storage element that each index reads:",
        "  [0, 0, :]  8 6 4",
        "  [0, 1, :]  9 7 5",
        "  [1, 0, :]  8 6 4",
        "  [1, 1, :]  9 7 5",
    ]


def test_a_file_shows_its_true_strides(cli):
    np.save("x.npy", np.asfortranarray(X))
    whole, part = tensors(cli, "x.npy", "x.npy[1:,::-2]")
    assert (whole["strides"], whole["fortran_contiguous"], whole["view"]) == ([1, 4], True, False)
    assert (part["strides"], part["offset"], part["view"]) == ([1, -8], 21, True)


def test_partial_layouts_give_what_is_known(cli):
    refs = ("f32[?,768]", "f32[...]", "f32[?,3]:(0,-1)+2", "f32[2,3]:(?,1)")
    found = tensors(cli, *refs)
    assert [each["contiguous"] for each in found] == [True, True, None, None]
    assert [each["broadcast_axes"] for each in found] == [[], [], [0], None]
    assert {each["span_bytes"] for each in found} == {None}
    assert cli("inspect", *refs).stdout.count("unresolved") == 4


def test_a_layout_of_a_trillion_elements_needs_neither_numpy_nor_h5py():
    script = (
        "import sys; from tensorop_cli.cli.main import run\n"
        "run(['inspect', 'f32[1000000,1000000]:(1,1000000)', 'f32[?,3]', '{2(3),3(1) Float32}'])\n"
        "print({'numpy', 'h5py'} & set(sys.modules))"
    )
    printed = python(script).stdout
    assert "4,000,000,000,000 bytes" in printed
    assert printed.endswith("set()\n")
