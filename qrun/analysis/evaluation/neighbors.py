"""Measure how often two embeddings of the same samples give a sample the same nearest neighbor."""

import numpy as np

from qrun.analysis.quality.embeddings import normalize_rows
from qrun.errors import InputError
from qrun.numerics.tensor_like import Array

BLOCK_SIZE = 1000
"""Neighbors are searched within blocks of consecutive samples, for linear time and constant memory."""

_MIN_SAMPLE_COUNT = 3  # With fewer, each sample has only one possible neighbor.
_QUERY_CHUNK_SIZE = 128
_FIXED_POINT_SCALE = 1 << 24
"""Dot products of unit vectors in this fixed-point format are exact in float64, in any order of summation."""


class NeighborAgreement:
    """Counts agreeing samples block by block. The last block also takes the remaining samples."""

    def __init__(self) -> None:
        self._pairs: list[Array] = []
        self._agreeing_count = 0
        self._sample_count = 0

    def add_pair(self, embedding: Array, reference: Array) -> None:
        if self._pairs and len(embedding) != self._pairs[0].shape[1]:
            raise InputError(
                f"the embeddings have different lengths: {self._pairs[0].shape[1]} and {len(embedding)}.",
                "Name an output of constant size with --output.",
            )
        unit_vectors = normalize_rows(np.stack([embedding, reference]))
        unit_vectors[~np.isfinite(unit_vectors).all(axis=1)] = 0
        self._pairs.append(np.rint(unit_vectors * _FIXED_POINT_SCALE).astype(np.int32))
        self._sample_count += 1
        if len(self._pairs) == 2 * BLOCK_SIZE:
            self._agreeing_count += _count_agreements(self._pairs[:BLOCK_SIZE])
            del self._pairs[:BLOCK_SIZE]

    def compute_agreement(self) -> float | None:
        if self._sample_count < _MIN_SAMPLE_COUNT:
            return None
        return (self._agreeing_count + _count_agreements(self._pairs)) / self._sample_count


def _count_agreements(pairs: list[Array]) -> int:
    """Return the number of samples whose nearest neighbor is a nearest one for the reference too."""
    vectors, reference = (np.array([pair[side] for pair in pairs], np.float64) for side in (0, 1))
    agreeing_count = 0
    for start in range(0, len(pairs), _QUERY_CHUNK_SIZE):
        queries = np.arange(start, min(start + _QUERY_CHUNK_SIZE, len(pairs)))
        neighbors = _compute_similarities(vectors, queries).argmax(axis=1)
        similarities = _compute_similarities(reference, queries)
        agreeing_count += int((similarities[queries - start, neighbors] == similarities.max(axis=1)).sum())
    return agreeing_count


def _compute_similarities(vectors: Array, queries: Array) -> Array:
    similarities = vectors[queries] @ vectors.T
    similarities[np.arange(len(queries)), queries] = -np.inf
    return similarities
