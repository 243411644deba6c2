"""Layouts to test, and for each the NumPy array of the storage elements that it reads."""

import numpy as np
from hypothesis import strategies as st

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.layout import Layout

ZERO = 50_000
_STORAGE = np.arange(-ZERO, ZERO)


def mirror(layout):
    """A real strided view, whose values are the elements' places in storage."""
    strides = [stride * _STORAGE.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(_STORAGE[ZERO + layout.offset :], layout.shape, strides)


def layout_of(array, offset=0):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Layout(FLOAT32, array.shape, strides, offset)


def assert_reads(layout, array):
    np.testing.assert_array_equal(mirror(layout), array, strict=True)


SIZES = st.sampled_from([2, 1, 2, 3, 3, 4, 4, 6])
SHAPES = st.lists(SIZES, max_size=4).map(tuple)


@st.composite
def derived_layouts(draw, steps=(1, 1, 1, -1, 2, 0)):
    """What slicing, reversing, broadcasting (a step of 0) and permuting lead to."""
    shape = draw(SHAPES)
    strides, extent = [], 1
    for size in reversed(shape):
        step = draw(st.sampled_from(steps))
        strides.insert(0, extent * step)
        extent *= size * abs(step) or 1
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    return Layout(FLOAT32, tuple(shape[a] for a in order), tuple(strides[a] for a in order))


@st.composite
def free_layouts(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    strides = [draw(st.integers(-12, 24)) for _ in shape]
    return Layout(FLOAT32, tuple(shape), tuple(strides), draw(st.integers(0, 9)))


LAYOUTS = derived_layouts() | free_layouts()


@st.composite
def shapes_of_size(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        shape.append(
            draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0] or [3]))
        )
        count //= shape[-1]
    return (*shape, count)
