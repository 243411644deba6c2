"""The accuracy promise for softmax, its relatives and normalize, on every kernel of this CPU."""

import numpy as np
import oracle
import pytest
import softmax_oracle
from op_support import KERNELS, bits, call, normal, run_to_arrays, save
from softmax_accuracy_cases import CASES, OPS, grouped

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::UserWarning", "ignore:a finite result overflowed"
)

GROUPS = grouped(CASES)


@pytest.mark.parametrize("cases", GROUPS.values(), ids=GROUPS)
def test_promise_holds_whole_and_with_rows_split(cases):
    for number, case in enumerate(cases):
        kernel = KERNELS[(number + number // len(KERNELS)) % len(KERNELS)]
        budget = max(
            1024, (128 if case.dtype == "f64" or kernel == "array" else 16) * case.size // 3
        )
        split = {"kernel": kernel, "memory": budget, "threads": 1}
        case.check(call, *({"kernel": each} for each in KERNELS), split)


def test_the_oracle_on_values_known_in_closed_form():
    x = np.log(np.array([1.0, 2.0, 5.0]))
    y = softmax_oracle.expect("softmax", x, scale=2).value
    np.testing.assert_allclose(y.astype(float), np.array([1, 4, 25]) / 30, rtol=1e-15)
    near_zero = softmax_oracle.expect("logsoftmax", np.array([0.0, -100.0])).value[0]
    assert float(near_zero) == pytest.approx(-np.exp(-100), rel=1e-15, abs=0)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("op", OPS)
def test_tiles_that_are_strided_views_give_the_same_bits_on_any_threads(op, dim):
    x = normal(6, 40, 1500) / 8
    keywords = {"dim": dim} | ({"dy": normal(6, 40, 1500, seed=1)} if "backward" in op else {})
    one, two = (call(op, x, **keywords, threads=n, memory="4MiB") for n in (1, 2))
    assert bits(one) == bits(two)
    oracle.assert_accurate(one, softmax_oracle.expect(op, x, **keywords))


@pytest.mark.parametrize("op", ["softmax", "logsoftmax", "normalize"])
def test_a_row_larger_than_the_budget_from_file_to_file(cli, op):
    x = normal(2, 100_000)
    _, outputs = run_to_arrays(cli, op, save("x", x), "--memory", "256KiB")
    oracle.assert_accurate(outputs["y"], softmax_oracle.expect(op, x))


@pytest.mark.parametrize(("op", "value"), [("softmax", 1), ("logsoftmax", 0), ("normalize", -1)])
def test_a_scalar_is_a_row_of_one(op, value):
    y = call(op, np.float32(-3))
    assert (y.shape, y) == ((), value)
