"""What `--dry-run` infers from headers is what a real run reports and writes."""

import math

import numpy as np
import oracle
from accuracy_cases import BACKWARD, FORWARD, PS, Case
from accuracy_values import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st
from op_support import bits, command, run_to_arrays, save

SIZES = st.integers(1, 4)
FLOATS = st.sampled_from(list(DTYPES))


def shapes(min_rank):
    return st.lists(SIZES, min_size=min_rank, max_size=4).map(tuple)


@st.composite
def computing_cases(draw):
    op = draw(st.sampled_from([*FORWARD, *BACKWARD, "norm"]))
    shape = draw(shapes(2 if "groupnorm" in op else 1))
    axes = st.integers(-len(shape), len(shape) - 1)
    if op == "norm":
        several = st.lists(axes, min_size=1, unique_by=lambda axis: axis % len(shape)).map(tuple)
        flags = {"p": draw(st.sampled_from(PS)), "keepdims": draw(st.booleans())}
        flags["dim"] = draw(st.just("all") | axes | several)
    elif "groupnorm" in op:
        flags = {"groups": draw(SIZES), "format": draw(st.sampled_from(["nchw", "nhwc"]))}
        shape = (shape[0], shape[1] * flags["groups"], *shape[2:])
    else:
        axis = draw(axes)
        flags = draw(st.sampled_from([{"axis": axis}, {"normalized_shape": shape[axis:]}]))
    return Case(
        "inference",
        op,
        draw(FLOATS | st.just("int16")),
        shape,
        flags,
        dy=draw(FLOATS),
        weight=draw(st.none() | FLOATS),
        bias=draw(st.none() | FLOATS),
        storage=draw(st.sampled_from(["contiguous", "fortran"])),
    )


def without_refs(layouts):
    return {name: {**layout, "ref": None} for name, layout in layouts.items()}


def infer_then_run(cli, argv):
    inferred = cli(*argv, "--dry-run", "--json")
    assert inferred.code == 0, inferred.stderr
    assert inferred.record["resolved"]
    record, written = run_to_arrays(cli, *argv)
    assert without_refs(inferred.record["outputs"]) == without_refs(record["outputs"])
    assert set(written) == set(record["outputs"])
    for name, array in written.items():
        layout = record["outputs"][name]
        assert list(array.shape) == layout["shape"]
        # h5py presents HDF5's own bfloat16 as float32.
        assert array.dtype == layout["dtype"].replace("bfloat16", "float32")
    return record["outputs"], written


@settings(max_examples=100)
@given(case=computing_cases())
def test_computing_ops(cli, case):
    x, keywords = case.arguments()
    layouts, written = infer_then_run(cli, command(case.op, x, **keywords))
    expected = oracle.expect(case.op, x, **keywords)
    assert list(layouts) == list(expected)
    for name, want in expected.items():
        assert layouts[name]["dtype"] == want.dtype.name
        oracle.assert_accurate(written[name].astype(want.dtype), want, name)


@st.composite
def layout_moves(draw):
    """A stored shape, a slice of it, a layout op with its flags, and the op in NumPy."""
    stored = draw(shapes(1))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in stored]
    shape = tuple(len(range(size)[::step]) for size, step in zip(stored, steps, strict=True))
    op = draw(st.sampled_from(["permute", "broadcast", "reshape"]))
    if op == "permute":
        flag, target = "--dims", tuple(draw(st.permutations(range(len(shape)))))
    elif op == "broadcast":
        stretched = [draw(SIZES) if size == 1 else size for size in shape]
        flag, target = "--to", (*draw(st.lists(SIZES, max_size=2)), *stretched)
    else:
        count = math.prod(shape)
        factor = draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0]))
        flag, target = "--to", tuple(draw(st.permutations([factor, -1, 1])))
    return stored, steps, op, flag, target


@settings(max_examples=100)
@given(
    move=layout_moves(),
    dtype=st.sampled_from(["float16", "float64", "int8", "uint64", "complex64"]),
    order=st.sampled_from("CF"),
)
def test_layout_ops(cli, move, dtype, order):
    stored, steps, op, flag, target = move
    # Random bits: NaNs with payloads must survive too.
    noise = np.random.default_rng(0).bytes(math.prod(stored) * np.dtype(dtype).itemsize)
    base = np.frombuffer(noise, dtype).reshape(stored, order=order)
    ref = f"{save('x', base)}[{','.join(f'::{step}' for step in steps)}]"
    layouts, written = infer_then_run(cli, [op, ref, flag, target])

    x = base[tuple(slice(None, None, step) for step in steps)]
    want = {"permute": np.transpose, "broadcast": np.broadcast_to, "reshape": np.reshape}[op](
        x, target
    )
    assert bits(written["y"]) == bits(want)
    y = layouts["y"]
    assert y["view"] == np.shares_memory(want, base)
    storage = base.ravel("K") if y["view"] else want.ravel()
    assert bits(oracle.strided_values(storage, y["shape"], y["strides"], y["offset"])) == bits(want)
