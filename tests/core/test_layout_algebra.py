"""Each move on a layout, mirrored on a NumPy array of storage indices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_mirror import LAYOUTS, SHAPES, SIZES, assert_reads, layout_of, mirror, shapes_of_size

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.views import broadcast_to, indexed, permuted, reshaped

BOUNDS = st.none() | st.integers(-7, 7)
POSITIONS = st.one_of(
    st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, 3, -1, -2])),
    st.integers(-4, 3),
    st.sampled_from([None, ...]),
)


@given(SHAPES)
def test_dense_layouts(shape):
    assert Layout.dense(FLOAT32, shape) == layout_of(np.empty(shape))
    assert Layout.fortran(FLOAT32, shape) == layout_of(np.empty(shape, order="F"))


@settings(max_examples=200)
@given(LAYOUTS)
def test_properties(layout):
    array = mirror(layout)
    assert (layout.size, layout.nbytes) == (array.size, 4 * array.size)
    assert layout.contiguous == array.flags.c_contiguous
    assert layout.fortran_contiguous == array.flags.f_contiguous
    empty = (layout.offset, layout.offset)
    assert layout.bounds == ((array.min(), array.max() + 1) if array.size else empty)


@given(LAYOUTS)
def test_collapsing_keeps_the_order_on_the_fewest_axes(layout):
    collapsed = layout.collapsed()
    array = mirror(collapsed)
    np.testing.assert_array_equal(array.ravel(), mirror(layout).ravel())
    assert 1 not in collapsed.shape
    for axis in range(array.ndim - 1):
        with pytest.raises(ValueError, match="copy"):
            array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :], copy=False)


@given(LAYOUTS, st.data())
def test_permute(layout, data):
    dims = data.draw(st.permutations(range(len(layout.shape))))
    assert_reads(permuted(layout, dims), mirror(layout).transpose(dims))


@given(LAYOUTS, st.data())
def test_broadcast(layout, data):
    sizes = SIZES | st.just(0)
    stretched = [data.draw(sizes) if size == 1 else size for size in layout.shape]
    shape = (*data.draw(st.lists(sizes, max_size=2)), *stretched)
    assert_reads(broadcast_to(layout, shape), np.broadcast_to(mirror(layout), shape))


@settings(max_examples=500)
@given(LAYOUTS, st.data())
def test_reshape_is_a_view_just_when_numpy_finds_one(layout, data):
    shape = data.draw(shapes_of_size(layout.size))
    try:
        want = mirror(layout).reshape(shape, copy=False)
    except ValueError:
        assert reshaped(layout, shape) is None
    else:
        assert_reads(reshaped(layout, shape), want)


@settings(max_examples=400)
@given(LAYOUTS, st.lists(POSITIONS, max_size=4).map(tuple))
def test_slice(layout, index):
    try:
        want = mirror(layout)[index]
    except IndexError:
        with pytest.raises(InputError):
            indexed(layout, index)
    else:
        assert_reads(indexed(layout, index), want)


@given(LAYOUTS, st.data())
def test_tile(layout, data):
    starts = [data.draw(st.integers(0, size)) for size in layout.shape]
    box = tuple(
        (start, data.draw(st.integers(0, size - start)))
        for start, size in zip(starts, layout.shape, strict=True)
    )
    want = mirror(layout)[tuple(slice(start, start + size) for start, size in box)]
    assert_reads(layout.tile(box), want)
