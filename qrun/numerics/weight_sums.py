"""Sums over quantized weights, which bound accumulators. Temporaries stay small for any size of weights."""

from collections.abc import Iterator

import numpy as np

from qrun.numerics.tensor_like import Array

MAX_BYTE_DIFFERENCE = 255
"""The largest magnitude of an 8-bit value minus its zero point."""
MAX_ACCUMULATOR_MAGNITUDE = 2**30 - 1
"""The largest magnitude of an accumulator, and of the bias added to it, so that their sum fits int32."""
_BLOCK_ELEMENTS = 1 << 18
_MAX_BLOCK_ROWS = 1 << 14
"""This many 16-bit values sum within int32."""


def iter_matrix_blocks(matrix: Array) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of cache-sized blocks of `matrix` [..., K, N], from even rows."""
    row_count, column_count = matrix.shape[-2:]
    is_row_major = abs(matrix.strides[-1]) <= abs(matrix.strides[-2])
    block_rows = _BLOCK_ELEMENTS // max(column_count, 1) if is_row_major else row_count
    block_rows = min(max(block_rows + block_rows % 2, 2), _MAX_BLOCK_ROWS)
    block_columns = _BLOCK_ELEMENTS // block_rows
    for column in range(0, column_count, block_columns):
        for row in range(0, row_count, block_rows):
            yield slice(row, row + block_rows), slice(column, column + block_columns)


def sum_weights_by_sign(matrix: Array, zero_point: Array) -> tuple[Array, Array]:
    """Return the int64 sums over K of the positive, and of the negative, values of `matrix - zero_point`.

    `matrix` is [..., K, N] with at most 16 bits, and `zero_point` broadcasts against [..., 1, N].
    """
    shape = (*matrix.shape[:-2], 1, matrix.shape[-1])
    zero_point = np.broadcast_to(zero_point, shape)
    offset = matrix.shape[-2] * zero_point[..., 0, :].astype(np.int64)
    positive_sums = -offset
    negative_sums = -offset
    for rows, columns in iter_matrix_blocks(matrix):
        block = matrix[..., rows, columns]
        block_zero_point = zero_point[..., columns]
        positive_sums[..., columns] += np.maximum(block, block_zero_point).sum(-2, np.int32)
        negative_sums[..., columns] += np.minimum(block, block_zero_point).sum(-2, np.int32)
    return positive_sums, negative_sums
