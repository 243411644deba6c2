"""With sizes unknown, inference gives what it can and still rejects what is already wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

# A command, and the shape of each of its outputs.
OPEN = [
    ("layernorm f32[?,768]", [[None, 768], [None], [None]]),
    ("layernorm f32[8,?] --weight f16[768]", [[8, 768], [8], [8]]),
    ("layernorm f32[8,?,?] --normalized-shape 12,64", [[8, 12, 64], [8], [8]]),
    ("layernorm f32[...] --weight f32[768]", [None, None, None]),
    ("rmsnorm f32[?,4] --like torch", [[None, 4], [None, 1]]),
    ("groupnorm f32[2,?,5] --groups 3 --bias f32[6]", [[2, 6, 5], [2, 3], [2, 3]]),
    ("groupnorm f32[...] --groups 3", [None, [None, 3], [None, 3]]),
    ("layernorm-backward f32[...] --dy f32[2,?] --weight f32[3]", [[2, 3], [3], [3]]),
    ("rmsnorm-backward f32[?,3] --dy f32[2,?]", [[2, 3]]),
    ("norm f32[?,768] --dim 0", [[1, 768]]),
    ("norm f32[...]", [None]),
    ("norm f32[...] --like torch", [[]]),
    ("broadcast f32[?,1] --to 4,5,6", [[4, 5, 6]]),
    ("broadcast f32[5,?] --to ?,?", [[5, None]]),
    ("broadcast f32[...] --to 4,5", [[4, 5]]),
    ("broadcast f32[...] --to 4,5 --like onnx", [None]),
    ("reshape f32[?,768] --to -1,12,64", [[None, 12, 64]]),
    ("reshape f32[?,768] --to ?,12,64", [[None, 12, 64]]),
    ("reshape f32[?,0] --to -1,5", [[0, 5]]),
    ("reshape f32[...] --to 2,3", [[2, 3]]),
    ("reshape f32[2,3] --to-from i64[3]", [[None, None, None]]),
    ("reshape f32[2,3] --to-from i64[?]", [None]),
    ("permute f32[?,3,4] --dims 2,0,1", [[4, None, 3]]),
    ("permute f32[...] --dims 1,0", [[None, None]]),
]

# A command that no sizes could put right, and what its message must mention.
WRONG = [
    ("layernorm f32[?,768] --weight f32[512]", "512"),
    ("layernorm f32[?,?] --weight f32[4] --bias f32[5]", "(5,)"),
    ("layernorm f32[?,?] --axis 2", "rank 2"),
    ("layernorm f32[...] --weight f32[3,4]", "(3, 4)"),
    ("layernorm f32[...] --normalized-shape 4 --weight f32[5]", "(5,)"),
    ("layernorm f32[...] --eps -1", "-1"),
    ("layernorm f32[...] --axis -33", "32"),
    ("layernorm c64[...]", "complex64"),
    ("groupnorm f32[?,6,?] --groups 4", "6"),
    ("groupnorm f32[...] --groups 4 --weight f32[6]", "6"),
    ("groupnorm f32[?]", "channel"),
    ("layernorm-backward f32[?,3] --dy f32[2,4]", "(2, 4)"),
    ("layernorm-backward f32[...] --dy f32[2,4] --weight f32[3]", "(3,)"),
    ("rmsnorm-backward f32[?,3] --dy f32[2,3] --rstd f32[5]", "(5,)"),
    ("groupnorm-backward f32[...] --dy f32[...] --mean f32[2,1] --rstd f32[3,1]", "(3, 1)"),
    ("norm f32[...] --dim 1,1", "twice"),
    ("norm f32[...] --dim 0,32", "32"),
    ("norm f32[?,0] --p inf", "no elements"),
    ("broadcast f32[?,3] --to 5,4", "neither 1 nor 4"),
    ("broadcast f32[?,?] --to 5", "fewer axes"),
    ("reshape f32[?,7] --to 5,4", "multiple of 7"),
    ("reshape f32[2,3] --to ?,4", "4 does not divide"),
    ("reshape f32[...] --to -1,-1", "more than one -1"),
    ("permute f32[...] --dims 0,0", "exactly once"),
]


@pytest.mark.parametrize(("line", "shapes"), OPEN, ids=[line for line, _ in OPEN])
def test_what_can_be_known_is_given(cli, line, shapes):
    outcome = cli(*line.split(), "--json")
    assert (outcome.code, outcome.record["resolved"]) == (0, False), outcome.stderr
    outputs = list(outcome.record["outputs"].values())
    assert [output["shape"] for output in outputs] == shapes
    assert outputs[0]["dtype"] == "float32"
    assert "unresolved" in cli(*line.split()).stdout


@pytest.mark.parametrize(("line", "mention"), WRONG, ids=[line for line, _ in WRONG])
def test_what_is_already_wrong_is_rejected(cli, line, mention):
    outcome = cli(*line.split())
    assert outcome.code == 2
    assert mention in outcome.stderr


STEPS = st.sampled_from(
    [
        "layernorm --axis 1",
        "rmsnorm --weight f16[2]",
        "layernorm --normalized-shape 3,2 --like ascend",
        "layernorm --weight f32[2] --like onnx",
        "groupnorm --groups 2",
        "groupnorm --groups 2 --weight f32[2] --like onnx",
        "groupnorm --format nhwc --weight f32[2]",
        "layernorm-backward --dy f32[2,?,2] --weight f32[?]",
        "norm --dim 0,-1 --no-keepdims",
        "norm --p inf",
        "permute --dims 2,0,1",
        "permute --dims 1,0",
        "reshape --to -1,2",
        "reshape --to 12",
        "reshape --to 0,-1 --like onnx",
        "broadcast --to 2,2,3,2",
        "broadcast --to 3,-1,-1 --like torch",
        "broadcast --to 1,2 --like onnx",
    ]
)


def assert_consistent(partial, full, context):
    if isinstance(partial, list):
        for guess, truth in zip(partial, full, strict=True):
            assert_consistent(guess, truth, context)
    else:
        assert partial in (None, full), context


@settings(max_examples=400)
@given(
    axes=st.lists(st.tuples(st.sampled_from([0, 1, 2, 2, 2, 3, 4]), st.booleans()), max_size=3),
    rank_hidden=st.sampled_from([False, False, False, True]),
    steps=st.lists(STEPS, min_size=1, max_size=2),
)
def test_hiding_sizes_never_changes_an_answer(cli, axes, rank_hidden, steps):
    full = cli("chain", f"f32{[size for size, _ in axes]}", *steps, "--json")
    if full.code:
        return
    sizes = "..." if rank_hidden else ",".join("?" if hidden else str(n) for n, hidden in axes)
    partial = cli("chain", f"f32[{sizes}]", *steps, "--json")
    assert partial.code == 0, partial.stderr
    for name, output in partial.record["outputs"].items():
        truth = full.record["outputs"][name]
        for field in ("dtype", "shape", "contiguous", "view"):
            assert_consistent(output[field], truth[field], (name, field))
        if output["strides"] and 0 not in truth["shape"]:
            moving = [axis for axis, size in enumerate(truth["shape"]) if size > 1]
            assert [output["strides"][a] for a in moving] == [truth["strides"][a] for a in moving]


@settings(max_examples=100)
@given(
    order=st.permutations(range(3)), target=st.sampled_from(["24", "2,12", "6,4", "4,3,2", "2,3,4"])
)
def test_with_an_unknown_batch_a_copy_is_foreseen_as_numpy_would_make_it(cli, order, target):
    batch = np.empty((5, 2, 3, 4), np.int8).transpose(0, *(axis + 1 for axis in order))
    is_view = np.shares_memory(batch, batch.reshape(5, *map(int, target.split(","))))
    layout = f"i8[?,{','.join(map(str, batch.shape[1:]))}]:{batch.strides}"
    assert cli("reshape", layout, "--to", f"-1,{target}", "--copy", "never").code == int(
        not is_view
    )
