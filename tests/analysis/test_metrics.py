import ml_dtypes
import numpy as np
import pytest

from qrun.analysis.metrics import EXACT, Tolerance, diff_tensors


def test_metrics_of_a_known_difference():
    diff = diff_tensors(np.float32([[3, 0], [0, 5]]), np.float32([[3, 0], [0, 4]]))
    assert (diff.passed, diff.count, diff.differing, diff.max_error) == (False, 4, 1, 1)
    assert diff.sqnr_db == pytest.approx(10 * np.log10(25))
    assert diff.cosine == pytest.approx(29 / (5 * 34**0.5))
    assert (diff.first, diff.region) == ((1, 1), ((1, 1), (1, 1)))
    assert [(worst.index, worst.actual, worst.expected) for worst in diff.worst] == [((1, 1), 5, 4)]


def test_float_mismatches_agree_with_numpy_isclose():
    rng = np.random.default_rng(0)
    candidates = np.float32([0, -0.0, 1, 1.0005, 1.002, -1, 1e-8, np.nan, np.inf, -np.inf])
    for rtol, atol in [(1e-3, 1e-7), (0, 0), (0.5, 2)]:
        actual, expected = rng.choice(candidates, (2, 2000))
        close = np.isclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
        assert diff_tensors(actual, expected, Tolerance(rtol, atol)).differing == np.sum(~close)


def test_exact_compares_bits_except_nan_payloads():
    assert not diff_tensors(np.float32([0.0]), np.float32([-0.0]), EXACT).passed
    assert diff_tensors(np.float32([np.nan]), -np.float32([np.nan]), EXACT).passed


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64, np.uint64, ml_dtypes.int4])
def test_integer_errors_neither_wrap_nor_round(dtype):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    diff = diff_tensors(np.array([low, high], dtype), np.array([high, high - 1], dtype), Tolerance(rtol=1))
    assert (diff.differing, diff.max_error) == (2, high - low)
    assert diff_tensors(np.array([high], dtype), np.array([high - 1], dtype), Tolerance(steps=1)).passed


def test_shape_and_dtype_mismatches_scalars_and_strings():
    assert "shape" in diff_tensors(np.zeros((1, 2)), np.zeros(2)).problem
    assert "type" in diff_tensors(np.uint8([1]), np.int8([1])).problem
    assert diff_tensors(np.array(1.0), np.array(2.0)).worst[0].index == ()
    assert diff_tensors(np.array(["a", "b"], object), np.array(["a", "c"], object)).differing == 1
