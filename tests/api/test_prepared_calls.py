"""A prepared call gives what the same call gives the first time that it is made."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import oracle
import pytest

from tensorop_cli import InputError
from tensorop_cli.api import calls as api_calls
from tensorop_cli.api.calls import MOST_PREPARED
from tensorop_cli.api.functions import function_for
from tensorop_cli.jobs import inference
from tensorop_cli.native.cpu import library
from tensorop_cli.ops import OPS

FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
RANDOM = np.random.default_rng(0)
X, DY = RANDOM.normal(size=(2, 8, 8)).astype(np.float32)
W = RANDOM.normal(size=8).astype(np.float32)


@pytest.fixture
def prepared(monkeypatch):
    """The ops of the jobs that were prepared."""
    names, prepare = [], api_calls.PreparedJob

    def counted(step, *rest):
        names.append(step.op.name)
        return prepare(step, *rest)

    monkeypatch.setattr(api_calls, "PreparedJob", counted)
    return names


def described(array):
    if array is None:
        return None
    if isinstance(array, np.ndarray):
        return array.dtype, array.shape, array.strides, array.flags.writeable, array.tobytes()
    bits = array.double().numpy().tobytes()
    return array.dtype, array.shape, array.stride(), array.requires_grad, bits


def seen(function, x, keywords):
    """All that a caller can tell: the outputs or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(x, **keywords)
        except (InputError, TypeError) as error:
            return repr(error)
    outputs = result if isinstance(result, tuple) else (result,)
    return type(result), list(map(described, outputs)), [str(each.message) for each in caught]


def seen_first(name, x, keywords):
    inference._inferred.cache_clear()
    return seen(function_for(OPS[name]), x, keywords)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if not (op.layout_only or op.formula)]
)
def test_every_sample_gives_the_same_bits(name, dtype, prepared):
    function, random, spared = function_for(OPS[name]), np.random.default_rng(1), 0
    positive = {side.name for side in OPS[name].inputs if side.non_negative}

    def draw(sample):
        sides = {side: random.normal(size=shape) for side, shape in sample.sides.items()}
        sides = {n: (abs(a) if n in positive else a).astype(dtype) for n, a in sides.items()}
        x = random.normal(size=sample.shape).astype(dtype)
        return x, {**sides, **sample.params, "memory": sample.memory}

    for sample in OPS[name].samples:
        seen(function, *draw(sample))
        x, keywords = draw(sample)
        want = seen_first(name, x, keywords)
        prepared.clear()
        assert seen(function, x, keywords) == want
        spared += not prepared
    assert spared


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


HUGE = X.astype(np.float64) * 1e300
STATISTICS = {"running_mean": W, "running_var": abs(W)}
# For each op, calls that differ a little. Each is made after all those before it, and then again.
NEAR_CALLS = {
    "layernorm": [
        *((x, {}) for x in (X, X.T, X[::-1], X[:4], X[::2], X.reshape(4, 16), X[:0], unaligned(X))),
        *((X.view(dtype), {}) for dtype in (np.int32, np.float16, ml_dtypes.bfloat16, np.uint16)),
        *((x, {}) for x in (X.astype(">f4"), np.ma.array(X), X.tolist(), None, X.astype(float))),
        *((x, {}) for x in (HUGE, np.ones((8, 8), int), np.full((8, 8), 2**53 + 1))),
        *((X, {side: W}) for side in ("weight", "bias", "wieght")),
        *((X, {"weight": w}) for w in (W[::-1], W[:4], W.astype(float), HUGE[0], 2, 2.0, None)),
        *((X, {"eps": eps}) for eps in (1, 1.0, 0.5, "0.25", -1.0, np.float32(2), np.array(3.0))),
        *((X, {"axis": axis}) for axis in (0, 0.0, False, 1, 1.0, 2)),
        *((X, {"normalized_shape": s}) for s in ((8,), (8.0,), [8, 8], (8, 8), (8, 9))),
        *((X, {"out_dtype": dtype}) for dtype in ("f16", "f64", np.float16, "i8")),
        *((X, {"kernel": kernel}) for kernel in ("array", "portable", "none")),
        *((X, {"threads": threads}) for threads in (1, 1.0, 0)),
        *((X, {"memory": memory}) for memory in (1024, 1)),
        *((X, {"like": like}) for like in ("torch", "megengine", "onnx", "ascend")),
    ],
    "softmax-backward": [(X, {"dy": DY, "scale": scale}) for scale in (2.0, 0.0, -0.0)],
    "normalize": [(0 * X, {"eps": eps}) for eps in (1.0, 0.0, -0.0)],
    "norm": [(x, {"p": p, "dim": 0}) for p in (2, 2.5, np.inf, -np.inf) for x in (X, X.T, X[0])],
    "batchnorm": [(X, STATISTICS), (X, STATISTICS | {"running_var": W})],
}


@pytest.mark.parametrize("name", NEAR_CALLS)
def test_a_call_is_not_taken_for_a_similar_one(name):
    calls, function = NEAR_CALLS[name], function_for(OPS[name])
    wanted = [seen_first(name, *call) for call in calls]
    for call, want in 2 * list(zip(calls, wanted, strict=True)):
        assert seen(function, *call) == want, call


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("name", ["layernorm", "norm"])
@pytest.mark.parametrize("source", [None, np.float64])
def test_a_prepared_call_warns_of_an_overflow(name, dtype, source):
    function, largest = function_for(OPS[name]), float(ml_dtypes.finfo(dtype).max)

    def call(size):
        x = np.array([[size, -size, 0, 0]], source or dtype)
        sides = {"weight": abs(x[0])} if name == "layernorm" else {}
        return function(x, out_dtype=np.dtype(dtype).name, **sides)

    call(1)
    with pytest.warns(UserWarning, match="overflowed"):
        # Times the root of 2. A conversion must see even a value that float32 still holds.
        call(largest * (0.7085 if source or name == "norm" else 0.75))


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_rounding_warns_from_the_first_value_that_overflows(dtype, kernel):
    info, function = ml_dtypes.finfo(dtype), function_for(OPS["layernorm-backward"])
    edge = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    for size, overflows in [(edge * (1 - 2.0**-22), False), (edge, True), (-edge, True)] * 2:
        # Each part fits, and dbias is their exact sum.
        parts = np.array([size / 2] * 2).astype(dtype)
        for _ in range(2):
            parts = np.append(parts, dtype(size - parts.astype(float).sum()))
        dy = np.stack([parts, 0 * parts], axis=1)
        keywords = {"dy": dy, "weight": np.zeros(2, dtype), "kernel": kernel}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dbias = function(np.ones_like(dy), **keywords).dbias
        assert bool(np.isinf(dbias[0])) == overflows
        assert ["overflowed" in str(each.message) for each in caught] == [True] * overflows


def test_a_list_that_is_changed_between_calls():
    layernorm, shape = function_for(OPS["layernorm"]), [8]
    assert layernorm(X, normalized_shape=shape).mean.size == 8
    shape.append(8)
    assert layernorm(X, normalized_shape=shape).mean.size == 1


def test_torch_tensors(prepared):
    torch = pytest.importorskip("torch")
    x, w, layernorm = torch.tensor(X), torch.tensor(W), function_for(OPS["layernorm"])
    quick = [(each, {"weight": torch.nn.Parameter(w)}) for each in (x, x.half(), x.bfloat16())]
    quick += [(X, {"weight": w}), (x, {"weight": W})]
    quick += [(x.T, {"weight": w}), (x[1:5], {"weight": w}), (x[2:6], {"weight": w})]
    others = (x.to_sparse(), x.to("meta"), x._neg_view(), x.bfloat16()._neg_view())
    others += (x.bfloat16().view(torch.int16),)
    calls = quick + [(each, {"weight": w}) for each in others]
    wanted = [seen_first("layernorm", *call) for call in calls]
    assert [seen(layernorm, *call) for call in 2 * calls] == 2 * wanted
    prepared.clear()
    assert [seen(layernorm, *call) for call in quick] == wanted[: len(quick)]
    assert not prepared


def test_out_is_checked_at_every_call(prepared):
    layernorm, want = function_for(OPS["layernorm"]), oracle.expect("layernorm", X, weight=W)["y"]
    layernorm(DY, weight=W, out=np.empty_like(X))
    x, memory, read_only = X.copy(), np.empty((12, 8), np.float32), np.empty_like(X)
    memory[:8], read_only.flags.writeable = X, False
    pairs = [(X, np.empty_like(X)), (X, np.empty_like(X).T), (x, x), (memory[:8], memory[4:])]
    for given, out in pairs:
        assert layernorm(given, weight=W, out=out).y is out
        oracle.assert_accurate(out, want)
    for out, complaint in [(read_only, "read-only"), (X[:4].copy(), "and the result is")]:
        with pytest.raises(InputError, match=complaint):
            layernorm(X, weight=W, out=out)
    assert prepared == ["layernorm"]


def test_threads_share_a_prepared_call():
    layernorm = function_for(OPS["layernorm"])
    inputs = np.random.default_rng(2).normal(size=(200, 16, 768)).astype(np.float16)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: layernorm(x, weight=x[0]).y, inputs))
    for x, y in zip(inputs[::10], results[::10], strict=True):
        oracle.assert_accurate(y, oracle.expect("layernorm", x, weight=x[0])["y"])


def test_no_array_is_kept_and_old_calls_are_forgotten(prepared):
    softmax, x = function_for(OPS["softmax"]), X.copy()
    alive = [weakref.ref(each) for each in (x, softmax(x).base, softmax(x).base)]
    del x
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    for width in range(1, MOST_PREPARED + 1):
        softmax(np.ones(width))
    prepared.clear()
    softmax(X), softmax(X)
    assert prepared == ["softmax"]
