"""ONNX's own cases, wherever the flags can say them."""

from importlib import import_module

import numpy as np
import onnx
import pytest

import tensorop_cli as ops
from tensorop_cli.testing import assert_correct


def attention(given, attributes):
    x, keywords = given.pop("Q"), {"k": given.pop("K"), "v": given.pop("V")}
    if x.ndim == 3:
        x = x.reshape(*x.shape[:2], attributes["q_num_heads"], -1)
        heads = attributes["kv_num_heads"]
        keywords = {
            name: each.reshape(*each.shape[:2], heads, -1) for name, each in keywords.items()
        }
        keywords["format"] = "bshd"
    keywords |= {name: attributes.get(name) for name in ("scale", "softcap")}
    keywords |= {"mask": given.pop("attn_mask", None), "causal": bool(attributes.get("is_causal"))}
    if (left := attributes.get("left_window_size", -1)) >= 0:
        keywords["window"] = left + 1
    has_cache, sees_ahead = bool(given), attributes.get("right_window_size", -1) > 0
    return None if has_cache or sees_ahead else (x, keywords)


def rope(given, attributes):
    x, keywords = given["input"], {"cos": given["cos_cache"], "sin": given["sin_cache"]}
    if x.ndim == 3:
        x, keywords["format"] = x.reshape(*x.shape[:2], attributes["num_heads"], -1), "bshd"
    return x, keywords | {
        "positions": given.get("position_ids"),
        "interleaved": bool(attributes.get("interleaved")),
        "rotary_dim": attributes.get("rotary_embedding_dim"),
    }


def matmul(given, attributes):
    return given["a"], {"weight": given["b"]}


def gelu(given, attributes):
    return given["x"], {"approximate": attributes.get("approximate", b"none").decode()}


@pytest.mark.parametrize(
    ("theirs", "translate", "least"),
    [
        ("Attention", attention, 50),
        ("RotaryEmbedding", rope, 8),
        ("MatMul", matmul, 4),
        ("Gelu", gelu, 4),
    ],
)
def test_the_cases_pass(theirs, translate, least, monkeypatch):
    cases = import_module("onnx.backend.test.case.node")
    found, op = [], translate.__name__
    # Each case is handed to `expect`, which would also build models that we have no use for.
    monkeypatch.setattr(
        cases, "expect", lambda node, inputs, outputs, **_: found.append((node, inputs, outputs))
    )
    import_module(f"{cases.__name__}.{theirs.lower()}")
    tried = 0
    for node, inputs, (want, *_) in found:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if call := translate(dict(zip(filter(None, node.input), inputs, strict=True)), attributes):
            x, keywords = call
            got = getattr(ops, op)(x, **keywords)
            got = got.y if op == "attention" else got
            want = np.reshape(want, got.shape)
            assert got.dtype == want.dtype
            # These are the tolerances of ONNX's runner.
            rtol = 2**-6 if want.dtype.name == "bfloat16" else 1e-3
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, 1e-7)
            assert_correct(op, x, got=want, **keywords)
            tried += 1
    assert tried >= least
