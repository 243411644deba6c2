"""Bad input gets one message with the values involved, exit code 2, and changes no file."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from op_support import normal, save

# A command, and what its message must mention.
MISTAKES = [
    ("layernorm absent.npy", ["absent.npy"]),
    ("layernorm x.npy --weight absent.npy", ["absent.npy"]),
    ("layernorm acts.h5:block3/z", ["block3/z", "acts.h5", "block3/x"]),
    ("layernorm acts.h5", ["acts.h5", "block3/x"]),
    ("layernorm x.npy --weight w13.npy", ["weight", "13", "17"]),
    ("layernorm x.npy --bias w13.npy", ["bias", "13", "17"]),
    ("rmsnorm x.npy --weight w13.npy", ["weight", "13", "17"]),
    ("groupnorm x.npy --weight w13.npy", ["weight", "13", "14"]),
    ("layernorm x.npy --normalized-shape 13", ["13", "17"]),
    ("layernorm x.npy --normalized-shape 5,3,14,17", ["5", "17"]),
    ("groupnorm x.npy --groups 4", ["4", "14"]),
    ("groupnorm x.npy --groups 7 --format nhwc", ["7", "17"]),
    ("groupnorm x.npy --groups 0", ["groups", "0"]),
    ("groupnorm x.npy --groups -2", ["groups", "-2"]),
    ("groupnorm x.npy --format chwn", ["chwn", "nhwc"]),
    ("groupnorm w13.npy", ["13"]),
    ("layernorm x.npy --eps -0.5", ["eps", "-0.5"]),
    ("groupnorm x.npy --eps nan", ["eps", "nan"]),
    ("rmsnorm-backward x.npy --dy x.npy --eps -0.5", ["eps", "-0.5"]),
    ("layernorm x.npy --axis 5", ["5", "3"]),
    ("layernorm x.npy --axis -4", ["-4", "3"]),
    ("norm x.npy --dim 0,7", ["7", "3"]),
    ("norm x.npy --dim 2,-1", ["2"]),
    ("norm x.npy --p nan", ["nan"]),
    ("norm empty.npy --p inf", ["inf"]),
    ("norm empty.npy --p -1", ["-1"]),
    ("norm complex.npy", ["complex64"]),
    ("layernorm-backward x.npy --dy w13.npy", ["dy", "13", "17"]),
    ("groupnorm-backward x.npy --dy x.npy --mean w13.npy", ["mean", "rstd"]),
    ("groupnorm-backward x.npy --dy x.npy --mean w13.npy --rstd w13.npy", ["mean", "13"]),
    ("reshape x.npy --to -1,-1", ["-1"]),
    ("reshape x.npy --to 5,5", ["714", "25"]),
    ("reshape x.npy --to 5,-1", ["714", "5"]),
    ("reshape empty.npy --to 0,-1", ["-1", "0"]),
    ("reshape x.npy --to -2,357", ["-2"]),
    ("reshape x.npy --to-from w13.npy", ["float32"]),
    ("broadcast x.npy --to 3,15,17", ["14", "15"]),
    ("broadcast x.npy --to 14,17", ["3", "14"]),
    ("permute x.npy --dims 0,1,1", ["1"]),
    ("permute x.npy --dims 1,0", ["3"]),
    ("reshape x.npy --to ?,?", ["(?, ?)"]),
    ("broadcast x.npy --to ?,3,14,17", ["(?, 3, 14, 17)"]),
    ("permute x.npy", ["--dims"]),
    ("reshape x.npy", ["--to", "--to-from"]),
    ("reshape x.npy --to 1,024", ["1,024", "1024"]),
    ("reshape x.npy --to 714 --to-from w13.npy", ["--to", "--to-from"]),
    ("reshape complex.npy --to -1 --out-dtype f32", ["imaginary"]),
    ("layernorm x.npy --axis 1 --normalized-shape 17", ["--axis", "--normalized-shape"]),
    ("layernorm x.npy --eps inf", ["eps", "inf"]),
    ("layernorm x.npy --eps 1,5", ["eps", "1,5"]),
    ("layernorm x.npy --out-dtype i8", ["int8", "f16"]),
    ("layernorm x.npy --like jax", ["jax", "megengine"]),
    ("layernorm x.npy --wieght w13.npy", ["--wieght", "--weight"]),
    ("layernorm x.npy[3]", ["3", "-3 to 2"]),
    ("layernorm x.npy[0,0,0]", ["scalar"]),
    ("layernorm-backward x.npy", ["--dy"]),
    ("layernorm f32[3,17]", ["f32[3,17]", "no data"]),
    ("chain x.npy 'permute --dims 2,1,0' 'layernorm --weight w13.npy'", ["step 2", "13", "3"]),
    ("chain x.npy 'transpose --dims 2,1,0'", ["step 1", "transpose", "permute"]),
    ("chain x.npy 'norm -o y.npy'", ["step 1", "-o"]),
    ("norm x.npy --dim 0 --dim=1", ["--dim", "twice"]),
    ("norm x.npy -o acts.h5:block3/x[0]", ["block3/x[0]", "slice"]),
    ("norm x.npy -o new.npz:y@f16", ["y@f16", "--out-dtype"]),
]


def snapshot():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(("line", "mentions"), MISTAKES, ids=[line for line, _ in MISTAKES])
def test_mistake(cli, line, mentions):
    x = normal(3, 14, 17)
    save("x", x)
    save("w13", normal(13))
    save("empty", normal(3, 0))
    save("complex", x.astype(np.complex64))
    with h5py.File("acts.h5", "w") as file:
        file["block3/x"] = file["y"] = x
    before = snapshot()

    plain = cli(*shlex.split(line), "-o", "acts.h5:y", "--force")
    assert (plain.code, plain.stdout) == (2, "")
    assert "Traceback" not in plain.stderr
    assert plain.stderr.lower().count("error") == 1
    assert [word for word in mentions if word not in plain.stderr] == [], plain.stderr
    assert len(plain.stderr.strip().splitlines()) >= 2, f"no advice in {plain.stderr!r}"

    scripted = cli(*shlex.split(line), "-o", "new.npy", "--json")
    assert (scripted.code, scripted.record["status"]) == (2, "error")
    assert scripted.record["error"]["message"]
    assert snapshot() == before
