"""`compare`: its figures, its tolerances, containers, and the picture."""

import h5py
import numpy as np
import pytest
from device_kernels import BF16, F16, F32, F64
from trials import saved


@pytest.fixture
def compare(cli):
    def run(got, want, *flags):
        refs = saved(".", "got", np.asarray(got)), saved(".", "want", np.asarray(want))
        result = cli("compare", *refs, *flags, "--json")
        (found,) = result.record["tensors"]
        assert result.code == (0 if found["match"] else 1)
        assert result.record["status"] == ("ok" if found["match"] else "mismatch")
        assert cli("compare", *refs, *flags).stdout.startswith(
            "MISMATCH" if result.code else "MATCH"
        )
        return found

    return run


def test_each_largest_error_has_its_own_place(compare):
    want = np.full((3, 4), 1000.0, F32)
    want[1, 2], want[2, 0] = 1e-3, 1.0
    got = want.copy()
    got[0, 1], got[1, 2], got[2, 0] = 1008, 2.5e-3, np.nextafter(F32.type(1), 2)
    found = compare(got, want)
    assert (found["mismatches"], found["mismatched_rows"], found["rows"]) == (2, 2, 3)
    assert found["max_abs"] == {"error": 8, "index": [0, 1], "got": 1008, "want": 1000}
    assert found["max_rel"]["index"] == found["max_ulp"]["index"] == [1, 2]
    assert found["max_rel"]["error"] == pytest.approx(1.5)
    assert found["max_ulp"]["error"] == got.view("i4")[1, 2] - want.view("i4")[1, 2]
    counts = {each["up_to"]: each["count"] for each in found["histogram"]}
    assert counts == {0: 9, 1e-6: 1, 1e-2: 1, 10: 1}


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_ulps_count_steps_across_binades_and_zero(compare, dtype):
    bits = np.dtype(f"u{dtype.itemsize}")
    one, sign = np.ones(1, dtype).view(bits)[0], np.array([-0.0], dtype).view(bits)[0]
    for pair in ((one - 2, one + 3), (2, sign + 3)):
        got, want = (np.array([each], bits).view(dtype) for each in pair)
        assert compare(got, want, "--ulps", 5)["match"]
        found = compare(got, want, "--ulps", 4)
        assert not found["match"] and found["max_ulp"]["error"] == 5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_default_verdicts_are_those_of_assert_close(compare, dtype):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    want = rng.normal(size=4000) * 10.0 ** rng.integers(-6, 3, 4000)
    got = (want * (1 + 10.0 ** rng.uniform(-9, -1, 4000))).astype(dtype)
    rtol, atol = torch.testing._comparison.default_tolerances(getattr(torch, dtype))
    close = torch.isclose(torch.tensor(got.astype(F64)), torch.tensor(want), rtol, atol)
    assert 0 < compare(got, want)["mismatches"] == int((~close).sum()) < 4000


@pytest.mark.parametrize(
    ("flags", "mismatches"),
    [
        ((), 2),
        (("--atol", 0.3), 1),
        (("--rtol", 0.02), 1),
        (("--rtol", 0.02, "--atol", 0.3), 0),
        (("--rtol", 0, "--atol", 0), 3),
        (("--ulps", 2**17, "--atol", 0.3), 0),
        (("--ulps", 0), 3),
    ],
)
def test_flags_override_the_defaults(compare, flags, mismatches):
    got, want = np.array([[1.25, 101, 1e-6, 7], [1, 100, 0, 7]], F32)
    assert compare(got, want, *flags)["mismatches"] == mismatches


def test_nans_and_infinities(compare):
    nan, inf = np.nan, np.inf
    found = compare([nan, nan, 1, inf, inf, inf, 3, inf], [nan, 1, nan, inf, -inf, 2, 3.5, nan])
    assert (found["nan_mismatches"], found["inf_mismatches"], found["shared_nan"]) == (3, 2, 1)
    assert found["mismatches"] == 6 and found["max_abs"]["error"] == 0.5
    assert compare([nan, -inf, -0.0], [nan, -inf, 0.0], "--ulps", 0)["match"]
    assert not compare([inf], [1e308], "--ulps", 1e18, "--rtol", 1)["match"]


def test_integers_are_equal_or_not(compare):
    found = compare(np.array([2**62, 5]), np.array([2**62 + 1, 5], np.uint64), "--rtol", 0.1)
    assert found["mismatches"] == 1
    assert found["max_abs"] == {"error": 1, "index": [0], "got": 2**62, "want": 2**62 + 1}
    assert not compare(np.array([-1]), np.array([2**64 - 1], np.uint64))["match"]
    assert compare(np.array([0], np.uint8), np.array([200], np.uint8))["max_abs"]["error"] == 200
    assert compare([True, False], np.array([1, 0], np.int8))["match"]


def test_scalars_and_complex_numbers(compare):
    assert compare(1.0, 2.0)["max_abs"]["index"] == []
    assert compare([1 + 2j, 3j], [1 + 2j, 3 + 7j])["max_abs"]["error"] == 5


def test_another_shape_is_a_mismatch(compare):
    assert compare(np.ones((2, 1)), np.ones(2))["problem"] == "has shape (2, 1), not (2,)"


@pytest.mark.parametrize(
    ("index", "summary"),
    [
        (np.s_[..., -3:], "only in the tail: the last 3 of 40 columns"),
        (np.s_[-1, -1, -2:], "only in the tail: the last 2 of 120 rows"),
        (np.s_[:, 2], "only in channel 2"),
        (np.s_[..., 1::8], "only in columns 1 to 33 in steps of 8"),
        (np.s_[0, :, :, 7], "only in index 0 of axis 0; column 7"),
        (np.s_[...], "in every element"),
    ],
)
def test_it_says_where_the_errors_sit(compare, index, summary):
    want = np.zeros((2, 6, 10, 40), F32)
    got = want.copy()
    got[index] = 1
    where = compare(got, want)["where"]
    assert where["summary"] == summary
    assert where["map"]["counts"] == got.reshape(8, 15, 40).sum(axis=1).tolist()


def test_storage_and_memory_change_no_figure(cli):
    rng = np.random.default_rng(1)
    want = rng.normal(size=(7, 30, 50)).astype(F32)
    got = np.where(rng.random(want.shape) < 0.01, want + 1, want)
    np.save("want.npy", want)
    np.save("got.npy", got)
    np.save("fortran.npy", np.asfortranarray(got))
    with h5py.File("chunked.h5", "w") as file:
        file.create_dataset("got", data=got, chunks=(4, 7, 9), compression="gzip")
    records = [
        cli("compare", ref, "want.npy", "--memory", memory, "--json").record["tensors"][0]
        for ref in ("got.npy", "fortran.npy", "chunked.h5")
        for memory in ("32KiB", "1GiB")
    ]
    assert records[0]["mismatches"] == (got != want).sum()
    assert records[0]["mismatched_rows"] == (got != want).any(axis=-1).sum()
    assert all(each | {"got": None} == records[0] | {"got": None} for each in records)


def test_containers_are_compared_key_by_key(cli):
    np.savez("got.npz", same=[1.0], differs=[1.0], longer=[1, 2], **{"extra[red]": [0]})
    with h5py.File("want.h5", "w") as file:
        for key, values in {"same": [1.0], "differs": [2.0], "longer": [1], "lost": [0]}.items():
            file[f"run/{key}"] = values
    result = cli("compare", "got.npz", "want.h5:run", "--json")
    assert result.code == 1
    assert {each["key"]: (each["match"], each["problem"]) for each in result.record["tensors"]} == {
        "same": (True, None),
        "differs": (False, None),
        "longer": (False, "has shape (2,), not (1,)"),
        "lost": (False, "missing from got.npz"),
        "extra[red]": (False, "missing from want.h5:run/"),
    }
    report = cli("compare", "got.npz", "want.h5:run").stdout
    assert "4 of 5 tensors" in report and "extra[red] missing" in report


def test_what_is_not_a_tensor_is_named_and_never_passes_silently(cli):
    for name in ("a.h5", "b.h5", "text.h5"):
        with h5py.File(name, "w") as file:
            file["note"] = name
            if name != "text.h5":
                file["x"] = [1.0]
    result = cli("compare", "a.h5", "b.h5")
    assert result.code == 0 and "not compared: note" in result.stderr
    assert cli("compare", "text.h5", "text.h5").code == 2
    assert cli("compare", "a.h5:x", "f64[1]").code == 2


def test_the_picture_shows_a_lone_error_where_it_is(cli):
    image = pytest.importorskip("matplotlib.image")
    got = np.zeros((300, 1000), F32)
    np.save("want.npy", got)
    got[-1, 0] = 1
    np.save("got.npy", got)
    assert cli("compare", "got.npy", "want.npy", "--plot", "map.png").code == 1
    pixels = image.imread("map.png")
    height, width, _ = pixels.shape
    left = pixels[:, : width * 3 // 4]
    rows, columns = np.nonzero(left[..., 0] > left[..., 1] + 0.3)
    assert rows.size and rows.min() > height * 0.7 and columns.max() < width * 0.15
    for name, message in (("map.png", "already exists"), ("map.txt", "no picture format")):
        refused = cli("compare", "got.npy", "want.npy", "--plot", name)
        assert refused.code == 2 and message in refused.stderr
