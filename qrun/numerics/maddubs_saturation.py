"""A model of AVX2's `vpmaddubsw`, which adds uint8-by-int8 products in pairs and saturates to int16.

The saturated product is the exact one plus an error, to which only pairs of large weights contribute. Trained
weights have few of them. The activations are the stored quantized values, and may be traced tensors.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrun.numerics.dispatch import elementwise_primitive
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import move_axis, take
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.weight_sums import iter_matrix_blocks
from qrun.numerics.windows import Window, extract_windows

_INT16_MIN = -32768
_INT16_MAX = 32767
_MAX_SAFE_WEIGHT_SUM = 128
"""Two weights whose sum has at most this magnitude cannot saturate, even with activations of 255."""
_BLOCK_ELEMENTS = 1 << 18
"""NumPy computes about this many pair sums at a time, which bounds the size of its temporaries."""
_MAX_BUCKET_GROWTH = 4
"""A bucket gathers at most this many pairs for each row of activations or errors, which bounds memory."""


class _Bucket(NamedTuple):
    """Output `columns` with similar numbers of saturable pairs. The other arrays are [column, pair].

    `rows` is the first activation of each pair. Weights of 0 fill the lists to one length.
    """

    columns: Array
    rows: Array
    even_weights: Array
    odd_weights: Array


def find_saturable_pairs(b: Array) -> Array:
    """Return a mask [..., K // 2, N] of the pairs of int8 weights `b` [..., K, N] whose sum can saturate."""
    paired_count = b.shape[-2] // 2 * 2  # If K is odd, the unpaired last product always fits in int16.
    sums = np.add(b[..., 0:paired_count:2, :], b[..., 1:paired_count:2, :], dtype=np.int16)
    return np.abs(sums) > _MAX_SAFE_WEIGHT_SUM


def count_saturable_pairs(b: Array) -> int:
    """Return the number of pairs that `find_saturable_pairs` selects, in little memory."""
    blocks = (b[..., rows, columns] for rows, columns in iter_matrix_blocks(b))
    return sum(int(np.count_nonzero(find_saturable_pairs(block))) for block in blocks)


def compute_matmul_error(a: TensorLike, b: Array) -> TensorLike | None:
    """Return the saturated minus the exact product of uint8 `a` [..., M, K] and int8 `b` [..., K, N].

    The result is None if no pair can saturate.
    """
    if not (a.size and b.size):
        return None
    k_size, column_count = b.shape[-2:]
    if b.ndim == 2:
        errors = _sum_pair_errors(a.reshape(-1, k_size).T, b[None])
        return None if errors is None else errors.T.reshape(*a.shape[:-1], column_count)
    batch_shape = np.broadcast_shapes(tuple(map(int, a.shape[:-2])), b.shape[:-2])
    row_count = a.shape[-2]
    activations = np.broadcast_to(a, (*batch_shape, row_count, k_size)).swapaxes(-1, -2)
    weights = np.broadcast_to(b, (*batch_shape, k_size, column_count)).reshape(-1, k_size, column_count)
    errors = _sum_pair_errors(activations, weights)
    return None if errors is None else errors.reshape(*batch_shape, column_count, row_count).swapaxes(-1, -2)


def compute_convolution_error(
    x: TensorLike, x_zero_point: TensorLike, w: Array, window: Window, group: int
) -> TensorLike | None:
    """Return `compute_matmul_error` for a convolution, whose K axis is (*kernel_shape, channel)."""
    if not (x.size and w.size):
        return None
    k_size = math.prod(w.shape[1:])
    weights = np.moveaxis(w, 1, -1).reshape(group, -1, k_size).swapaxes(1, 2)
    patches = extract_windows(x, window, x_zero_point)
    batch_size = x.shape[0]
    output_sizes = patches.shape[2 : x.ndim]
    grouped = patches.reshape(batch_size, group, w.shape[1], *patches.shape[2:])
    im2col = grouped.transpose(1, *range(x.ndim + 1, grouped.ndim), 2, 0, *range(3, x.ndim + 1))
    errors = _sum_pair_errors(im2col, weights)
    return None if errors is None else move_axis(errors.reshape(len(w), batch_size, *output_sizes), 0, 1)


def _sum_pair_errors(activations: TensorLike, weights: Array) -> TensorLike | None:
    """Return the int32 errors [group * N, M] of `weights` [group, K, N].

    `activations` is [group * K, M], or has further axes that flatten to that shape.
    """
    buckets = list(_group_saturable_pairs(weights))
    if not buckets:
        return None
    # Flattening copies the activations in row-major order, so that the gathers read contiguous rows.
    activations = activations.reshape(-1).reshape(weights.shape[0] * weights.shape[1], -1)
    parts = [_sum_bucket_errors(activations, bucket) for bucket in buckets]
    columns = np.concatenate([bucket.columns for bucket in buckets])
    # If any column has no saturable pair, the last one in `columns` is such a column.
    part_rows = np.full(weights.shape[0] * weights.shape[2], len(columns) - 1, np.int32)
    part_rows[columns] = np.arange(len(columns))
    return take(np.concatenate(parts), part_rows, 0)


def _group_saturable_pairs(weights: Array) -> Iterator[_Bucket]:
    """Yield the saturable pairs of `weights` [group, K, N], in buckets that are about half full or more.

    The last bucket ends with one column that has none, if there is such a column.
    """
    group_count, k_size, column_count = weights.shape
    by_column = weights.swapaxes(1, 2).reshape(-1, k_size)
    is_saturable = find_saturable_pairs(by_column.T).T
    counts = np.count_nonzero(is_saturable, axis=1)
    pending = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    max_pair_count = _MAX_BUCKET_GROWTH * group_count * (k_size + column_count)
    unaffected_column = np.flatnonzero(counts == 0)[:1]
    while pending.size:
        length = counts[pending[0]]
        size = min(np.count_nonzero(2 * counts[pending] >= length), max_pair_count // length)
        columns, pending = np.split(pending, [size])
        if not pending.size:
            columns = np.concatenate([columns, unaffected_column])
        is_used = np.arange(length) < counts[columns, None]
        rows = np.zeros(is_used.shape, np.int32)
        rows[is_used] = 2 * np.nonzero(is_saturable[columns])[1]
        even_weights, odd_weights = (
            by_column[columns[:, None], rows + offset] * is_used for offset in (0, 1)
        )
        group_starts = (columns // column_count * k_size).astype(np.int32)
        yield _Bucket(columns, rows + group_starts[:, None], even_weights, odd_weights)


def _sum_bucket_errors(activations: TensorLike, bucket: _Bucket) -> TensorLike:
    """Return the errors [column, M] of the columns of `bucket`."""
    block_size = max(1, _BLOCK_ELEMENTS // bucket.rows.size)
    if isinstance(activations, np.ndarray) and activations.shape[1] > block_size:
        blocks = np.split(activations, range(block_size, activations.shape[1], block_size), axis=1)
        return np.concatenate([_sum_bucket_errors(block, bucket) for block in blocks], axis=1)
    pairs = take(activations, np.stack([bucket.rows, bucket.rows + 1]), 0)
    errors = _compute_pair_error(
        pairs[0], pairs[1], bucket.even_weights[..., None], bucket.odd_weights[..., None]
    )
    return reduce_sum(errors, (1,))[:, 0]


@elementwise_primitive
def _compute_pair_error(
    even: TensorLike, odd: TensorLike, even_weight: TensorLike, odd_weight: TensorLike
) -> TensorLike:
    total = even.astype(np.int32) * even_weight + odd.astype(np.int32) * odd_weight
    return np.where(total > _INT16_MAX, _INT16_MAX, np.where(total < _INT16_MIN, _INT16_MIN, total)) - total
