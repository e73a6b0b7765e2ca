"""Primitives that select or replace elements by index or by rank."""

import functools
import operator

import numpy as np

from qrun.numerics.dispatch import primitive
from qrun.numerics.tensor_like import TensorLike

_MIN_PARTITION_RATIO = 8
"""A row that is this many times longer than the result is partitioned first, which saves most sorting."""


def compute_float_keys(x: TensorLike) -> TensorLike:
    """Return integers that sort like float32 or float64 `x`, with both zeros equal and NaN greatest."""
    bits = (x + 0.0).view(f"i{x.dtype.itemsize}")
    highest = np.iinfo(bits.dtype).max
    return np.where(x != x, highest, bits ^ (bits >> (8 * x.dtype.itemsize - 1) & highest))


@primitive
def find_top_indices(x: TensorLike, count: int, *, largest: bool) -> TensorLike:
    """Return the int64 indices of the `count` largest or smallest elements along the last axis, in order.

    `x` holds integers, float32 or float64. Among equal elements, the lower index comes first.
    """
    keys = np.asarray(compute_float_keys(x) if x.dtype.kind == "f" else x)
    keys = ~keys if largest else keys
    if count == 1:
        indices = keys.argmin(-1, keepdims=True)
    elif 0 < count < keys.shape[-1] // _MIN_PARTITION_RATIO:
        # A partition alone would leave the choice among equal values to the CPU's sorting routine.
        kth_key = np.partition(keys, count - 1)[..., count - 1 : count]
        selected = keys <= kth_key
        if np.count_nonzero(selected) > kth_key.size * count:
            better, tied = keys < kth_key, keys == kth_key
            selected = better | (tied & (tied.cumsum(-1) <= count - better.sum(-1, keepdims=True)))
        indices = (np.flatnonzero(selected) % keys.shape[-1]).reshape(*keys.shape[:-1], count)
        order = np.take_along_axis(keys, indices, -1).argsort(kind="stable")
        indices = np.take_along_axis(indices, order, -1)
    else:
        indices = keys.argsort(kind="stable")[..., :count]
    return indices.astype(np.int64)


@primitive
def take_along_rows(x: TensorLike, indices: TensorLike) -> TensorLike:
    """Return `np.take_along_axis(x, indices, -1)`, for `indices` in range with the leading shape of `x`."""
    return np.take_along_axis(np.asarray(x), np.asarray(indices), -1)


@primitive
def take_rows(table: TensorLike, indices: TensorLike) -> TensorLike:
    """Return the rows of the matrix `table` at `indices`. The native backend first makes them contiguous."""
    return np.take(table, indices, 0)


@primitive
def sum_weighted_rows(table: TensorLike, indices: TensorLike, weights: TensorLike) -> TensorLike:
    """Return the sum of `table[indices[tap]] * weights[tap, :, None]`, added in the order of the taps.

    `indices` and `weights` are [tap, point]. The indices are int64, non-negative and in range.
    """
    taps = zip(np.asarray(indices), np.asarray(weights), strict=True)
    return functools.reduce(
        operator.add, (np.take(table, index, 0) * weight[:, None] for index, weight in taps)
    )


@primitive
def replace_rows(table: TensorLike, indices: TensorLike, rows: TensorLike) -> TensorLike:
    """Return a copy of the matrix `table` with `rows[i]` at the int64 `indices[i]`. The last duplicate wins.

    In compiled code, a negative index makes the run fall back to NumPy.
    """
    result = np.array(table, order="C")
    result[np.asarray(indices)] = rows
    return result
