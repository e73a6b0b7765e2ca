"""The quality metrics, against scalar Python arithmetic."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qrun.analysis.quality.embeddings import compute_row_cosines, pool_embeddings
from qrun.analysis.quality.logits import (
    compute_kl_divergence,
    compute_negative_log_likelihood,
    compute_top_k_agreement,
    compute_top_k_hits,
    find_top_classes,
)
from qrun.analysis.quality.positions import find_valid_positions, select_valid_positions


def compute_log_softmax(row):
    maximum = float(max(row))
    values = [value - maximum for value in row.tolist()]
    log_total = math.log(math.fsum(map(math.exp, values)))
    return [value - log_total for value in values]


@pytest.mark.parametrize(("scale", "noise"), [(0.1, 0.1), (5, 1e-2), (60, 3)])
@pytest.mark.parametrize("class_count", [2, 37, 9000])
def test_divergence_and_likelihood_equal_scalar_arithmetic(scale, noise, class_count):
    rng = np.random.default_rng(class_count)
    reference = rng.normal(0, scale, (2, 3, class_count)).astype(np.float32)
    logits = reference + rng.normal(0, noise, reference.shape).astype(np.float32)
    targets = rng.integers(0, class_count, (2, 3))
    divergences = compute_kl_divergence(logits, reference)
    likelihoods = compute_negative_log_likelihood(logits, targets)
    for index in np.ndindex(2, 3):
        log_p = compute_log_softmax(reference[index])
        log_q = compute_log_softmax(logits[index])
        expected = math.fsum(math.exp(p) * (p - q) for p, q in zip(log_p, log_q, strict=True))
        assert divergences[index] == pytest.approx(expected, rel=1e-8, abs=1e-12)
        assert likelihoods[index] == pytest.approx(-log_q[targets[index]], rel=1e-10, abs=1e-12)


def test_divergence_of_non_finite_logits():
    reference = np.array([[0, 0, -np.inf], [0, 0, 0], [0, 0, 0], [0, np.nan, 0]], np.float32)
    logits = np.array([[1, 1, -np.inf], [0, 0, -np.inf], [0, np.nan, 0], [0, 0, 0]], np.float32)
    assert_array_equal(compute_kl_divergence(logits, reference), [0, np.inf, np.nan, np.nan])


def test_divergence_needs_less_memory_than_its_operands():
    logits = np.zeros((128, 20_000), np.float32)
    tracemalloc.start()
    compute_kl_divergence(logits, logits)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < logits.nbytes / 4


@pytest.mark.parametrize("k", [1, 3, 5])
def test_top_k_hits_equal_a_stable_sort(k):
    rng = np.random.default_rng(k)
    logits = rng.integers(0, 4, (200, 8), np.uint8)
    targets = rng.integers(0, 8, 200)
    expected = [
        target in sorted(range(8), key=lambda index: -row[index])[:k]
        for row, target in zip(logits.tolist(), targets, strict=True)
    ]
    assert compute_top_k_hits(logits, targets, k).tolist() == expected


def test_row_with_nan_has_no_top_class_and_agrees_with_nothing():
    logits = np.array([[np.nan, 1], [0, 1]], np.float32)
    assert find_top_classes(logits).tolist() == [-1, 1]
    assert compute_top_k_agreement(logits, logits).tolist() == [False, True]


def test_pooling_ignores_padding():
    hidden = np.array([[[1, 2], [3, 6], [np.nan, 99]]], np.float32)
    valid = find_valid_positions({"attention_mask": np.array([[1, 1, 0]])})
    assert pool_embeddings(hidden, valid).tolist() == [[2, 4]]
    assert select_valid_positions(hidden, valid).tolist() == [[1, 2], [3, 6]]


def test_valid_positions_exclude_the_cached_part_of_the_mask():
    feeds = {"input_ids": np.array([[5, 0]]), "attention_mask": np.array([[0, 1, 1, 1, 0]])}
    assert find_valid_positions(feeds).tolist() == [[True, False]]
    assert find_valid_positions({"x": np.ones((1, 3))}) is None


def test_cosines_of_ordinary_zero_and_non_finite_rows():
    vectors = np.array([[3, 4], [0, 0], [0, 0], [np.inf, 0]])
    reference = np.array([[4, 3], [0, 0], [1, 0], [np.inf, 0]])
    assert_allclose(compute_row_cosines(vectors, reference), [24 / 25, 1, 0, np.nan], rtol=1e-15)
