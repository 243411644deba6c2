"""`inspect --stats`, against exact arithmetic."""

import math
import statistics
from fractions import Fraction

import h5py
import numpy as np
import pytest
from store_support import MEMORY, bfloat16_bits, in_tmp_path, values  # noqa: F401

from tensorop_cli.check.statistics import BINS, summarise
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.store.reader import Reader

X = values(9, 10, 11)
LARGEST = np.finfo("f8").max
CASES = {
    "ordinary": X,
    "half": X.astype("f2"),
    "large mean": 1e12 + X.astype("f8") / 1000,
    "huge": np.array([LARGEST, -LARGEST, LARGEST, 1.0]),
    "tiny": np.array([5e-324, 1e-320, 0, 3e-310]),
    "neighbours": np.array([1, 1 + 2**-52] * 5),
    "constant": np.full((3, 4), -2.5),
    "scalar": np.array(3, "i1"),
    "special": np.concatenate([[np.nan] * 40, [np.inf, -np.inf, 0.0, -0.0], X.ravel()]),
    "integers": np.array([2**63 - 1, -(2**63), 0, 5]),
    "unsigned": np.arange(250, dtype="u1"),
    "booleans": X > 20,
}


def summary(ref, memory=MEMORY):
    shares = [0]
    with Reader(MEMORY) as reader, Runtime(Settings.read({"memory": memory})) as runtime:
        runtime.progress = lambda done, total: shares.append(done / total)
        tensor = reader.open(ref).tensor
        return summarise(tensor, runtime), shares[-1]


def assert_describes(got, array):
    numbers = array.ravel().tolist()
    finite = [Fraction(number) for number in numbers if math.isfinite(number)]
    counts = (sum(map(math.isnan, numbers)), sum(map(math.isinf, numbers)), numbers.count(0))
    assert (got.elements, got.nan, got.inf, got.zero) == (len(numbers), *counts)
    low, high = min(finite), max(finite)
    assert (got.min, got.max) == (low, high)
    scale = float(max(-low, high))
    assert got.mean == pytest.approx(float(statistics.mean(finite)), rel=0, abs=1e-14 * scale)
    assert got.std == pytest.approx(statistics.pstdev(finite), rel=1e-12, abs=0)
    bins = [min(int((x - low) * BINS / (high - low)), BINS - 1) for x in finite if high > low]
    assert got.histogram.counts == ([bins.count(n) for n in range(BINS)] if bins else [len(finite)])
    assert (got.histogram.edges[0], got.histogram.edges[-1]) == (float(low), float(high))


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("memory", [MEMORY, 2000])
@pytest.mark.parametrize("case", CASES)
def test_against_exact_arithmetic(case, memory):
    np.save("x.npy", CASES[case])
    assert_describes(summary("x.npy", memory)[0], CASES[case])


def test_any_storage_and_view():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(4, 3, 5), compression="gzip")
    np.save("f.npy", np.asfortranarray(X))
    for name in ("x.h5", "f.npy"):
        got, progress = summary(f"{name}[::-2,1:]", 2000)
        assert_describes(got, X[::-2, 1:])
        assert progress == pytest.approx(1)


def test_bfloat16_and_complex():
    np.save("b.npy", bits := bfloat16_bits(X))
    assert_describes(summary("b.npy@bf16")[0], (bits.astype("u4") << 16).view("f4"))
    np.save("c.npy", np.array([3 + 4j, 0, -12j], "c8"))
    assert_describes(summary("c.npy")[0], np.array([5.0, 0, 12]))


@pytest.mark.parametrize("array", [X[:0], np.array([np.nan, np.inf])])
def test_nothing_finite(array):
    np.save("x.npy", array)
    got, _ = summary("x.npy")
    assert got == (array.size, array.size // 2, array.size // 2, 0, *[None] * 5)
