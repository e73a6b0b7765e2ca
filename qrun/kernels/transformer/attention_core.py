"""The stages of scaled dot-product attention, shared by every attention operator.

Tensors are [batch, head, position, feature], float32 or float64. Keys and values may have fewer heads than
queries; each key-value head is then shared by a group of adjacent query heads.
"""

import math
from typing import NamedTuple

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.masks import make_band_mask
from qrun.limits import check_tensor_size
from qrun.numerics.attention import Band, matmul_grouped_heads
from qrun.numerics.elementary import exp, tanh
from qrun.numerics.reductions import reduce_max, reduce_sum
from qrun.numerics.shape_ops import broadcast_shapes, defer_constant, make_size_scalar
from qrun.numerics.tensor_like import TensorLike


class AttentionResult(NamedTuple):
    """The attention output `y`, then the [batch, head, query, key] tensor after each stage."""

    y: TensorLike
    scores: TensorLike
    capped: TensorLike
    masked: TensorLike
    probabilities: TensorLike


def split_heads(x: TensorLike, head_count: int | None, name: str) -> TensorLike:
    """Reshape `x` from [batch, position, head * feature] to [batch, head, position, feature].

    `name` is the attribute that holds `head_count`, for the error message.
    """
    if x.ndim != 3 or not head_count or head_count < 1 or x.shape[2] % head_count:
        raise KernelError(
            f"{name} is {head_count} for a tensor of shape {list(x.shape)}.",
            f"Give the tensor rank 3, and set {name} to a divisor of its last dimension.",
        )
    return x.reshape(x.shape[0], x.shape[1], head_count, x.shape[2] // head_count).swapaxes(1, 2)


def merge_heads(x: TensorLike) -> TensorLike:
    """Reshape `x` from [batch, head, position, feature] to [batch, position, head * feature]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def compute_scores(q: TensorLike, k: TensorLike, v: TensorLike, scale: float | None) -> TensorLike:
    """Return `(q @ k.T) * scale`, after validating the shapes of `q`, `k` and `v`.

    The default `scale` is 1 / sqrt(feature count).
    """
    if (
        (q.ndim, k.ndim, v.ndim) != (4, 4, 4)
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or k.shape[1] < 1
        or q.shape[1] % k.shape[1]
    ):
        raise KernelError(
            f"as [batch, head, position, feature], the queries are {list(q.shape)}, "
            f"the keys {list(k.shape)} and the values {list(v.shape)}.",
            "Keys need the values' heads and positions and the queries' batch and features, "
            "and their head count must divide the queries'.",
        )
    check_tensor_size((*q.shape[:3], k.shape[2]), 4)
    return matmul_grouped_heads(q, k.swapaxes(2, 3)) * (
        1 / math.sqrt(int(q.shape[3])) if scale is None else scale
    )


def expand_band(band: Band, q: TensorLike, key_count: int) -> TensorLike:
    """Return the [query, key] mask of `band` for the queries `q`."""
    offset = defer_constant(make_size_scalar(band.offset, np.int32), q)
    return make_band_mask(q.shape[2], key_count, offset, band.left, band.right)


def masked_softmax(scores: TensorLike) -> TensorLike:
    """Return the softmax along the last axis. A row whose scores are all -inf yields zeros."""
    axes = (scores.ndim - 1,)
    row_max = reduce_max(scores, axes)
    exponentials = exp(scores - np.where(row_max == -math.inf, 0.0, row_max))
    row_sum = reduce_sum(exponentials, axes)
    return exponentials / np.where(row_sum == 0.0, 1.0, row_sum)


def compute_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: TensorLike | None = None,
    allowed: TensorLike | None = None,
    band: Band | None = None,
    softmax_dtype: np.dtype | None = None,
) -> AttentionResult:
    """Compute scaled dot-product attention.

    A positive `softcap` limits the scores with tanh. `bias` is then added to them, and they become -inf where
    the boolean mask `allowed` is false and outside `band`.
    """
    scores = compute_scores(q, k, v, scale)
    for mask in (bias, allowed):
        if mask is not None and broadcast_shapes(scores.shape, mask.shape) != scores.shape:
            raise KernelError(
                f"a mask has shape {list(mask.shape)}, but the scores have {list(scores.shape)}.",
                "Give it a shape that broadcasts to [batch, head, query, key].",
            )
    masked = capped = tanh(scores / softcap) * softcap if softcap > 0 else scores
    if bias is not None:
        masked = masked + bias
    if allowed is not None:
        masked = np.where(allowed, masked, -math.inf)
    if band is not None:
        masked = np.where(expand_band(band, q, k.shape[2]), masked, -math.inf)
    if softmax_dtype == np.float64:
        probabilities = masked_softmax(masked.astype(np.float64)).astype(masked.dtype)
    else:
        probabilities = masked_softmax(masked)
    y = matmul_grouped_heads(probabilities, v, band)
    return AttentionResult(y=y, scores=scores, capped=capped, masked=masked, probabilities=probabilities)
