"""Reproducibility and distributions of the random operators."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.kernels.single_node import run_node


def test_random_operators_repeat_and_have_their_distributions(backend):
    like = np.zeros(20_000, np.float32)
    draws = run_node(backend, "RandomNormalLike", like, opset=29, mean=3.0, scale=2.0)
    assert_array_equal(
        draws, run_node("numpy", "RandomNormal", opset=29, shape=[20_000], mean=3.0, scale=2.0)
    )
    assert_allclose([draws.mean(), draws.std()], [3, 2], atol=0.05)
    first, second = (
        run_node("numpy", "RandomUniformLike", like, opset=29, low=2.0, high=6.0, seed=seed)
        for seed in (0.25, 0.5)
    )
    assert_allclose(np.quantile(first, [0, 0.25, 1]), [2, 3, 6], atol=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert_allclose(run_node("numpy", "Bernoulli", like + 0.2, opset=29).mean(), 0.2, atol=0.01)
    samples = run_node(
        "numpy", "Multinomial", np.float32([[0, -np.inf, np.log(3)]]), opset=29, sample_size=20_000
    )
    assert_allclose(np.bincount(samples[0]) / 20_000, [0.25, 0, 0.75], atol=0.01)
