"""Pooling and cosine similarity of embeddings, in float64."""

import numpy as np

from qrun.numerics.tensor_like import Array


def pool_embeddings(output: Array, valid_positions: Array | None = None) -> Array:
    """Return one vector per batch entry, as [batch, feature].

    A [batch, sequence, feature] `output` is averaged over `valid_positions`, or over all positions if that
    is None. Any other output is flattened.
    """
    if output.ndim != 3:
        return output.reshape(len(output) if output.ndim > 1 else 1, -1).astype(np.float64)
    if valid_positions is None or valid_positions.shape != output.shape[:2]:
        valid_positions = np.ones(output.shape[:2], bool)
    pooled = np.empty((len(output), output.shape[2]))
    for index, (tokens, is_valid) in enumerate(zip(output, valid_positions, strict=True)):
        pooled[index] = tokens[is_valid].astype(np.float64).sum(axis=0) / max(1, is_valid.sum())
    return pooled


def normalize_rows(vectors: Array) -> Array:
    """Return `vectors` scaled to unit length along the last axis. A zero vector stays zero."""
    vectors = vectors.astype(np.float64, order="C")
    norms = np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
    with np.errstate(invalid="ignore"):
        return vectors / np.where(norms == 0, 1, norms)


def compute_row_cosines(vectors: Array, reference: Array) -> Array:
    """Return the cosine similarity of each pair of rows: 1 for two zero rows, NaN for a non-finite one."""
    cosines = np.clip((normalize_rows(vectors) * normalize_rows(reference)).sum(axis=-1), -1, 1)
    return np.where((vectors == reference).all(axis=-1) & np.isfinite(cosines), 1.0, cosines)
