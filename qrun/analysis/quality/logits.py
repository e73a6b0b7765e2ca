"""Metrics of logits, whose last axis is the classes or the vocabulary.

Each function returns one value per row, in the shape of the leading axes, so that the caller can mask and
average them. Rows are converted to float64 in chunks, so temporary memory does not grow with their number.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qrun.analysis.quality.parallel import map_in_threads
from qrun.analysis.quality.softmax import SoftmaxTerms, compute_softmax_terms
from qrun.numerics.tensor_like import Array

NO_CLASS = -1
"""The top class of a row that contains NaN."""

_CHUNK_ELEMENT_COUNT = 1 << 15  # The float64 temporaries of one chunk fit in the L2 cache.
_MAX_CACHED_ELEMENT_COUNT = 1 << 23  # Their float64 terms take 128 MiB.

type SoftmaxCache = dict[int, SoftmaxTerms]
"""The softmax terms of the first chunks of one reference tensor, by each chunk's first row index."""


@dataclass(frozen=True)
class LogitScores:
    """Per-row values in nats. A field is None if the operand that it needs was not provided."""

    negative_log_likelihood: Array | None
    kl_divergence: Array | None


def score_logits(
    logits: Array,
    reference: Array | None = None,
    targets: Array | None = None,
    *,
    thread_count: int = 1,
    reference_cache: SoftmaxCache | None = None,
) -> LogitScores:
    """Return the negative log-likelihood of `targets` and KL(reference || logits), from one softmax.

    Calls with the same `reference` may share a `reference_cache`. It and `thread_count` change no result.
    """
    if reference is not None and reference.shape != logits.shape:
        raise ValueError(f"logits has shape {logits.shape}, but reference has shape {reference.shape}")
    rows = _flatten_rows(logits)
    reference_rows = None if reference is None else _flatten_rows(reference)
    flat_targets = None if targets is None else targets.reshape(len(rows), 1)
    likelihoods = np.empty(len(rows))
    divergences = np.empty(len(rows))

    def score_chunk(chunk: slice) -> None:
        terms = compute_softmax_terms(rows[chunk])
        if flat_targets is not None:
            target_logits = np.take_along_axis(terms.shifted, flat_targets[chunk], axis=1)
            likelihoods[chunk] = terms.log_total - target_logits[:, 0]
        if reference_rows is not None:
            cached_terms = reference_cache.get(chunk.start) if reference_cache else None
            reference_terms = cached_terms or compute_softmax_terms(reference_rows[chunk])
            if reference_cache is not None and chunk.stop * rows.shape[1] <= _MAX_CACHED_ELEMENT_COUNT:
                reference_cache[chunk.start] = reference_terms
            divergences[chunk] = _compute_divergence(terms, reference_terms)

    map_in_threads(score_chunk, list(_iterate_chunks(rows)), thread_count)
    return LogitScores(
        None if targets is None else likelihoods.reshape(logits.shape[:-1]),
        None if reference is None else divergences.reshape(logits.shape[:-1]),
    )


def compute_kl_divergence(
    logits: Array, reference: Array, thread_count: int = 1, reference_cache: SoftmaxCache | None = None
) -> Array:
    """Return KL(softmax(reference) || softmax(logits)) of each row in nats; NaN if either row has NaN."""
    divergences = score_logits(
        logits, reference, thread_count=thread_count, reference_cache=reference_cache
    ).kl_divergence
    assert divergences is not None
    return divergences


def compute_negative_log_likelihood(logits: Array, targets: Array) -> Array:
    """Return -log(softmax(logits)[target]) of each row in nats. `targets` has one class index per row."""
    likelihoods = score_logits(logits, targets=targets).negative_log_likelihood
    assert likelihoods is not None
    return likelihoods


def find_top_classes(logits: Array) -> Array:
    """Return the index of each row's maximum: the lowest among ties, and `NO_CLASS` if the row has NaN."""
    indices = np.argmax(logits, axis=-1, keepdims=True)  # The first NaN counts as the maximum.
    maxima = np.take_along_axis(logits, indices, axis=-1)
    return np.where(maxima == maxima, indices, NO_CLASS)[..., 0]


def compute_top_k_hits(logits: Array, targets: Array, k: int = 1) -> Array:
    """Return whether each row's target is among its `k` highest classes. Ties go to the lower index.

    A row with NaN, or whose target is `NO_CLASS`, is a miss.
    """
    rows = _flatten_rows(logits)
    flat_targets = targets.reshape(len(rows), 1)
    hits = np.empty(len(rows), bool)
    class_indices = np.arange(rows.shape[1])
    for chunk in _iterate_chunks(rows):
        scores = rows[chunk]
        target_scores = np.take_along_axis(scores, flat_targets[chunk], axis=1)
        ranks_higher = np.where(
            class_indices < flat_targets[chunk], scores >= target_scores, scores > target_scores
        )
        hits[chunk] = (ranks_higher.sum(axis=1) < k) & (scores == scores).all(axis=1)
    return (hits & (flat_targets[:, 0] != NO_CLASS)).reshape(logits.shape[:-1])


def compute_top_k_agreement(logits: Array, reference: Array, k: int = 1) -> Array:
    """Return whether the top class of each row of `reference` is among the `k` highest of `logits`."""
    return compute_top_k_hits(logits, find_top_classes(reference), k)


def _flatten_rows(logits: Array) -> Array:
    return logits.reshape(-1, logits.shape[-1])


def _iterate_chunks(rows: Array) -> Iterator[slice]:
    row_count = max(1, _CHUNK_ELEMENT_COUNT // rows.shape[1])
    return (slice(start, start + row_count) for start in range(0, len(rows), row_count))


def _compute_divergence(terms: SoftmaxTerms, reference: SoftmaxTerms) -> Array:
    with np.errstate(invalid="ignore"):
        weighted_differences = reference.shifted - terms.shifted
        weighted_differences *= reference.weights
    # A class that the reference excludes adds nothing, even if its logit is -inf.
    weighted_differences[reference.weights == 0] = 0
    divergences = weighted_differences.sum(axis=1) / reference.total + (terms.log_total - reference.log_total)
    return np.where(divergences < 0, 0.0, divergences)  # Rounding can make a zero divergence negative.
