"""What is said of a layout is true of the elements that it reads."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_mirror import LAYOUTS, derived_layouts, free_layouts, mirror, shapes_of_size

from tensorop_cli.core.explain import (
    aligned_shapes,
    broadcast_axes,
    describe_origin,
    overlapping_axes,
    reversed_axes,
    why_no_view,
)
from tensorop_cli.core.notation import parse_layout
from tensorop_cli.core.views import reshaped


def test_why_attention_heads_cannot_merge():
    layout = parse_layout("f32[1,32,12,64]:(24576,64,2048,1)")
    assert why_no_view(layout, (1, 32, 768)) == (
        "axes 2 and 3 cannot merge, because axis 2 has stride 2048 and would need 64 "
        "(axis 3's stride 1 x its size 64); this is a contiguous tensor with axes 1 and 2 "
        "swapped; a copy costs 96 KiB"
    )


@settings(max_examples=200)
@given(LAYOUTS, st.data())
def test_each_reason_names_axes_that_numpy_cannot_merge(layout, data):
    shape = data.draw(shapes_of_size(layout.size))
    if reshaped(layout, shape) is not None:
        return
    pattern = r"axes (\d) and (\d) cannot merge, .*? has stride (\S+) and would need (\S+)"
    reasons = re.findall(pattern, why_no_view(layout, shape))
    assert reasons
    for reason in reasons:
        outer, inner, has, needs = map(int, reason)
        merged = (*layout.shape[:outer], -1, *layout.shape[inner + 1 :])
        with pytest.raises(ValueError, match="copy"):
            mirror(layout).reshape(merged, copy=False)
        assert layout.strides[outer] == has
        mended = (*layout.strides[:outer], needs, *layout.strides[outer + 1 :])
        mirror(layout._replace(strides=mended)).reshape(merged, copy=False)


@given(LAYOUTS)
def test_broadcast_and_reversed_axes(layout):
    steps = [np.diff(mirror(layout), axis=axis) for axis in range(len(layout.shape))]
    assert broadcast_axes(layout) == [a for a, step in enumerate(steps) if (step == 0).any()]
    assert reversed_axes(layout) == [a for a, step in enumerate(steps) if (step < 0).any()]


def repeats_an_element(layout, axes):
    """Whether it does so with every other axis held at its first index."""
    part = mirror(layout)[tuple(slice(None if a in axes else 1) for a in range(len(layout.shape)))]
    return np.unique(part).size < part.size


@settings(max_examples=500)
@given(free_layouts())
def test_overlap_is_found_just_where_an_element_is_read_twice(layout):
    axes = overlapping_axes(layout)
    moving = [axis for axis, stride in enumerate(layout.strides) if stride]
    assert bool(axes) == repeats_an_element(layout, moving)
    assert bool(axes) == repeats_an_element(layout, axes)


@pytest.mark.parametrize(
    ("text", "axes"),
    [
        ("f32[1000000000000,3]:(1,1)", [0, 1]),
        ("f32[8,1000000,3]:(2000000,1,1)", [1, 2]),
        ("f32[1000000,1000000]:(1000001,1000000)", []),
        ("f32[2,2,2]:(2,3,5)", [0, 1, 2]),
        ("f32[2,2,2]:(3,5,7)", []),
        ("f32[1000,1000,1000]:(1000000007,1000002011,1004000003)", None),
    ],
)
def test_overlap_without_a_search_through_a_large_tensor(text, axes):
    assert overlapping_axes(parse_layout(text)) == axes


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("f32[2,1,3]:(3,99,1)", "a contiguous tensor"),
        ("f32[3,2]:(1,3)", "a contiguous tensor with axes 0 and 1 swapped"),
        ("f32[4,2,3]:(1,12,4)", "a contiguous tensor with its axes permuted by 2,0,1"),
        ("f32[2,3][:,::-1]", "a contiguous tensor with axis 1 reversed"),
        ("f32[5,3]:(0,1)", "a contiguous tensor with axis 0 broadcast"),
        ("f32[4,6][:,1:4]", "a slice of a larger tensor"),
        ("f32[8,3]:(1,1)", "a sliding window, in which axes 0 and 1 overlap"),
        ("f32[2,3]:(3,2)", "a tensor of hand-set strides, whose axes interleave"),
    ],
)
def test_origins(text, origin):
    assert describe_origin(parse_layout(text)) == origin


def named_axes(origin, change):
    found = re.search(rf"ax[ie]s ((?:\d, )*\d(?: and \d)?) {change}", origin)
    return [int(axis) for axis in re.findall(r"\d", found[1])] if found else []


@settings(max_examples=200)
@given(derived_layouts(steps=(1, 1, -1, 0)))
def test_undoing_the_origin_gives_a_contiguous_tensor(layout):
    origin, array = describe_origin(layout), mirror(layout)
    assert origin.startswith("a contiguous tensor")
    repeated = named_axes(origin, "broadcast")
    array = array[(*(slice(1 if axis in repeated else None) for axis in range(array.ndim)), ...)]
    if backward := named_axes(origin, "reversed"):
        array = np.flip(array, backward)
    if swapped := named_axes(origin, "swapped"):
        array = array.swapaxes(*swapped)
    if dims := re.search(r"permuted by ([\d,]*\d)", origin):
        array = array.transpose(np.argsort([int(dim) for dim in dims[1].split(",")]))
    assert array.flags.c_contiguous


def test_shapes_are_aligned_on_the_right_with_the_clash_marked():
    assert aligned_shapes((None, 128, 5), (2, 3, 64, 5), [-2]).splitlines() == [
        "  x          ?  128  5",
        "  target  2  3   64  5",
        "                ^^^",
    ]
