"""Shapes, layouts, slices and sizes as people type them: any text gives a value or an error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_mirror import LAYOUTS, assert_reads, mirror

from tensorop_cli.core.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, PartialLayout
from tensorop_cli.core.notation import (
    format_layout,
    is_layout_text,
    parse_bytes,
    parse_index,
    parse_layout,
    parse_shape,
    parse_sizes,
)

PIECES = [
    *"0123456789,,,x:?+-_ ()[]{}.@\n\0\u00b2\u0663\u2212\u00d7\u00a0\udc80",
    *("f32[", "bf16", "Float32", "2(3)", "]:(", "...", "None", "torch.Size(", "MiB", "9" * 19),
]
VALID = ["f32[2,3]:(1,2)+4[::2]", "{2(3),3(1) Float32}", "(2, -1, ?)", "0, 1:2, ...", "1.5 GiB"]


@st.composite
def mistyped(draw):
    text = draw(st.sampled_from(VALID))
    start = draw(st.integers(0, len(text)))
    pieces = draw(st.lists(st.sampled_from(PIECES), max_size=3))
    return text[:start] + "".join(pieces) + text[start + draw(st.integers(0, 2)) :]


@settings(max_examples=600)
@given(mistyped() | st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text())
def test_any_text_gives_a_value_or_an_error(text):
    for parse in (parse_sizes, parse_shape, parse_layout, parse_index, parse_bytes, parse_dtype):
        try:
            value = parse(text)
        except InputError as error:
            assert len(error.message) > 12
        else:
            if parse is parse_shape:
                assert all(type(size) is int and size >= 0 for size in value)
            if parse is parse_layout:
                assert parse_layout(format_layout(value)).shape == value.shape


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=6).map(tuple))
def test_shapes_as_they_are_pasted(shape):
    joined = [mark.join(map(str, shape)) for mark in (",", "x", " x ", "\u00d7", " ", ",\u00a0")]
    printed = [str(shape), str(list(shape)), str(np.array(shape)), f"torch.Size({list(shape)})"]
    for text in (*joined, *printed, f"TensorShape({list(shape)})", f" {shape}\r\n"):
        assert parse_shape(text) == shape, text


@pytest.mark.parametrize("text", ["()", "[]", "torch.Size([])"])
def test_a_scalar_shape(text):
    assert parse_shape(text) == ()


@pytest.mark.parametrize(
    "text", ["", ",", "2,,3", "2.0", "1e3", "2*3", "(2,3", "(2,3]", "2;3", "-1", "?", "1,024"]
)
def test_what_is_not_a_shape(text):
    with pytest.raises(InputError):
        parse_shape(text)


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("f32[8,128,768]", Layout(FLOAT32, (8, 128, 768), (98304, 768, 1))),
        ("torch.bfloat16[2, 3]", Layout(BFLOAT16, (2, 3), (3, 1))),
        ("half[2x3]", Layout(FLOAT16, (2, 3), (3, 1))),
        ("f32[]", Layout(FLOAT32, (), ())),
        ("f32[2,3]+5", Layout(FLOAT32, (2, 3), (3, 1), 5)),
        ("f32[2,3]:(0,-1)+2", Layout(FLOAT32, (2, 3), (0, -1), 2)),
        ("f32[2, 3] : (1, 2) + 4", Layout(FLOAT32, (2, 3), (1, 2), 4)),
        ("f32[3]:(2,)", Layout(FLOAT32, (3,), (2,))),
        ("f32[4,6][1:,::2][1]", Layout(FLOAT32, (3,), (2,), 12)),
        ("f32[4]:(2)+1[1:]", Layout(FLOAT32, (3,), (2,), 3)),
        ("f32[?,768]", PartialLayout(FLOAT32, (None, 768), (768, 1), 0, True)),
        ("f32[8,None]", PartialLayout(FLOAT32, (8, None), None, 0, True)),
        ("f32[?,3]:(1,8)", PartialLayout(FLOAT32, (None, 3), (1, 8))),
        ("f32[2,3]:(?,1)", PartialLayout(FLOAT32, (2, 3))),
        ("f32[...]", PartialLayout(FLOAT32, None, None, 0, True)),
        ("{2(3),3(1) Float32}", Layout(FLOAT32, (2, 3), (3, 1))),
        ("{2(-3), 3(0) BFloat16}", Layout(BFLOAT16, (2, 3), (-3, 0))),
        ("{4(1) Uint8}", Layout(DTYPES["uint8"], (4,), (1,))),
    ],
)
def test_layout_spellings(text, layout):
    assert is_layout_text(text)
    assert parse_layout(text) == layout


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("f32[2,3", "DTYPE[SHAPE]"),
        ("f32[2,3]:1,2", "(STRIDES)"),
        ("float[2,3]", "f32 or f64"),
        ("f32[-1,3]", "? for an unknown size"),
        ("f32[2,3]:(1,)", "2 sizes but 1 stride"),
        ("f32[2,3]+-1", "negative"),
        ("f32[...]:(1,)", "no rank"),
        ("f32[?,3][0]", "every size"),
        ("f32[2,3][2]", "out of range"),
        ("{2,3}", "SIZE(STRIDE)"),
        ("{2(1) QuantizedS8}", "unknown dtype"),
    ],
)
def test_layout_mistakes(text, mention):
    assert is_layout_text(text)
    with pytest.raises(InputError) as caught:
        parse_layout(text)
    assert mention in str(caught.value)


@given(LAYOUTS)
def test_a_printed_layout_reads_back(layout):
    assert_reads(parse_layout(format_layout(layout)), mirror(layout))


def test_slices():
    assert parse_index("0, :, ::2") == np.s_[0, :, ::2]
    assert parse_index("-1,...,None,1:-1:3,") == np.s_[-1, ..., None, 1:-1:3]
    assert parse_index("1:None") == np.index_exp[1:]
    assert parse_index("()") == ()
    for text in ("", "::0", "1:2:3:4", "[0,1]", "0.5", "True"):
        with pytest.raises(InputError, match="slice"):
            parse_index(text)


def test_byte_sizes():
    sizes = {"4096": 4096, "256MiB": 2**28, "2G": 2**31, "1.5 GB": 1_500_000_000, "1kb": 1000}
    assert {text: parse_bytes(text) for text in sizes} == sizes


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_dtype_names(dtype):
    for name in (dtype.name, dtype.short, dtype.name.upper(), f"torch.{dtype.name}"):
        assert parse_dtype(name) == dtype
    assert np.dtype(dtype.carrier).itemsize == dtype.itemsize
