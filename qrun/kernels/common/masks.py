"""Causal and sliding-window masks."""

import numpy as np

from qrun.numerics.shape_ops import make_index_range, make_size_scalar, reshape
from qrun.numerics.tensor_like import TensorLike

_INT32_MAX = 2**31 - 1


def make_band_mask(
    query_count: int, key_count: int, offset: TensorLike | int, left: int = -1, right: int = -1
) -> TensorLike:
    """Return a mask that is true for query i and key j if `i + offset - left <= j <= i + offset + right`.

    A `left` or `right` of -1 leaves that side unbounded, so `right=0` gives the causal mask. `offset` is an
    integer, possibly symbolic, or an int32 tensor of shape [batch, 1, 1, 1].
    """
    shift = offset if hasattr(offset, "ndim") else make_size_scalar(offset, np.int32)
    distance = reshape(make_index_range(key_count), (1, key_count)) - (
        reshape(make_index_range(query_count), (query_count, 1)) + shift
    )
    left = min(left, _INT32_MAX)
    right = min(right, _INT32_MAX)
    if left < 0:
        return distance <= right
    return distance >= -left if right < 0 else (distance >= -left) & (distance <= right)
