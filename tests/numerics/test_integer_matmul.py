"""`integer_matmul` on weights that it converts in blocks of columns, against int64 arithmetic."""

import tracemalloc

import numpy as np
import pytest

from qrun.numerics import matmul_conv


@pytest.mark.parametrize("a_dtype", [np.uint8, np.int16])
@pytest.mark.parametrize(
    ("b_shape", "zero_point_shape"),
    [((300, 150), ()), ((300, 150), (1, 150)), ((2, 300, 129), (2, 1, 129)), ((3, 1, 300, 65), (1, 1))],
)
def test_column_blocks_equal_the_int64_product(monkeypatch, a_dtype, b_shape, zero_point_shape):
    monkeypatch.setattr(matmul_conv, "_MAX_WIDENED_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    a, a_zero_point = (rng.integers(0, 1 << 16, shape).astype(a_dtype) for shape in ((2, 5, 300), (5, 1)))
    b, b_zero_point = (rng.integers(-128, 128, shape, np.int8) for shape in (b_shape, zero_point_shape))
    expected = (a.astype(np.int64) - a_zero_point) @ (b.astype(np.int64) - b_zero_point)
    actual = matmul_conv.integer_matmul(a, a_zero_point, b, b_zero_point)
    np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


def test_temporary_memory_is_smaller_than_large_weights():
    b = np.ones((4096, 8192), np.int8)
    tracemalloc.start()
    try:
        product = matmul_conv.integer_matmul(np.ones((1, 4096), np.uint8), np.uint8(0), b, np.int8(-1))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (product == 2 * 4096).all()
    assert peak_bytes < b.nbytes
