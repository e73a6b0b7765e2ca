"""Accuracy of Gelu and LogSoftmax where their results are near zero."""

import math

import numpy as np

from tests.kernels.single_node import run_node


def test_gelu_is_accurate_in_the_tail(backend):
    x = np.linspace(-30, 30, 6001, dtype=np.float32)
    expected = np.array([value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    actual = run_node(backend, "Gelu", x)
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=5e-7)
    np.testing.assert_allclose(actual[x > -5.5], expected[x > -5.5], rtol=3e-4)
    np.testing.assert_array_equal(
        run_node(backend, "Gelu", np.float32([np.inf, -np.inf, np.nan])), [np.inf, 0, np.nan]
    )


def test_log_softmax_preserves_log_probabilities_near_zero(backend):
    actual = run_node(backend, "LogSoftmax", np.float32([0, -30]))
    np.testing.assert_allclose(actual, [-math.exp(-30), -30], rtol=1e-6)
