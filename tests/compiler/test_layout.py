"""Layouts address the same elements as NumPy's views."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from qrun.compiler.ir.layout import Buffer, Layout, make_axis_loops

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def list_offsets(offset, shape, strides):
    return offset + np.tensordot(strides, np.indices(shape), 1) if shape else np.array(offset)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(SHAPES, st.data())
def test_views_match_numpy(shape, data):
    expected = 4 * np.arange(math.prod(shape), dtype=np.int32).reshape(shape)  # Each element's byte offset.
    layout = Layout.make_dense(Buffer("arena"), shape, 4, tuple(range(len(shape))))
    for operation in data.draw(
        st.lists(st.sampled_from(["transpose", "slice", "reshape", "broadcast"]), max_size=5)
    ):
        if operation == "transpose":
            axes = data.draw(st.permutations(range(expected.ndim)))
            expected = expected.transpose(axes)
            layout = layout.transpose(axes)
        elif operation == "slice":
            axis = data.draw(st.integers(0, expected.ndim - 1))
            start = data.draw(st.integers(0, expected.shape[axis] - 1))
            step = data.draw(st.sampled_from([1, 2, -1, -2]))
            expected = expected[(*[slice(None)] * axis, slice(start, None, step))]
            layout = layout.slice_axis(axis, start, expected.shape[axis], step)
        elif operation == "broadcast":
            expected = np.broadcast_to(expected, (2, *expected.shape))
            layout = layout.broadcast_to(expected.shape)
        else:
            divisors = [size for size in range(1, expected.size + 1) if expected.size % size == 0]
            row_count = data.draw(st.sampled_from(divisors))
            new_shape = (row_count, expected.size // row_count)
            try:
                expected = expected.reshape(new_shape, copy=False)
            except ValueError:
                assert layout.reshape(new_shape) is None
            else:
                layout = layout.reshape(new_shape)
        assert_array_equal(list_offsets(layout.address.offset, layout.shape, layout.strides), expected)
    assert layout.is_dense(4, tuple(range(expected.ndim))) == expected.flags.c_contiguous
    loops = make_axis_loops(range(expected.ndim), layout.shape, [layout])
    visited = list_offsets(layout.address.offset, [x.size for x in loops], [x.strides[0] for x in loops])
    assert_array_equal(visited.ravel(), expected.ravel())
