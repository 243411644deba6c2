"""The accuracy that docs/accuracy.md states of formulas, against an oracle, whole and in pieces."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import transformer_oracle as oracle
from transformer_oracle import exact

import tensorop_cli as ops

DTYPES = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
pytestmark = pytest.mark.filterwarnings("ignore:the smallest piece")


@pytest.fixture
def draw():
    """Values that every dtype holds, so that one run of the oracle serves them all."""
    rng = np.random.default_rng(0)
    return lambda *shape, scale=1: (
        np.round(rng.normal(size=shape).clip(-3.9, 3.9) * 32) / 32 * scale
    )


def assert_rounded_once(function, x, keywords, wants, terms=1.0, dtypes=DTYPES):
    """`terms` is the size of the largest that an output is made of."""
    for dtype in dtypes:
        given = {
            name: each.astype(dtype) if getattr(each, "dtype", None) == np.float64 else each
            for name, each in {"x": x, **keywords}.items()
        }
        for memory in (None, 4096)[: 1 + (dtype == np.float64)]:
            gots = function(**given, memory=memory)
            for got, want in zip(gots if isinstance(gots, tuple) else [gots], wants, strict=True):
                want, info = np.asarray(want).astype(float), ml_dtypes.finfo(got.dtype)
                step = np.ldexp(float(info.eps), np.frexp(want)[1] - 1)
                allowed = np.maximum(step, float(info.smallest_subnormal)) / 2 + 1e-14 * terms
                assert got.shape == want.shape
                with np.errstate(invalid="ignore"):
                    assert ((got == want) | (abs(got.astype(float) - want) <= allowed)).all()


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"causal": True, "scale": 0.3},
        {"causal": True, "align": "bottom-right", "softcap": 2},
        {"window": 2, "sinks": np.array([0.5, -1, 2, 0])},
        {"window": 2, "align": "bottom-right", "mask": np.tri(5, 3, 1) - 2},
        {"mask": np.tri(5, 3, -2, bool)},
    ],
    ids=lambda flags: " ".join(flags),
)
def test_attention_and_its_gradients(draw, flags):
    q, k, v, dy = draw(1, 4, 5, 2), draw(1, 2, 3, 2), draw(1, 2, 3, 3), draw(1, 4, 5, 3)
    given = {"q": exact(q), "k": exact(k), "v": exact(v)}
    forward, keywords = partial(oracle.attention, **given, **flags), {"k": k, "v": v, **flags}
    assert_rounded_once(ops.attention, q, keywords, forward())
    wants = [
        oracle.gradient(lambda own, name=name: forward(**{name: own})[0], each, dy)
        for name, each in given.items()
    ]
    assert_rounded_once(ops.attention_backward, q, keywords | {"dy": dy}, wants)
    swapped = {name: each.swapaxes(1, 2) for name, each in {"k": k, "v": v, "dy": dy}.items()}
    keywords |= swapped | {"format": "bshd"}
    wants = [each.swapaxes(1, 2) for each in wants]
    assert_rounded_once(
        ops.attention_backward, q.swapaxes(1, 2), keywords, wants, dtypes=DTYPES[3:]
    )


@pytest.mark.parametrize(
    "flags", [{}, {"interleaved": True, "theta": 500000}, {"rotary_dim": 4}], ids=str
)
def test_rope(draw, flags):
    x, positions = draw(2, 3, 4, 8), np.array([[0, 1, 2, 3], [300, 7, 100_000, 5]])
    want = oracle.rope(exact(x), positions, **flags)
    assert_rounded_once(ops.rope, x, flags | {"positions": positions}, [want], terms=1e5)
    keywords = flags | {"format": "bshd"}
    assert_rounded_once(ops.rope, x[:1].swapaxes(1, 2), keywords, [want[:1].swapaxes(1, 2)])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_takes_tables_of_either_width_and_any_length(draw, interleaved):
    x, positions = draw(1, 2, 4, 8), np.arange(4)[None]
    want = oracle.rope(exact(x), positions, interleaved=interleaved)
    angles = np.arange(9)[:, None] * 1e4 ** -(np.arange(4) / 4)
    doubled = np.repeat(angles, 2, 1) if interleaved else np.tile(angles, 2)
    for own in (angles, angles[:4], doubled, doubled[None, :4]):
        keywords = {"cos": np.cos(own), "sin": np.sin(own), "interleaved": interleaved}
        assert_rounded_once(ops.rope, x, keywords, [want], dtypes=DTYPES[3:])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7, 30), (30, 9)),
        ((30,), (30,)),
        ((30,), (2, 30, 4)),
        ((3, 1, 4, 30), (2, 30, 5)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul_broadcasts(draw, left, right):
    x, weight = draw(*left), draw(*right)
    bias = draw(*(x @ weight).shape[-1:])
    want = np.asarray(x.astype(object) @ weight.astype(object)) + bias  # These sums are exact.
    assert_rounded_once(ops.matmul, x, {"weight": weight, "bias": np.asarray(bias)}, [want])


@pytest.mark.parametrize("codes", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_in_blocks(draw, codes, transposed):
    x, weight = abs(draw(6, 24, scale=4)).astype(codes), abs(draw(24, 12, scale=4)).astype(codes)
    x_scale, scale, zero = draw(3, 2), draw(3, 4), np.arange(12, dtype=np.uint8).reshape(2, 6)
    want = oracle.dequantised(x, x_scale) @ oracle.dequantised(weight, scale, zero)
    own = {"weight": weight, "weight_scale": scale, "weight_zero": zero}
    keywords = {name: each.T if transposed else each for name, each in own.items()}
    keywords |= {"x_scale": x_scale, "transposed": transposed}
    assert ops.matmul(x, **keywords).dtype == np.float32
    assert_rounded_once(ops.matmul, x, keywords, [want])


@pytest.mark.parametrize(
    ("name", "flags"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("silu", {})]
)
def test_activations_keep_their_precision_where_they_are_small(draw, name, flags):
    x, up = np.r_[draw(40), draw(20, scale=4), 0, 2.0**-20], draw(62)
    want = np.array([getattr(oracle, name)(each, **flags) for each in exact(x)])
    terms = abs(want).astype(float) * (1 + abs(x) ** 3)
    assert_rounded_once(getattr(ops, name), x, flags, [want], terms)
    assert_rounded_once(getattr(ops, name), x, flags | {"up": up}, [want * up], terms * 4)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"reduction": "sum", "label_smoothing": 0.25},
        {"reduction": "none", "softcap": 3, "label_smoothing": 0.5},
    ],
    ids=str,
)
def test_cross_entropy_and_its_gradient(draw, flags):
    x, target = draw(9, 7, scale=4), np.array([0, 6, -100, 3, 3, -100, 1, 2, 5])
    forward = partial(oracle.cross_entropy, target=target, **flags)
    want, keywords = forward(exact(x)), flags | {"target": target}
    assert ops.cross_entropy(x.astype(np.float16), **keywords).dtype == np.float32
    assert_rounded_once(ops.cross_entropy, x, keywords, [want], 16)
    dy = np.asarray(draw(*want.shape))
    dx = oracle.gradient(forward, exact(x), dy)
    assert_rounded_once(ops.cross_entropy_backward, x, keywords | {"dy": dy}, [dx])


def test_the_classes_lie_where_the_targets_say(draw):
    x, target = draw(2, 3, 7), np.arange(6).reshape(2, 3)
    want = oracle.cross_entropy(exact(x.reshape(6, 7)), target.ravel(), reduction="none")
    for own in (x, x.swapaxes(1, 2)):
        keywords = {"target": target, "reduction": "none"}
        assert_rounded_once(ops.cross_entropy, own, keywords, [want.reshape(2, 3)])


def test_nothing_to_sum():
    none, q = np.ones((0, 4)), np.ones((3, 4))
    y, lse = ops.attention(q, k=none, v=none)
    assert (y.tolist(), lse.tolist()) == ([[0] * 4] * 3, [-np.inf] * 3)
    assert not ops.attention_backward(none, k=q, v=q, dy=none).dk.any()
    assert np.isnan(ops.cross_entropy(none, target=np.ones(0, int)))
    assert np.isnan(ops.cross_entropy(q, target=np.full(3, -100)))
    assert not ops.cross_entropy_backward(q, target=np.full(3, -100)).any()
