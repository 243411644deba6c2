"""A finite result that overflows its dtype gives a warning, and a true infinity does not."""

import numpy as np
import pytest

from tensorop_cli.native.cpu.library import runnable

RAMP = np.tile(np.arange(300.0), (3, 1))
LARGE = {
    "norm half.npy --p 1": True,
    "norm half.npy --p 1 --memory 2KiB": True,
    "norm half.npy": False,
    "norm double.npy --p 1": True,
    "norm double.npy --p 1 --memory 2KiB": True,
    "layernorm half.npy --weight weight.npy": True,
    "layernorm half.npy --weight weight.npy --memory 2KiB": True,
    "layernorm half.npy --weight weight.npy --out-dtype f32": False,
    "permute single.npy --dims 1,0 --out-dtype bf16": True,
    "permute integers.npy --dims 1,0 --out-dtype f16": True,
    "permute infinite.npy --dims 1,0 --out-dtype f16": False,
    "norm infinite.npy --out-dtype f16": False,
}


@pytest.mark.parametrize("kernel", [*runnable(), "array"])
@pytest.mark.parametrize("line", LARGE)
def test_overflow(cli, line, kernel):
    np.save("half.npy", (2 * RAMP).astype("f2"))
    np.save("weight.npy", np.full(300, 6e4, "f2"))
    np.save("single.npy", np.full((2, 2), np.finfo("f4").min))
    np.save("double.npy", RAMP * 1e305)
    np.save("integers.npy", RAMP.astype("i4") * 1000)
    np.save("infinite.npy", np.where(RAMP == 5, -np.inf, RAMP).astype("f4"))
    done = cli(*line.split(), "--kernel", kernel, "-o", "y.npy")
    assert (done.code, "overflowed" in done.stderr) == (0, LARGE[line])


def test_an_rstd_that_is_truly_infinite(cli):
    np.save("x.npy", np.ones((2, 40), "f4"))
    assert cli("layernorm", "x.npy", "--eps", 0, "-o", "rstd=r.npy").stderr == ""
    assert np.isinf(np.load("r.npy")).all()


@pytest.mark.parametrize("memory", ["1GiB", "8KiB"])
@pytest.mark.parametrize(
    ("halves", "dbias", "warned"),
    [((1e306, 1e306), np.inf, True), ((1e306, -1e306), 0, False), ((np.inf, 1), np.inf, False)],
)
def test_a_float64_sum_over_rows(cli, memory, halves, dbias, warned):
    np.save("x.npy", np.tile([1.0, -1.0], (400, 2)))
    np.save("dy.npy", np.repeat(halves, 800).reshape(400, 4))
    np.save("w.npy", np.ones(4))
    line = "layernorm-backward x.npy --dy dy.npy --weight w.npy -o dbias=dbias.npy --memory"
    assert ("overflowed" in cli(*line.split(), memory).stderr) == warned
    np.testing.assert_allclose(np.load("dbias.npy"), dbias, atol=1e293)
