"""One command gives the same bits on every run and at any thread count."""

import pytest
from accuracy_cases import BACKWARD, FORWARD, QUICK, Case
from hypothesis import given, settings
from hypothesis import strategies as st
from op_support import KERNELS, bits, call, outputs_of

# float64, where another order of summation would show; several tiles at the default budget.
LARGE = [
    *(
        Case("threads", op, "f64", shape, {"groups": 2, "format": format})
        for op in ("groupnorm", "groupnorm_backward")
        for shape, format in [((12, 16, 1500), "nchw"), ((2, 16, 9000), "nhwc")]
    ),
    *(
        Case("threads", op, "f64", shape, {})
        for op in FORWARD + BACKWARD
        if "groupnorm" not in op
        for shape in [(700, 400), (1, 280_000)]
    ),
    *(
        Case("threads", "norm", "f64", (700, 400), {"p": p, "dim": dim})
        for p, dim in [(2, 0), (3, 1), (1, "all")]
    ),
]


def assert_same_bits(case, counts, **flags):
    x, keywords = case.arguments()
    first, *others = (
        outputs_of(call(case.op, x, **keywords, **flags, threads=count)) for count in counts
    )
    for count, other in zip(counts[1:], others, strict=True):
        differing = [name for name in first if bits(other[name]) != bits(first[name])]
        assert not differing, f"{count} threads changed {differing}"


@pytest.mark.parametrize("kernel", dict.fromkeys([KERNELS[0], "array"]))
@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.id)
def test_large_inputs(case, kernel):
    assert_same_bits(case, (1, 2, 7), kernel=kernel)


@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.id)
def test_a_budget_too_small_for_all_the_threads(case):
    assert_same_bits(case, (1, 16), memory="1MiB")


@pytest.mark.filterwarnings("ignore:.*integers past")
@settings(max_examples=60)
@given(
    case=st.sampled_from(QUICK),
    kernel=st.sampled_from(KERNELS),
    memory=st.sampled_from([1024, 3000, 16384]),
    threads=st.integers(2, 9),
)
def test_tiny_tiles(case, kernel, memory, threads):
    assert_same_bits(case, (1, threads), kernel=kernel, memory=memory)
