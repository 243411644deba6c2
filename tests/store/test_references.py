"""The names of inputs and outputs."""

import os
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from store_support import (
    MEMORY,
    assert_same,
    in_tmp_path,  # noqa: F401
    listed,
    load,
    python,
    read,
    refusal,
    values,
)

from tensorop_cli.core.errors import InputError
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.references import split_future_input, split_name
from tensorop_cli.store.targets import resolve_targets

X = values(4, 5, 6)
NAMES = ["y", "mean", "rstd"]
PIECES = [*"x:@[](),-/=*?~.0 \0\n\udce9", "x.npy", "acts.h5", "block3", "f32", "bf16", "::", "..."]


def save(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.fixture
def acts():
    np.save("x.npy", X)
    save("acts.h5", **{f"block{n}/{key}": X + n for n in range(12) for key in ("x", "weight")})


def test_keys_and_slices(acts):
    assert_same(load("acts.h5:/block3/x"), X + 3)
    opened, got = read("acts.h5:block3/x[1, :, ::2]")
    assert_same(got, (X + 3)[1, :, ::2])
    assert (opened.layout.strides, opened.layout.offset, opened.view) == ((6, 2), 30, True)
    for ref in ("x.npy@i32[1][...,None]", "x.npy[1,...,None]@int32"):
        assert_same(load(ref), X.view("i4")[1, ..., None])


def test_a_slice_reads_only_what_it_needs(monkeypatch):
    # The compiled loop makes the same calls, where they cannot be counted.
    monkeypatch.setattr("tensorop_cli.tensors.flat.move_runs", lambda *_: 0)
    np.lib.format.open_memmap("big.npy", "w+", "f4", (4096, 4096))
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    assert load("big.npy[::64,10:20]").shape == (64, 10)
    assert sum(counts) == 64 * 10 * 4


def test_what_exists_wins(monkeypatch):
    np.save("x.npy", X)
    for name in ("x.npy[0]", "x.npy@bf16", "f32[2,3]", "12:30.npy"):
        with open(name, "wb") as file:
            np.save(file, -X)
        assert_same(load(name), -X)
        assert_same(load(f"{name}[1]"), -X[1])
    keys = ["w[0]", "w@bf16", "a:smile:b", "x[/a]", "*"]
    save("a:b.h5", w=X, **dict.fromkeys(keys, -X))
    for key in keys:
        assert_same(load(f"a:b.h5:{key}"), -X)
        assert_same(load(f"a:b.h5:{key}[1]"), -X[1])
    monkeypatch.setenv("HOME", os.getcwd())
    assert_same(load("~/x.npy[1]"), X[1])


def test_a_missing_key_lists_the_nearest_first(acts):
    assert "nearest first: block3/weight, " in refusal("acts.h5:blok3/wieght")
    assert "nearest first: block11/x, " in refusal("acts.h5:Block11/X[0]")
    assert "holds 24 tensors" in (message := refusal("acts.h5"))
    assert "block0/x" in message and "and 12 more" in message
    assert refusal("acts.h5:block3").endswith("Keys: block3/weight, block3/x")


@pytest.mark.parametrize(
    ("ref", "words"),
    [
        ("x.npyy", "Did you mean x.npy?"),
        ("act.h5:block3/x", "act.h5: no such file"),
        ("nowhere/x.npy", "nowhere/x.npy: no such file"),
        (".", "tensors: name one"),
        ("", "names no file"),
        ("x.npy:x", "with no key"),
        ("x.npy[9]", "out of range"),
        ("x.npy[0", "cannot read"),
        ("x.npy@f33", "unknown dtype"),
        ("acts.h5:block3/x@f32:120", "Only a raw dump"),
        ("flot32[2,3]", "If it is a layout"),
        ("s3://bucket/x.npy", "not a local file"),
    ],
)
def test_bad_references(acts, ref, words):
    assert words in refusal(ref)


def test_groups_and_patterns(acts):
    assert list(listed("acts.h5:block3")) == ["block3/weight", "block3/x"]
    assert len(listed("acts.h5:*/x")) == 12
    assert list(listed("acts.h5:/block1?/w*")) == ["block10/weight", "block11/weight"]
    assert len(listed("acts.h5:block1?")) == 4
    with pytest.raises(InputError, match=r"no key in acts\.h5 fits"):
        listed("acts.h5:*/z")
    with Reader(MEMORY) as reader:
        for ref in ("x.npy", "acts.h5:block3/x", "acts.h5:block3/x[0]", "f32[?,3]"):
            assert reader.listing(ref) is None


def test_a_layout_needs_no_heavy_import():
    script = (
        "import sys; from tensorop_cli.store import reader, targets\n"
        "with reader.Reader(1) as r: print(r.open('f32[2,3]:(1,2)').layout.strides)\n"
        "print({'numpy', 'h5py'} & set(sys.modules))"
    )
    assert python(script).stdout.split("\n")[:2] == ["(1, 2)", "set()"]


@given(st.sampled_from(["", "x.npy", "acts.h5:"]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_any_text_gives_a_value_or_an_error(acts, head, pieces):
    text = head + "".join(pieces)
    with Reader(MEMORY) as reader, suppress(InputError):
        if not text.startswith("-") and reader.listing(text) is None:
            assert reader.open(text).ref == text
    with suppress(InputError):
        assert all(target.name in NAMES for target in resolve_targets([text], NAMES))


@pytest.mark.parametrize(
    ("specs", "want"),
    [
        (["y.npy"], ["y y.npy"]),
        (["-", "y.NPY", "y.NPY"], ["y -", "y y.NPY"]),
        (["out.h5:/ln//y"], ["y out.h5:ln/y"]),
        (["out.h5"], ["y out.h5:y", "mean out.h5:mean", "rstd out.h5:rstd"]),
        (["o.zarr/:ln/"], ["y o.zarr:ln/y", "mean o.zarr:ln/mean", "rstd o.zarr:ln/rstd"]),
        (["mean=m.npy", "rstd=o.npz"], ["mean m.npy", "rstd o.npz:rstd"]),
        (["o.h5:a=b.npy"], ["y o.h5:a=b.npy"]),
        (["lr=0.1/y.npy", "run.h5:1/y.npy"], ["y lr=0.1/y.npy", "y run.h5:1/y.npy"]),
    ],
)
def test_targets(specs, want):
    for folder in ("lr=0.1", "run.h5:1"):
        Path(folder).mkdir()
    assert [f"{target.name} {target.ref}" for target in resolve_targets(specs, NAMES)] == want


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        (["var=v.npy"], "only y, mean and rstd"),
        (["y.txt"], ".npy"),
        (["y.npy:key"], "takes no key"),
        (["y.npy@bf16"], "--out-dtype"),
        (["."], "is a folder"),
        (["y.npy", "mean=./y.npy"], "both be written"),
        (["-", "mean=-"], "standard output"),
        (["o.h5:a", "mean=o.h5:a/b"], "both a tensor and the group"),
        (["o.zarr:../x"], "'..'"),
    ],
)
def test_bad_targets(specs, words):
    with pytest.raises(InputError) as caught:
        resolve_targets(specs, NAMES)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("spec", "want"),
    [
        ("mean=m.npy", ("mean", "m.npy")),
        ("y=-", ("y", "-")),
        ("y=a=b.h5:g/x[0]", ("y", "a=b.h5:g/x[0]")),
        *((spec, (None, spec)) for spec in ("m.npy", "o.h5:y=1", "./y=m.npy", "lr=3/new.h5:g/x")),
        *((f"y=1.npy{rest}", (None, f"y=1.npy{rest}")) for rest in ("", "[0]", "@bf16", ":k")),
    ],
)
def test_a_name_is_split_off_unless_a_path_holds_it(spec, want):
    Path("y=1.npy").touch()
    os.mkdir("lr=3")
    assert split_name(spec, NAMES) == want


@pytest.mark.parametrize(
    ("ref", "want"),
    [
        ("new.npy[0]", ("new.npy", [""])),
        ("a:b/new.h5:g/x@bf16", ("a:b/new.h5", ["g/x@bf16", "g/x"])),
        ("new.h5:g/h/*/x", ("new.h5", ["g/h"])),
        ("f32[2,3]", None),
    ],
)
def test_an_input_that_is_yet_to_be_written(ref, want):
    assert split_future_input(ref) == want
