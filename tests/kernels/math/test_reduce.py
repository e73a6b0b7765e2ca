"""Rounding and NaN propagation in sums and reductions."""

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.single_node import run_node


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_once(backend, dtype):
    big, one = np.array([2048], dtype), np.array([1], dtype)
    assert run_node(backend, "Sum", big, *[one] * 16).tolist() == [2064]
    assert run_node(backend, "ReduceSum", np.ones(4096, dtype)).tolist() == [4096]


@pytest.mark.parametrize(("op_type", "extreme"), [("ReduceMax", 3), ("ReduceMin", 1)])
def test_max_and_min_propagate_nan(backend, op_type, extreme):
    y = run_node(backend, op_type, np.float32([[1, np.nan, 3], [1, 2, 3]]), [1], keepdims=0)
    np.testing.assert_array_equal(y, [np.nan, extreme])
