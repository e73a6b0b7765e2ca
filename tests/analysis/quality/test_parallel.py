import numpy as np
import pytest

from qrun.analysis.quality import logits as logits_module
from qrun.analysis.quality.logits import compute_kl_divergence
from qrun.analysis.quality.parallel import map_in_threads


def test_map_in_threads_preserves_order_and_errstate():
    assert map_in_threads(lambda x: x * x, range(50), 3) == [x * x for x in range(50)]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        map_in_threads(np.reciprocal, [np.ones(2), np.zeros(2)], 2)


def test_threads_and_partial_reference_cache_change_no_bit(monkeypatch):
    monkeypatch.setattr(logits_module, "_MAX_CACHED_ELEMENT_COUNT", 3 * 40_000)
    reference, *candidates = np.random.default_rng(0).normal(size=(3, 6, 40_000)).astype(np.float32)
    cache = {}
    for logits in candidates:
        actual = compute_kl_divergence(logits, reference, 3, cache)
        np.testing.assert_array_equal(actual, compute_kl_divergence(logits, reference))
        p, q = (x / x.sum(1, keepdims=True) for x in np.exp([reference, logits], dtype=np.float64))
        np.testing.assert_allclose(actual, (p * np.log(p / q)).sum(1), rtol=1e-9)
    assert sorted(cache) == [0, 1, 2]
