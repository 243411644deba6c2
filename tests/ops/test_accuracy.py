"""The accuracy promise, on every kernel that this CPU can run."""

import zlib

import h5py
import numpy as np
import oracle
import pytest
from accuracy_cases import BACKWARD, CASES, FORWARD, IN_TWO_DTYPES, PS, QUICK, Case
from hypothesis import given, settings
from hypothesis import strategies as st
from op_support import KERNELS, call, recorded, run_to_arrays, save

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning",
    "error::UserWarning",
    "ignore:.*integers past 2\\^53",
    "ignore:a finite result overflowed",
)

FOR_TWO_KERNELS = {case.id for case in QUICK}
FOR_ONE_KERNEL = {case.id for case in IN_TWO_DTYPES}


def tiny_budget(case):
    """Too little for a whole row of most cases, and enough to keep the tiles to a few dozen."""
    return max(1024, (64 if case.dtype == "f64" else 16) * case.size)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_promise_holds_whole_and_in_tiny_tiles(case):
    x, keywords = case.arguments()
    expected = oracle.expect(case.op, x, **keywords)
    # Tiny tiles are slow, so the kernels take turns at them. A few cases of each kind get two.
    turn = zlib.crc32(case.id.encode())
    tiled = [KERNELS[turn % len(KERNELS)]] * (case.id in FOR_ONE_KERNEL)
    if case.id in FOR_TWO_KERNELS:
        tiled = dict.fromkeys((KERNELS[turn % max(1, len(KERNELS) - 1)], "array"))
    runs = [{"kernel": kernel} for kernel in KERNELS]
    runs += [{"kernel": kernel, "memory": tiny_budget(case), "threads": 1} for kernel in tiled]
    faults = []
    for flags in runs:
        try:
            oracle.assert_outputs(call(case.op, x, **keywords, **flags), expected)
        except AssertionError as fault:
            faults.append(f"{flags}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "case", recorded("hard_inputs.json"), ids=lambda case: f"{case['op']}-{case['kind']}"
)
def test_hard_inputs_from_file_to_file(cli, case, kernel):
    x = np.array(case["x"], case["dtype"])
    record, outputs = run_to_arrays(
        cli, case["op"], save("x", x), *case["args"], "--kernel", kernel
    )
    y = np.array(case["y"], oracle.WIDE)
    oracle.assert_accurate(outputs["y"], oracle.Expected(y, x.dtype, oracle.root_mean_square(y)))
    # The compiled kernels never rescale, and the record must not claim that they did.
    needs_rescaling = np.abs(x.astype(np.float64)).max() > 2.0**200
    assert record["kernel"] == ("array" if needs_rescaling else kernel)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("out_dtype", "step"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_out_dtype_rounds_once(kernel, out_dtype, step):
    # Just off a tie: by way of float32 these would land on it, and go to the even side.
    near_ties = np.tile([1 + step / 2 + 2.0**-40, 1 + 3 * step / 2 - 2.0**-40], 20)
    flags = {"kernel": kernel, "out_dtype": out_dtype}
    lengths = call("norm", near_ties[:, None], p=1, **flags)
    biases = call("layernorm", np.zeros((2, 40)), bias=near_ties, **flags).y
    for y in (lengths, biases):
        assert y.dtype == out_dtype
        assert (y.astype(np.float64) == 1 + step).all()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("block", ["block0", "block3"])
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_real_activations(request, kernel, block, dtype):
    with h5py.File(request.config.rootpath / "samples/distilgpt2.h5") as file:
        keywords = {name: values[()].astype(dtype) for name, values in file[block].items()}
    x = keywords.pop("x")
    oracle.check("layernorm", x, keywords, call("layernorm", x, **keywords, kernel=kernel))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("memory", ["256MiB", "256KiB"])
def test_weight_gradients_that_climb_for_many_rows_and_then_cancel(kernel, memory):
    rng = np.random.default_rng(0)
    rows = (rng.normal(0, 0.1, (2**17, 3)) + np.arange(3)).astype(np.float32)
    x = np.concatenate([rows, rng.permutation(rows)])
    dy = np.repeat(np.float32([[1.1], [-1.1]]), len(rows), axis=0) * np.ones(3, np.float32)
    result = call(
        "layernorm_backward", x, dy=dy, weight=np.ones(3, np.float32), kernel=kernel, memory=memory
    )
    # Each term has its opposite, so the sums are 0. The terms' root mean square is about 1.
    assert np.abs([result.dweight, result.dbias]).max() <= 2.0**-10 * 2.0**-23


@settings(max_examples=150)
@given(data=st.data())
def test_any_shape_in_ragged_tiles(data):
    """A last tile may be one element thick, on any axis."""
    op = data.draw(st.sampled_from(["norm", "norm", "norm", *FORWARD, *BACKWARD]))
    shape = tuple(data.draw(st.lists(st.integers(1, 11), min_size=2, max_size=3)))
    axes = st.integers(0, len(shape) - 1)
    if op == "norm":
        dims = tuple(data.draw(st.sets(axes, min_size=1)))
        flags = {"dim": dims, "p": data.draw(st.sampled_from(PS))}
    elif "groupnorm" in op:
        flags = {"groups": shape[1], "format": data.draw(st.sampled_from(["nchw", "nhwc"]))}
    else:
        flags = {"axis": data.draw(axes)}
    storage = data.draw(st.sampled_from(["contiguous", "fortran", "padded"]))
    x, keywords = Case("ragged", op, "f32", shape, flags, storage=storage).arguments()
    kernel, memory = data.draw(st.sampled_from(KERNELS)), data.draw(st.integers(1024, 8192))
    oracle.check(op, x, keywords, call(op, x, **keywords, kernel=kernel, memory=memory))


@pytest.mark.parametrize("p", [1, 2, 2.5, np.inf])
def test_columns_whose_last_tile_is_one_row(cli, p):
    x = np.random.default_rng(0).normal(size=(65, 1024)).astype(np.float32)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(8, 1024))
    _, outputs = run_to_arrays(cli, "norm", "x.h5", "--dim", 0, "--p", p, "--memory", "1MiB")
    oracle.check("norm", x, {"dim": 0, "p": p}, outputs["y"])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("value", [-1.5e299, 3e-300, 2.5])
def test_the_norm_of_a_scalar_is_its_magnitude(kernel, value):
    assert call("norm", np.array(value), kernel=kernel) == abs(value)
